"""Whether a tokenizer is the one that an engine was built for. Standard library only."""

import re
from collections.abc import Iterator
from pathlib import Path

from tritok.check.findings import Finding, warning
from tritok.checkpoint.families import recognise
from tritok.checkpoint.files import Folder, damaged, locate, read_bytes, token_text
from tritok.checkpoint.vocabulary_files import is_rank_file, read_pieces, read_ranks, read_tekken, single_file
from tritok.errors import CheckpointError, TritokError
from tritok.repository.engine import Engine

# An engine's vocabulary is often padded, but not by this much.
_LEAST_SHARE = 0.75
# Rounding a checkpoint's own vocab_size up for the GPUs adds no more than this.
_MOST_PADDING = 1024
# Engines of these architectures wrap a model of any family.
_WRAPPERS = ("medusa", "eagle", "redrafter", "decoder", "encoder", "gpt")


def check_tokenizer_fits(engine: Engine, model: str, size: int) -> Iterator[Finding]:
    found = f"The tokenizer in {model} has {size} ids, and the vocabulary of {engine.path} has {engine.vocab_size}."
    fix = "Give the checkpoint that the engine was built from."
    if size > engine.vocab_size:
        fix += " If tokens were added to it, resize its embeddings and build the engine again."
        yield Finding("vocabulary-too-large", found, f"token ids below {engine.vocab_size}.", fix)
    elif architecture := _other_architecture(engine, model, size):
        found += f" The checkpoint is a {architecture}, and the engine a {engine.architecture}."
        yield Finding("wrong-tokenizer", found, "the engine's own tokenizer, or every id means other text.", fix)
    elif size < _LEAST_SHARE * engine.vocab_size:
        yield warning(
            "vocabulary-much-smaller", found, "the engine's own tokenizer, which this is unlikely to be.", fix
        )


def _other_architecture(engine: Engine, model: str, size: int) -> str:
    """The checkpoint's, if both that and its size differ from the engine's.

    Neither tells alone: Mistral is built as Llama, and fine-tunes grow their vocabularies.
    """
    if engine.vocab_size - size <= _MOST_PADDING:
        return ""
    try:
        folder = Folder(locate(model))
        rows = folder.model_value("padded_vocab_size", "vocab_size")
    except (ImportError, TritokError):
        return ""
    if isinstance(rows, int) and abs(engine.vocab_size - rows) <= _MOST_PADDING:
        return ""
    # A model that also takes images names its language model in a part of its own.
    parts = [folder.config, folder.config.get("text_config"), folder.config.get("llm_config")]
    names = []
    for part in parts:
        if isinstance(part, dict):
            if isinstance(part.get("architectures"), list):
                names += part["architectures"]
            names.append(part.get("model_type"))
    families = {_family(name): name for name in reversed(names) if isinstance(name, str) and _family(name)}
    built = _family(engine.architecture)
    if not families or not built or built in _WRAPPERS:
        return ""
    if any(family in built or built in family for family in families):
        return ""
    return str(next(name for name in names if name in families.values()))


def _family(architecture: str) -> str:
    """Qwen2ForCausalLM, QWenLMHeadModel and qwen2_vl are all qwen."""
    return re.split(r"For[A-Z]|LMHead|Model|[^A-Za-z]", architecture)[0].lower()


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
