"""A checkpoint as tritok serves it: its tokenizer, template and limits, and its end, stop and pad ids."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tritok.checkpoint.built_in import built_in_template
from tritok.checkpoint.families import COMPANION_STOPS
from tritok.checkpoint.files import Folder, locate, token_text
from tritok.checkpoint.modality import Modality, find_modality, with_templates_anchor
from tritok.checkpoint.template.chat_template import ChatTemplate, load_template
from tritok.checkpoint.template.turn_tokens import find_turn_ends
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.load import load_tokenizer
from tritok.contract.fields import OPTIONS, Field
from tritok.errors import CheckpointError, RequestError, show
from tritok.settings import Settings
from tritok.support.parsing import parse_boolean

_GENERATION = "generation_config.json"

_LAYOUT_TURN_ENDS = {
    "chatml": "<|im_end|>",
    "glm4": "<|user|>",
    "chatglm3": "<|user|>",
    "chatglm2": "</s>",
    "llama3": "<|eot_id|>",
    "llama4": "<|eot|>",
}
_WINDOW_KEYS = ("max_position_embeddings", "seq_length", "n_positions", "max_seq_len", "model_max_length")
_UNSTATED_WINDOW = 32_768


@dataclass(frozen=True)
class Sourced:
    """A value, and the file that it came from."""

    value: int
    source: str


@dataclass(frozen=True)
class SpecialIds:
    end: Sourced
    pad: Sourced
    # Every id that ends a reply, `end` among them, in rising order.
    stops: tuple[Sourced, ...]


def read_chat_format(folder: Folder) -> str | None:
    value = folder.generation_config.get("chat_format")
    if value not in (None, "raw", "chatml"):
        raise CheckpointError(
            f'chat_format in {folder.path / _GENERATION} is {show(value)}. Use "raw" or "chatml", or remove it.'
        )
    return str(value) if value else None


def declared_stops(folder: Folder, tokenizer: Tokenizer) -> list[str]:
    """The tokens at which generation_config.json says to stop."""
    stops = _Reader(folder, tokenizer).ids(folder.generation_config.get("eos_token_id"), "eos_token_id", _GENERATION)
    return [tokenizer.decode([stop.value]) for stop in stops]


def resolve(folder: Folder, tokenizer: Tokenizer, turn_ends: Sequence[str] = (), found_in: str = "") -> SpecialIds:
    """`turn_ends` are the tokens that close an assistant turn, that of an answer first."""
    reader = _Reader(folder, tokenizer)
    chat_format, family = read_chat_format(folder), tokenizer.family
    generation_eos = reader.ids(folder.generation_config.get("eos_token_id"), "eos_token_id", _GENERATION)
    eos = [
        *generation_eos,
        *reader.named("eos_token"),
        *reader.ids(folder.model_value("eos_token_id"), "eos_token_id", "config.json"),
    ]
    built_in = family.eos[:1] if chat_format == "raw" else family.eos
    eos += reader.known(built_in, f"built in for {family.name}")
    eos = eos or reader.known([tokenizer.eos], tokenizer.source)
    words = folder.generation_config.get("stop_words_ids")
    singles = [word for word in words if isinstance(word, list) and len(word) == 1] if isinstance(words, list) else []
    extra = reader.ids([word[0] for word in singles], "stop_words_ids", _GENERATION)
    turn = reader.known(turn_ends, found_in)

    if chat_format == "chatml":
        source = f"{_GENERATION} (chat_format chatml)"
        if tokenizer.token_id("<|im_end|>") is None:
            raise CheckpointError(
                f'{folder.path / _GENERATION} has chat_format "chatml", but {tokenizer.source} has no <|im_end|>. '
                "Use the tokenizer that the model was trained with, or remove chat_format."
            )
        ends = reader.known(["<|im_end|>", "<|im_start|>"], source) + turn + eos
        pads = ends
    else:
        ends = eos + turn if chat_format == "raw" else turn + eos
        pads = reader.pad() + reader.known([family.pad], f"built in for {family.name}")
    if not ends:
        raise CheckpointError(
            f"No file in {folder.path} names an end-of-text token, so replies would never stop. "
            f"Set eos_token_id in {_GENERATION}."
        )
    pad = pads[0] if pads else Sourced(ends[0].value, "the end id, since no file sets a pad")
    first = {stop.value: stop for stop in reversed(ends + extra)}
    return SpecialIds(ends[0], pad, tuple(first[value] for value in sorted(first)))


class _Reader:
    def __init__(self, folder: Folder, tokenizer: Tokenizer) -> None:
        self._folder = folder
        self._tokenizer = tokenizer

    def known(self, texts: Iterable[str], source: str) -> list[Sourced]:
        ids = (self._tokenizer.token_id(text) for text in texts if text)
        return [Sourced(token, source) for token in ids if token is not None]

    def named(self, key: str) -> list[Sourced]:
        found = []
        for text, source in self._folder.named_tokens(key):
            if self._tokenizer.token_id(text) is None:
                raise self._outside(key, source, text)
            found += self.known([text], source)
        return found

    def pad(self) -> list[Sourced]:
        """The first file that sets a pad decides. Some write -1 for none."""
        key = "pad_token_id"
        for value, source in (
            (self._folder.generation_config.get(key), _GENERATION),
            (None, "tokenizer_config.json"),
            (self._folder.model_value(key), "config.json"),
        ):
            if source == "tokenizer_config.json":
                found = self.named("pad_token")
            else:
                found = [] if value in (-1, "-1") else self.ids(value, key, source)
            if found:
                return found
        return []

    def ids(self, value: object, key: str, source: str) -> list[Sourced]:
        items = value if isinstance(value, list) else [value]
        return [Sourced(self._id(item, key, source), source) for item in items if item is not None]

    def _id(self, value: object, key: str, source: str) -> int:
        """A number, a number in quotes, or the text of a token."""
        token: int | None = None
        if isinstance(value, (int, float)) and not isinstance(value, bool):
            token = int(value) if float(value).is_integer() else None
        elif text := token_text(value):
            token = int(text) if text.strip().isdecimal() else self._tokenizer.token_id(text)
        if token is None or not 0 <= token < self._tokenizer.size:
            raise self._outside(key, source, value)
        return token

    def _outside(self, key: str, source: str, value: object) -> CheckpointError:
        return CheckpointError(
            f"{key} in {self._folder.path / source} is {show(value)}, which is not in the vocabulary: "
            f"{self._tokenizer.source} has the ids 0 to {self._tokenizer.size - 1}. "
            "Correct the value, or use the tokenizer that the model was trained with."
        )


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    tokenizer: Tokenizer
    template: ChatTemplate | None
    # The built-in chat layout, for a family that has no template; else empty.
    layout: str
    chat_format: str | None
    ids: SpecialIds
    # Prompt plus reply, in tokens.
    window: Sourced
    # The model's rows of embeddings, which may be more than the tokenizer's ids.
    vocab_size: int
    # From generation_config.json: whether to sample, and with what.
    do_sample: bool
    sampling: dict[str, float]
    # The images or audio that the model takes.
    modality: Modality | None = None

    def pinned(self, settings: Settings) -> Settings:
        """The settings with this folder in place of a Hugging Face id, which may come to mean a newer revision."""
        return replace(settings, model=str(self.folder.path))

    @classmethod
    def load(cls, settings: Settings) -> Checkpoint:
        folder = Folder(locate(settings.model))
        tokenizer = load_tokenizer(folder, settings.trust_remote_code)
        modality = find_modality(folder)
        if modality and modality.adds_bos:
            named = (tokenizer.token_id(text) for text, _ in folder.named_tokens("bos_token")[:1])
            tokenizer.prefix = tuple(token for token in named if token is not None) or tokenizer.prefix
        chat_format = read_chat_format(folder)
        template = load_template(folder, _default_tokens(tokenizer), settings.chat_template)
        template = template or built_in_template(folder, tokenizer)
        modality = with_templates_anchor(modality, template, tokenizer)
        layout = ""
        if not template and chat_format != "raw":
            layout = chat_format or tokenizer.family.layout

        turn_ends, found_in = [], ""
        if template:
            turn_ends = find_turn_ends(template, tokenizer, declared_stops(folder, tokenizer))
            found_in = f"the chat template in {template.source}"
        elif layout:
            end = _LAYOUT_TURN_ENDS[layout]
            turn_ends, found_in = [end, *COMPANION_STOPS.get(end, ())], f"the built-in {layout} layout"
        return cls(
            folder=folder,
            tokenizer=tokenizer,
            template=template,
            layout=layout,
            chat_format=chat_format,
            ids=resolve(folder, tokenizer, turn_ends, found_in),
            window=_window(folder),
            vocab_size=_count(folder.model_value("padded_vocab_size", "vocab_size")) or tokenizer.size,
            do_sample=bool(parse_boolean(str(folder.generation_config.get("do_sample")))),
            sampling=_sampling(folder, settings),
            modality=modality,
        )

    @property
    def stop_ids(self) -> list[int]:
        return [stop.value for stop in self.ids.stops]


def _default_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """What a template's `bos_token` and `eos_token` are when no config names them."""
    tokens = {"eos_token": tokenizer.eos} if tokenizer.eos else {}
    for token in tokenizer.added.values():
        if (token.id,) == tokenizer.prefix:
            tokens["bos_token"] = token.content
    return tokens


def _count(value: object) -> int:
    """A positive count, or 0. transformers writes 1e30 for a length that it does not know."""
    try:
        number = float(str(value))
    except ValueError:
        return 0
    return int(number) if 0 < number < 2**31 else 0


def _window(folder: Folder) -> Sourced:
    if length := _count(folder.model_value(*_WINDOW_KEYS)):
        rope = folder.model_value("rope_scaling", "rope_parameters")
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn":
            original = _count(rope.get("original_max_position_embeddings")) or length
            length = max(length, _count(original * float(rope.get("factor") or 1)))
        return Sourced(length, "config.json")
    if length := _count(folder.tokenizer_config.get("model_max_length")):
        return Sourced(length, "tokenizer_config.json")
    return Sourced(_UNSTATED_WINDOW, "a default, since no file states it")


def _sampling(folder: Folder, settings: Settings) -> dict[str, float]:
    options = {}
    for row in OPTIONS:
        value = folder.generation_config.get(row.name)
        if value is None or not row.in_checkpoint:
            continue
        try:
            options[row.name] = row.check(row.name, _as_number(row, value), settings)
        except RequestError as error:
            raise CheckpointError(
                f"{row.name} in {folder.path / 'generation_config.json'} cannot be used: {error} Correct or remove it."
            ) from None
    return options


def _as_number(row: Field, value: Any) -> Any:
    """Files hold numbers in quotes, and whole ones as floats. What is no number at all is left for the check."""
    # vLLM's exports write -1 for "off".
    if (row.name, value) == ("top_k", -1):
        return row.off
    try:
        if row.type == "FP32":
            return float(value)
        return int(float(value))
    except (OverflowError, TypeError, ValueError):
        return value
