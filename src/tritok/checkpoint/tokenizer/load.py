"""Chooses the reader for a checkpoint's vocabulary, from the files' contents."""

from __future__ import annotations

import logging
from pathlib import Path

from tritok.checkpoint.families import FAMILIES, GENERIC, recognise, tokenizer_class
from tritok.checkpoint.files import Folder, read_bytes
from tritok.checkpoint.tokenizer import custom, hf, ranks
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.spm import SentencePieceTokenizer
from tritok.checkpoint.vocabulary_files import is_rank_file, read_ranks, single_file
from tritok.errors import CheckpointError

log = logging.getLogger(__name__)

_PLAIN_CLASSES = {"", "PreTrainedTokenizer", "TokenizersBackend", "SentencePieceBackend"}
_KNOWN_CLASSES = {
    *_PLAIN_CLASSES,
    *("GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer", "LLaMATokenizer", "GemmaTokenizer"),
    *("MistralCommonTokenizer", "MistralCommonBackend"),
    *(name for family in FAMILIES for name in family.classes),
}


def load_tokenizer(folder: Folder, trust_remote_code: bool = False) -> Tokenizer:
    name = tokenizer_class(folder)
    known = name in _KNOWN_CLASSES
    has_code = not known and "auto_map" in folder.tokenizer_config
    if folder.has("tokenizer.json") and not (has_code and trust_remote_code):
        if has_code:
            log.warning("Using tokenizer.json as written. To run %s instead, pass --trust-remote-code.", name)
        return hf.from_tokenizer_json(folder)

    single = single_file(folder)
    pair = folder.has("vocab.json") and folder.has("merges.txt")
    if not known and (has_code or single or pair or not folder.has("adapter_config.json")):
        return custom.load(folder, name, trust_remote_code)
    try:
        if pair:
            return hf.from_vocab_and_merges(folder)
        if single:
            return _from_single_file(folder, single, name)
        raise _no_vocabulary(folder)
    except CheckpointError:
        # A known class's name, over a vocabulary that only the checkpoint's own code reads.
        if trust_remote_code and "auto_map" in folder.tokenizer_config:
            return custom.load(folder, name, trust_remote_code)
        raise


def _from_single_file(folder: Folder, path: Path, name: str) -> Tokenizer:
    if path.suffix == ".json":
        return ranks.from_tekken(folder, path)
    if path.name == "tokenizer.model" and not is_rank_file(read_bytes(path)):
        return SentencePieceTokenizer(folder, path)
    entries = read_ranks(path)
    family = recognise(folder, "tiktoken", len(entries))
    if family is not GENERIC:
        return ranks.RankTokenizer(folder, path, entries, family)
    for expected in FAMILIES:
        if expected.format == "tiktoken" and name in expected.classes:
            raise CheckpointError(
                f"{path} is cut off, or is another vocabulary: it has {len(entries)} entries, and {name} has "
                f"{expected.entries}. Copy it again, or else add its tokenizer.json or pass --trust-remote-code."
            )
    raise CheckpointError(
        f"{path} is a tiktoken file of {len(entries)} entries, which is no family that tritok knows, and such a "
        "file does not say how to split text. If it was cut off, copy it again. Otherwise use the model's "
        "Hugging Face folder, with its tokenizer.json or with --trust-remote-code."
    )


def _no_vocabulary(folder: Folder) -> CheckpointError:
    if folder.has("adapter_config.json"):
        base = folder.json("adapter_config.json").get("base_model_name_or_path") or "its base model"
        return CheckpointError(
            f"{folder.path} holds only an adapter (adapter_config.json), and no tokenizer. "
            f"Give the base model, {base}, or merge the adapter into it and give the merged folder."
        )
    for present, missing in (("vocab.json", "merges.txt"), ("merges.txt", "vocab.json")):
        if folder.has(present):
            return CheckpointError(f"{folder.path} has {present} but no {missing}. Copy it from the base model.")
    return CheckpointError(
        f"{folder.path} has no tokenizer: none of tokenizer.json, vocab.json with merges.txt, tokenizer.model, "
        "tekken.json, tiktoken.model or a .tiktoken file. Give the checkpoint's folder, or copy its tokenizer here."
    )
