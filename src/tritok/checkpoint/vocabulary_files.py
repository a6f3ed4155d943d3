"""The formats of tiktoken, Tekken and SentencePiece files, for the tokenizers and the guard. Standard library only."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tritok.checkpoint.files import Folder, Json, damaged, read_json, read_text
from tritok.support.parsing import decode_text

_FIRST_RANK = re.compile(r"[A-Za-z0-9+/]+=* 0\r?\n")
# Protobuf's wire types.
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# The field of a SentencePiece model that holds a piece, and the field of a piece that holds its text.
_PIECE = _PIECE_TEXT = 1
# The last field that every SentencePiece model has.
_NORMALIZER = 3
# The control tokens of a Tekken file that lists none, as those up to version 7 may.
_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


@dataclass(frozen=True)
class Tekken:
    """Mistral's `tekken.json`. Its control tokens have the first ids, and the ranks follow."""

    specials: list[str]
    ids: dict[bytes, int]
    split: str
    # Of the chat layout.
    version: int
    # What a request may tell the model, such as `reasoning_effort`, with the values and defaults.
    settings: Json


def single_file(folder: Folder) -> Path | None:
    """The vocabulary, if it is a tiktoken, SentencePiece or Tekken file."""
    for pattern in ("*.tiktoken", "tokenizer.model", "tiktoken.model"):
        if paths := sorted(folder.path.glob(pattern)):
            return paths[0]
    return tekken_file(folder)


def tekken_file(folder: Folder) -> Path | None:
    return min(folder.path.glob("tekken*.json"), default=None)


def read_tekken(path: Path) -> Tekken:
    whole = read_json(path)
    try:
        config = whole["config"]
        version = int(config["version"].removeprefix("v"))
        if version <= 7 and whole.get("special_tokens") is None:
            named = dict(enumerate(_TEKKEN_SPECIALS))
        else:
            named = {entry["rank"]: entry["token_str"] for entry in whole["special_tokens"]}
        first, size = config["default_num_special_tokens"], config["default_vocab_size"]
        specials = [named.get(n, f"<SPECIAL_{n}>") for n in range(first)]
        # The file has more ranks than the model uses.
        used = whole["vocab"][: size - first]
        ids = {base64.b64decode(entry["token_bytes"], validate=True): first + entry["rank"] for entry in used}
        if list(ids.values()) != list(range(first, size)):
            raise ValueError(f"its vocab does not have the ranks 0 to {size - first - 1}")
        return Tekken(specials, ids, config["pattern"], version, whole.get("model_settings_builder") or {})
    except KeyError as error:
        raise damaged(path, f"it lacks {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(path, error) from None


def is_rank_file(data: bytes) -> bool:
    """Whether this is a tiktoken file. GLM-4 gives its own the name that SentencePiece models have."""
    try:
        return _FIRST_RANK.match(decode_text(data[:64])) is not None
    except UnicodeDecodeError:
        return False


def read_ranks(path: Path) -> dict[bytes, int]:
    """A tiktoken file's tokens, and their ids."""
    ranks: dict[bytes, int] = {}
    for line in filter(str.strip, read_text(path).splitlines()):
        try:
            piece, rank = line.split()
            if int(rank) != len(ranks):
                raise ValueError
            ranks[base64.b64decode(piece, validate=True)] = int(rank)
        except ValueError:
            raise damaged(path, f"entry {len(ranks) + 1} is not base64 and its rank") from None
    return ranks


def read_pieces(model: bytes) -> list[str]:
    """A SentencePiece model's pieces, in the order of their ids."""
    entries = (entry for number, entry in _protobuf_fields(model) if number == _PIECE)
    return [dict(_protobuf_fields(entry))[_PIECE_TEXT].decode(errors="replace") for entry in entries]


def is_whole_model(model: bytes) -> bool:
    """Whether a SentencePiece file has all its parts. One that is cut between two of them still parses."""
    try:
        return {number for number, _ in _protobuf_fields(model)} >= {_PIECE, _NORMALIZER}
    except (IndexError, KeyError):
        return False


def replace_in_pieces(model: bytes, old: str, new: str) -> bytes:
    """Returns a whole SentencePiece model in which every piece has `new` in place of `old`."""
    fields = []
    for number, content in _protobuf_fields(model):
        if number == _PIECE and old.encode() in content:
            text = dict(_protobuf_fields(content))[_PIECE_TEXT]
            if old.encode() in text:
                # Of two values for one field, protobuf takes the later.
                content += _protobuf_field(_PIECE_TEXT, text.replace(old.encode(), new.encode()))
        fields.append(_protobuf_field(number, content))
    return b"".join(fields)


def _protobuf_field(number: int, content: bytes) -> bytes:
    head = bytearray()
    for value in (number * 8 + _WITH_LENGTH, len(content)):
        while value >= 0x80:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return bytes(head) + content


def _protobuf_fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the content of each field that has a length."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            _, position = _varint(message, position)
        elif wire_type == _WITH_LENGTH:
            length, position = _varint(message, position)
            if position + length > len(message):
                raise IndexError("a field is cut off")
            yield number, message[position : position + length]
            position += length
        else:
            position += _FIXED_SIZES[wire_type]


def _varint(message: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = shift = 0
    while True:
        byte = message[position]
        position += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position
