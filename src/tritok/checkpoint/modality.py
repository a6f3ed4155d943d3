"""Which media a checkpoint takes, and how its family places them in a prompt, as rows of data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tritok.checkpoint.files import Folder, token_text


@dataclass(frozen=True)
class Modality:
    name: str
    # Recognised by `model_type` in config.json.
    model_types: tuple[str, ...]
    # transformers' class. It does the pixel and audio work, and says what one item's placeholder expands to.
    processor: str
    # The one token that stands for an item until then.
    anchor: str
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
    Modality("Qwen2-VL", ("qwen2_vl",), "Qwen2VLProcessor", "<|image_pad|>", _QWEN_IMAGE, options=_AREA),
    Modality("Qwen2.5-VL", ("qwen2_5_vl",), "Qwen2_5_VLProcessor", "<|image_pad|>", _QWEN_IMAGE, options=_AREA),
    Modality(
        "Qwen2-Audio",
        ("qwen2_audio",),
        "Qwen2AudioProcessor",
        "<|AUDIO|>",
        "Audio {n}: <|audio_bos|>{anchor}<|audio_eos|>\n",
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
        "Picture {n}:<|IMAGE_START|>{anchor}<|IMAGE_END|>",
        options=("size",),
        frame=("image_start_token", "image_end_token"),
    ),
)


def find_modality(folder: Folder) -> Modality | None:
    """A folder without `model_type`, such as a saved processor, is known by the processor that it names."""
    model_type, config = folder.config.get("model_type"), folder.tokenizer_config
    for row in MODALITIES:
        if model_type in row.model_types if model_type else config.get("processor_class") == row.processor:
            places = (config, config.get("extra_special_tokens"), folder.special_tokens_map)
            named = (token_text(place.get(f"{row.kind}_token")) for place in places if isinstance(place, dict))
            return replace(row, anchor=next(filter(None, named), row.anchor))
    return None


def why_no_media(folder: Folder) -> str:
    """For a checkpoint that has no modality."""
    if not {"vision_config", "audio_config"} & folder.config.keys():
        return "this model takes only text"
    names = ", ".join(row.name for row in MODALITIES)
    return f"tritok serves only text on {folder.config.get('model_type')} models; it knows the media of {names}"
