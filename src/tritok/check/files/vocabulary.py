"""Lists a checkpoint's tokens without a tokenizer library, to count and compare them."""

from __future__ import annotations

from pathlib import Path

from tritok.checkpoint.families import recognise
from tritok.checkpoint.files import Folder, damaged, read_bytes, token_text
from tritok.checkpoint.vocabulary_files import is_rank_file, read_pieces, read_ranks, read_tekken, single_file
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
    single = single_file(folder) or min(folder.path.glob("*.model"), default=None)
    if folder.has("vocab.json"):
        kind = "vocab.json"
        tokens = {int(number): text for text, number in folder.json("vocab.json").items()}
    elif not single:
        raise CheckpointError(
            f"{folder.path} has no tokenizer.json, vocab.json, tokenizer.model, tekken.json or tiktoken file."
        )
    elif single.suffix == ".json":
        tekken = read_tekken(single)
        return dict(enumerate(tekken.specials)) | _spelt(tekken.ids)
    elif single.suffix == ".tiktoken" or is_rank_file(read_bytes(single)):
        kind = "tiktoken"
        tokens = _spelt(read_ranks(single))
    else:
        kind = "sentencepiece"
        tokens = dict(enumerate(read_pieces(read_bytes(single))))
    return tokens | recognise(folder, kind, len(tokens)).control_tokens(len(tokens))


def _spelt(ranks: dict[bytes, int]) -> dict[int, str]:
    return {number: piece.decode("latin-1") for piece, number in ranks.items()}
