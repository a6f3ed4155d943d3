"""Which media a checkpoint takes, and how they are placed in a prompt.

A checkpoint with an image processor needs no row here: its files name the processor and the placeholder. A row holds
what they do not say.
"""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass, replace

from tritok.checkpoint.files import Folder, Json, token_text
from tritok.checkpoint.template.chat_template import ChatTemplate, Message
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.errors import RequestError

_TEXT = {"type": "text", "text": "a"}


@dataclass(frozen=True)
class Modality:
    name: str
    # Recognised by `model_type` in config.json.
    model_types: tuple[str, ...]
    # transformers' class. It does the pixel and audio work, and says what one item's placeholder expands to.
    # Where no row names it, the checkpoint's files do, and tritok compares its own results with it before use.
    processor: str = ""
    # The one token that stands for an item until then, if the files name none.
    anchor: str = ""
    # The key under which they name it, if that is not `image_token` or `audio_token`.
    anchor_key: str = ""
    # What to write for item `n` where the template takes only strings.
    marker: str = "{anchor}"
    kind: str = "image"
    # The keys of `mm_processor_kwargs` that a request may set.
    options: tuple[str, ...] = ()
    # Whether `size` gives the longest side of an image, in place of its least and greatest area.
    sized_by_side: bool = False
    # The processor's attributes for the tokens on each side of the anchor, where it looks at them.
    frame: tuple[str, str] | None = None
    # The first axis of its arrays counts prompts, and the second their tiles. Otherwise the first counts items.
    nested: bool = False
    # The processor opens every prompt with BOS, although the tokenizer does not.
    adds_bos: bool = False
    # Unless told, the processor takes the rows of an image that is 1 or 3 pixels high for its channels.
    guesses_channels: bool = False
    # The fewest placeholders of one item. Qwen2-Audio's model takes a single one for a prompt not yet expanded.
    least_tokens: int = 1
    # For a model that takes one prompt and gives one answer, the layout in `preprocessing/media/plain.py`.
    plain: str = ""
    # What the processor writes after a prompt that has media.
    closer: str = ""
    # `token_type_ids` tells the prompt, which attends both ways, from the answer.
    marks_answer: bool = False
    # How the processor pads a batch, where it overrules the tokenizer.
    pads_left: bool = False
    pad_id: int | None = None


_AREA = ("min_pixels", "max_pixels", "size")
_QWEN_IMAGE = "<|vision_start|>{anchor}<|vision_end|>"

MODALITIES = (
    Modality("Qwen2-VL", ("qwen2_vl",), "Qwen2VLProcessor", "<|image_pad|>", marker=_QWEN_IMAGE, options=_AREA),
    Modality("Qwen2.5-VL", ("qwen2_5_vl",), "Qwen2_5_VLProcessor", "<|image_pad|>", marker=_QWEN_IMAGE, options=_AREA),
    Modality(
        "Qwen2-Audio",
        ("qwen2_audio",),
        "Qwen2AudioProcessor",
        "<|AUDIO|>",
        marker="Audio {n}: <|audio_bos|>{anchor}<|audio_eos|>\n",
        kind="audio",
        least_tokens=2,
        frame=("audio_bos_token", "audio_eos_token"),
    ),
    # SmolVLM 2's own processor differs from this one only for video.
    Modality(
        "SmolVLM",
        ("idefics3", "smolvlm"),
        "Idefics3Processor",
        "<image>",
        options=("do_image_splitting", "size"),
        sized_by_side=True,
        nested=True,
    ),
    Modality(
        "PaliGemma", ("paligemma",), "PaliGemmaProcessor", "<image>", plain="paligemma", closer="\n", marks_answer=True
    ),
    Modality("Fuyu", ("fuyu",), "FuyuProcessor", "|SPEAKER|", plain="fuyu", closer="<0x04>", pads_left=True, pad_id=0),
    Modality("Emu3", ("emu3",), "Emu3Processor", "<image>", adds_bos=True, guesses_channels=True),
    Modality(
        "ERNIE-4.5-VL",
        ("ernie4_5_vl_moe", "ernie4_5_vl", "ernie4_5_moe_vl"),
        "Ernie4_5_VLMoeProcessor",
        "<|IMAGE_PLACEHOLDER|>",
        marker="Picture {n}:<|IMAGE_START|>{anchor}<|IMAGE_END|>",
        options=("size",),
        frame=("image_start_token", "image_end_token"),
    ),
    Modality("Qwen3-VL", ("qwen3_vl", "qwen3_vl_moe"), anchor="<|image_pad|>", marker=_QWEN_IMAGE, options=_AREA),
    Modality("Qwen3.5", ("qwen3_5", "qwen3_5_moe"), anchor="<|image_pad|>", marker=_QWEN_IMAGE, options=_AREA),
    # For these two, config.json's image token is what the placeholder expands to.
    Modality("Gemma 3", ("gemma3",), anchor="<start_of_image>", anchor_key="boi_token"),
    Modality("Llama 4", ("llama4",), anchor="<|image|>"),
    Modality("HunyuanVL", ("hunyuan_vl",), frame=("image_start_token", "image_end_token")),
)

_VISION_PART = re.compile(r"vision|visual|image|vit_|vq_")


def find_modality(folder: Folder) -> Modality | None:
    row = _row_of(folder)
    if not row.processor and not _takes_images(folder):
        return None
    anchor = _named_token(folder, row.anchor_key or f"{row.kind}_token") or row.anchor or _image_token(folder)
    return replace(row, anchor=anchor or "")


def why_no_media(folder: Folder) -> str:
    """For a checkpoint that has no modality."""
    if _has_vision_part(folder):
        return "this checkpoint lacks its image processor's preprocessor_config.json, so it takes only text"
    if "audio_config" in folder.config:
        return f"tritok serves only text on {folder.config.get('model_type')} models; it knows the audio of Qwen2-Audio"
    return "this model takes only text"


def named_processor(folder: Folder) -> str:
    """The class that the checkpoint's files name, if any."""
    configs = (folder.json("processor_config.json"), image_processor_config(folder), folder.tokenizer_config)
    for config in configs:
        if config.get("processor_class"):
            return str(config["processor_class"])
    return ""


def image_processor_config(folder: Folder) -> Json:
    """transformers 5 saves it inside the processor's config, and earlier releases in a file of its own."""
    nested = folder.json("processor_config.json").get("image_processor")
    if isinstance(nested, dict):
        return nested
    return folder.json("preprocessor_config.json")


def _row_of(folder: Folder) -> Modality:
    """A folder without `model_type`, such as a saved processor, is known by the processor that it names."""
    model_type = folder.config.get("model_type")
    if model_type:
        rows = [row for row in MODALITIES if model_type in row.model_types]
        return rows[0] if rows else Modality(str(model_type), (model_type,))
    processor = named_processor(folder)
    name = processor.removesuffix("Processor")
    for row in MODALITIES:
        if processor and (processor == row.processor or name == re.sub(r"\W", "", row.name)):
            return row
    return Modality(name or "This model", ())


def _has_vision_part(folder: Folder) -> bool:
    return any(isinstance(part, dict) and _VISION_PART.search(key) for key, part in folder.config.items())


def _takes_images(folder: Folder) -> bool:
    """A language model that was taken out of a multimodal one often keeps the processor's files."""
    if folder.config.get("model_type") and not _has_vision_part(folder):
        return False
    return bool(image_processor_config(folder))


def _named_token(folder: Folder, key: str) -> str | None:
    config = folder.tokenizer_config
    places = (
        config,
        config.get("extra_special_tokens"),
        folder.special_tokens_map,
        folder.json("processor_config.json"),
    )
    for place in places:
        if isinstance(place, dict) and token_text(place.get(key)):
            return token_text(place[key])
    return None


def _image_token(folder: Folder) -> str | None:
    """The text of the image token that config.json gives by its id."""
    token_id = folder.model_value("image_token_id", "image_token_index")
    if token_id is None:
        return None
    declared = folder.tokenizer_config.get("added_tokens_decoder") or {}
    if str(token_id) in declared:
        return token_text(declared[str(token_id)])
    added = folder.json("tokenizer.json").get("added_tokens") or ()
    return next((token_text(entry) for entry in added if entry["id"] == token_id), None)


def part_spellings(kind: str) -> list[Message]:
    """Templates know media by the part's type or by one of its keys, in transformers' spelling or in OpenAI's."""
    return [{"type": name, kind: kind, f"{kind}_url": {"url": kind}} for name in (kind, f"{kind}_url", f"input_{kind}")]


def with_templates_anchor(
    modality: Modality | None, template: ChatTemplate | None, tokenizer: Tokenizer
) -> Modality | None:
    """Some configs name no image token, and some name the one that the template's placeholder expands to."""
    if modality is None or template is None or modality.processor:
        return modality
    written = _tokens_for_an_image(template, tokenizer)
    if not written or modality.anchor in written:
        return modality
    # A placeholder stands alone, or between a start and an end.
    return replace(modality, anchor=written[len(written) // 2])


def _tokens_for_an_image(template: ChatTemplate, tokenizer: Tokenizer) -> list[str]:
    """The control tokens that one more image adds to a prompt, in order."""

    def tokens(*parts: Message) -> Counter[str]:
        return Counter(tokenizer.control.findall(template.render([{"role": "user", "content": list(parts)}])))

    for image in part_spellings("image"):
        with contextlib.suppress(RequestError):
            if added := tokens(image, _TEXT) - tokens(_TEXT):
                return list(added)
    return []
