"""Chooses the reader for a checkpoint's vocabulary. One that tritok does not know goes through transformers."""

import contextlib
import fcntl
import json
import logging
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tritok.checkpoint.families import FAMILIES, GENERIC, recognise, tokenizer_class
from tritok.checkpoint.files import Folder, digest_of, read_bytes
from tritok.checkpoint.tokenizer import hf, ranks
from tritok.checkpoint.tokenizer.base import AddedToken, Tokenizer
from tritok.checkpoint.tokenizer.control_mask import ControlMask
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.checkpoint.tokenizer.hf import HfTokenizer
from tritok.checkpoint.tokenizer.spm import SentencePieceTokenizer
from tritok.checkpoint.tokenizer.token_bytes import OpaqueDecoder, TokenBytes
from tritok.checkpoint.vocabulary_files import is_rank_file, read_ranks, single_file
from tritok.contract.messages import Notices
from tritok.errors import CheckpointError, RequestError, one_line
from tritok.support.work_budget import before_reference_encoding

log = logging.getLogger(__name__)

_PLAIN_CLASSES = {"", "PreTrainedTokenizer", "TokenizersBackend", "SentencePieceBackend"}
_KNOWN_CLASSES = {
    *_PLAIN_CLASSES,
    *("GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer", "LLaMATokenizer", "GemmaTokenizer"),
    *("MistralCommonTokenizer", "MistralCommonBackend"),
    *(name for family in FAMILIES for name in family.classes),
}


def load_tokenizer(folder: Folder, trust_remote_code: bool = False) -> Tokenizer:
    """Reads a checkpoint's vocabulary. The processes of one server parse it once, and share the result."""
    # Only the server's own account can write to this folder, so a pickle in it is safe to load.
    scratch = Notices.from_environment().folder
    if not os.path.isdir(scratch) or not (folder.has("tokenizer.json") or folder.has("vocab.json")):
        return _read_tokenizer(folder, trust_remote_code)
    saved = Path(scratch, f"tokenizer-{digest_of(folder.path)}-{trust_remote_code}")
    with _locked(scratch):
        if not saved.exists():
            tokenizer = _read_tokenizer(folder, trust_remote_code)
            if not _save(tokenizer, saved):
                return tokenizer
    # The process that has parsed the files takes a copy too, which is far smaller.
    copy: Tokenizer = pickle.loads(saved.read_bytes())
    return copy


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Triton starts its models all at once."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _save(tokenizer: Tokenizer, path: Path) -> bool:
    """Where this returns False, each process parses the files."""
    if not isinstance(tokenizer, HfTokenizer) or not isinstance(tokenizer.detokenizer, TokenBytes):
        return False
    draft = path.with_suffix(".draft")
    try:
        draft.write_bytes(pickle.dumps(tokenizer))
        draft.rename(path)
    except OSError:
        return False
    return True


def _read_tokenizer(folder: Folder, trust_remote_code: bool) -> Tokenizer:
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
        return load(folder, name, trust_remote_code)
    try:
        if pair:
            return hf.from_vocab_and_merges(folder)
        if single:
            return _from_single_file(folder, single, name)
        raise _no_vocabulary(folder)
    except CheckpointError:
        # A known class's name, over a vocabulary that only the checkpoint's own code reads.
        if trust_remote_code and "auto_map" in folder.tokenizer_config:
            return load(folder, name, trust_remote_code)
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


def load(folder: Folder, name: str, trust_remote_code: bool) -> Tokenizer:
    has_code = "auto_map" in folder.tokenizer_config
    refusal = CheckpointError(
        f"{folder.path / 'tokenizer_config.json'} names the tokenizer class {name}, which tritok does not know. "
        "If you trust the checkpoint's Python, pass --trust-remote-code to run it."
    )
    if has_code and not trust_remote_code:
        raise refusal
    try:
        import transformers
    except ImportError:
        raise CheckpointError(f"The tokenizer class {name} needs transformers. Install it with pip.") from None
    if not has_code and not hasattr(transformers, name):
        raise CheckpointError(f"{refusal} That needs an auto_map entry that says where the class is.")
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder.path, trust_remote_code=trust_remote_code)
        if not has_code and getattr(loaded, "is_fast", False):
            return HfTokenizer(json.loads(loaded.backend_tokenizer.to_str()), folder.path / "tokenizer_config.json")
        return CustomTokenizer(loaded)
    except Exception as error:
        raise CheckpointError(
            f"The tokenizer class {name} in {folder.path} fails on transformers {transformers.__version__} "
            f"({one_line(repr(error), 300)}). Install the release that it was written for."
        ) from None


class CustomTokenizer(Tokenizer):
    library = "transformers"

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocab: dict[Any, int] = tokenizer.get_vocab()
        self.source = f"{type(tokenizer).__name__} (transformers)"
        self.size = max(len(tokenizer), max(self._vocab.values()) + 1)
        self.eos = str(tokenizer.eos_token or "")
        special = set(map(str, tokenizer.all_special_tokens))
        added = {str(token): (n, token.special) for n, token in tokenizer.added_tokens_decoder.items()}
        added |= {text: (tokenizer.convert_tokens_to_ids(text), True) for text in special}
        # Tokenizers built on tiktoken keep their control tokens here.
        added |= {text: (n, True) for text, n in (vars(tokenizer).get("special_tokens") or {}).items()}
        self.added = {text: AddedToken(n, text, flag) for text, (n, flag) in added.items() if n is not None}

        bare, wrapped = self.encode("a").tolist(), list(tokenizer.encode("a"))
        start = next((n for n in range(len(wrapped)) if wrapped[n : n + len(bare)] == bare), None)
        if start is not None:
            self.prefix, self.suffix = tuple(wrapped[:start]), tuple(wrapped[start + len(bare) :])

    def _ids(self, text: str, **options: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, **options)) if text else []

    def encode(self, text: str, mask: ControlMask | None = None) -> Ids:
        before_reference_encoding(text)
        if not mask:
            return np.array(self._ids(text), dtype=np.int32)
        control = {token.id for token in self.added.values() if token.is_control} - {self._tokenizer.unk_token_id}
        ids, position = [], 0
        for match in [*self.control.finditer(text), None]:
            plain = mask.reveal(text[position : match.start() if match else None])
            between = self._ids(plain, split_special_tokens=True)
            if not control.isdisjoint(between):
                raise RequestError(
                    "messages hold a control string that this checkpoint's own tokenizer cannot keep as text. "
                    "Remove it from the message."
                )
            ids += between
            if match:
                ids.append(self.added[match[0]].id)
                position = match.end()
        return np.array(ids, dtype=np.int32)

    def token_id(self, text: str) -> int | None:
        return self.added[text].id if text in self.added else self._vocab.get(text)

    def _detokenizer(self) -> OpaqueDecoder:
        def decode(ids: list[int]) -> str:
            return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

        return OpaqueDecoder(decode, self.size, self.special_ids)
