"""Everything that tritok resolves from a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tritok.checkpoint import special_ids
from tritok.checkpoint.built_in import built_in_template
from tritok.checkpoint.families import COMPANION_STOPS
from tritok.checkpoint.files import Folder, locate
from tritok.checkpoint.modality import Modality, find_modality, with_templates_anchor
from tritok.checkpoint.special_ids import Sourced, SpecialIds
from tritok.checkpoint.template.chat_template import ChatTemplate, load_template
from tritok.checkpoint.template.probe import find_turn_ends
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.load import load_tokenizer
from tritok.contract.fields import OPTIONS, Field
from tritok.errors import CheckpointError, RequestError
from tritok.settings import Settings
from tritok.support.parsing import parse_boolean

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
        chat_format = special_ids.read_chat_format(folder)
        template = load_template(folder, _default_tokens(tokenizer), settings.chat_template)
        template = template or built_in_template(folder, tokenizer)
        modality = with_templates_anchor(modality, template, tokenizer)
        layout = ""
        if not template and chat_format != "raw":
            layout = chat_format or tokenizer.family.layout

        turn_ends, found_in = [], ""
        if template:
            turn_ends = find_turn_ends(template, tokenizer, special_ids.declared_stops(folder, tokenizer))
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
            ids=special_ids.resolve(folder, tokenizer, turn_ends, found_in),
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
