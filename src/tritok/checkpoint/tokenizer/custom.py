"""Tokenizers that tritok does not know, through transformers."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from tritok.checkpoint.files import Folder
from tritok.checkpoint.tokenizer.base import AddedToken, Tokenizer
from tritok.checkpoint.tokenizer.control_mask import ControlMask
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.checkpoint.tokenizer.hf import HfTokenizer
from tritok.checkpoint.tokenizer.token_bytes import OpaqueDecoder
from tritok.errors import CheckpointError, RequestError, one_line
from tritok.support.work_budget import before_reference_encoding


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
