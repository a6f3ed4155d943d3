"""Lists a checkpoint's tokens without a tokenizer library, to count and compare them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from tritok.checkpoint.families import recognise
from tritok.checkpoint.files import Folder, damaged, read_bytes, token_text
from tritok.errors import CheckpointError


def read_vocabulary(path: Path) -> dict[int, str]:
    """Each id's token, as its file spells it. Raises `CheckpointError`."""
    folder = Folder(path)
    try:
        tokens = _base_tokens(folder)
        tokens |= {int(number): text for text, number in folder.json("added_tokens.json").items()}
        for number, entry in (folder.tokenizer_config.get("added_tokens_decoder") or {}).items():
            tokens[int(number)] = token_text(entry) or ""
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"its tokenizer files: {error!r}") from None
    if not tokens:
        raise damaged(path, "its tokenizer has no tokens")
    return tokens


def _base_tokens(folder: Folder) -> dict[int, str]:
    if folder.has("tokenizer.json"):
        whole = folder.json("tokenizer.json")
        vocab = whole["model"]["vocab"]
        pairs = vocab.items() if isinstance(vocab, dict) else ((entry[0], n) for n, entry in enumerate(vocab))
        added = {int(entry["id"]): entry["content"] for entry in whole.get("added_tokens") or ()}
        return {int(number): text for text, number in pairs} | added
    single = [*sorted(folder.path.glob("*.tiktoken")), *folder.path.glob("*.model")]
    if folder.has("vocab.json"):
        kind, tokens = "vocab.json", {int(number): text for text, number in folder.json("vocab.json").items()}
    elif not single:
        raise CheckpointError(f"{folder.path} has no tokenizer.json, vocab.json, tokenizer.model or .tiktoken file.")
    elif (data := read_bytes(single[0])).startswith(b"\n"):
        pieces = (dict(_fields(entry))[1] for number, entry in _fields(data) if number == 1)
        kind, tokens = "sentencepiece", {n: piece.decode(errors="replace") for n, piece in enumerate(pieces)}
    else:
        words = data.decode("utf-8-sig").split()
        kind, tokens = "tiktoken", dict(zip(map(int, words[1::2]), words[::2], strict=True))
    return tokens | dict(enumerate(recognise(folder, kind, len(tokens)).specials, len(tokens)))


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The fields of a protobuf message that have a length. A SentencePiece model's first is its pieces."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte = data[position]
            position, value, shift = position + 1, value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    while position < len(data):
        number, kind = divmod(varint(), 8)
        if kind == 0:
            varint()
            continue
        length = varint() if kind == 2 else {1: 8, 5: 4}[kind]
        position += length
        if kind == 2:
            yield number, data[position - length : position]
