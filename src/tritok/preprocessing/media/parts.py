"""Reads a request's image and audio parts, and its `mm_processor_kwargs`. Nothing is decoded yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tritok.checkpoint.modality import Modality
from tritok.contract.values import as_json_text, boolean, integer, refuse
from tritok.errors import RequestError, show
from tritok.settings import Settings

# A part's type -> its kind. OpenAI's two APIs, vLLM and transformers each have their own.
KINDS = {
    **dict.fromkeys(("image_url", "input_image", "image"), "image"),
    **dict.fromkeys(("input_audio", "audio_url", "audio"), "audio"),
}
_HOLDERS = (*KINDS, "url", "data", "base64", "bytes", "path")
_EXAMPLES = {
    "image": '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}',
    "audio": '{"type": "input_audio", "input_audio": {"data": "BASE64", "format": "wav"}}',
}
# A part's type in quotes, or a JSON escape that could spell one. Prose does not match, since its quotes are escaped.
_MENTIONS = [*(f'"{kind}"'.encode() for kind in KINDS), b"\\u005", b"\\u006", b"\\u007"]

_MOST_SIDE = 4096


@dataclass(eq=False)
class Source:
    """One image or clip, as it was given."""

    where: str
    # A URL or base64 text, and the file's bytes once it is loaded. The collator also takes decoded objects.
    value: Any
    # Whether the text is base64 even without `data:` before it.
    bare: bool = False


def read_part(where: str, part: Mapping[str, Any], kind: str) -> dict[str, Any]:
    value: Any = part
    key = ""
    for _ in range(2):
        if isinstance(value, Mapping) and "array" not in value:
            key, value = next(((key, value[key]) for key in _HOLDERS if value.get(key) is not None), ("", None))
    return {"type": kind, "source": Source(where, value, bare=key in ("data", "base64", "input_audio"))}


def sources_of(messages: Sequence[Mapping[str, Any]]) -> list[Source]:
    """In the order written."""
    lists = (message["content"] for message in messages if type(message["content"]) is list)
    return [part["source"] for content in lists for part in content if "source" in part]


def check_given(sources: Sequence[Source], kind: str) -> None:
    if empty := [source for source in sources if source.value is None]:
        raise RequestError(
            f"messages has {len(sources)} {kind} placeholder(s) and {len(sources) - len(empty)} {kind} item(s): "
            f"{empty[0].where} holds none. Write it as {_EXAMPLES[kind]}."
        )


def mentions_media(rows: Sequence[Mapping[str, Any]]) -> bool:
    """A quick look at `messages` before it is parsed. It may err only towards yes."""
    given = (as_json_text("messages", row["messages"]) for row in rows if "messages" in row)
    texts = (text if isinstance(text, bytes) else text.encode(errors="replace") for text in given)
    return any(mention in text for text in texts for mention in _MENTIONS)


def check_options(options: Mapping[str, Any], modality: Modality, settings: Settings) -> None:
    area = integer(1, min(_MOST_SIDE**2, settings.max_image_pixels))
    side = integer(1, _MOST_SIDE)
    edges = {"longest_edge": side} if modality.sized_by_side else {"shortest_edge": area, "longest_edge": area}
    for key, value in options.items():
        name = f"mm_processor_kwargs.{key}"
        if key not in modality.options:
            allowed = f"only {', '.join(modality.options)}" if modality.options else "none"
            raise RequestError(f"mm_processor_kwargs cannot set {show(key)}. {modality.name} takes {allowed}.")
        if key != "size":
            (area if key.endswith("_pixels") else boolean)(name, value, settings)
        elif isinstance(value, dict) and value.keys() == edges.keys():
            for edge, check in edges.items():
                check(f"{name}.{edge}", value[edge], settings)
        else:
            refuse(name, value, f"an object with {' and '.join(edges)}")
    size = options.get("size", {})
    least = options.get("min_pixels", size.get("shortest_edge", 0))
    most = options.get("max_pixels", size.get("longest_edge", least))
    if least > most:
        raise RequestError(f"mm_processor_kwargs asks for at least {least} pixels and at most {most}. Swap them.")
