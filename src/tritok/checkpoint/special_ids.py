"""Resolves the end, pad and stop ids, as plain integers that the vocabulary has."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tritok.checkpoint.files import Folder, token_text
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.errors import CheckpointError, show

_GENERATION = "generation_config.json"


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
