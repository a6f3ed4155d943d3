"""tiktoken rank files: Qwen 1's `qwen.tiktoken` and GLM-4's `tokenizer.model`."""

from __future__ import annotations

import unicodedata
from pathlib import Path

import numpy as np
import tiktoken

from tritok.checkpoint.families import Family
from tritok.checkpoint.files import Folder
from tritok.checkpoint.tokenizer import fast
from tritok.checkpoint.tokenizer.base import SplittingTokenizer
from tritok.checkpoint.tokenizer.fast import FastEncoder, Ids
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes
from tritok.errors import RequestError


class RankTokenizer(SplittingTokenizer):
    library = "tiktoken"

    def __init__(self, folder: Folder, path: Path, ranks: dict[bytes, int], family: Family) -> None:
        self.source = path.name
        self.added = {}
        self._adopt(folder, family, len(ranks))
        self._path = path
        self._ranks = ranks
        self._encoding = tiktoken.Encoding(family.name, pat_str=family.split, mergeable_ranks=ranks, special_tokens={})

    def accelerate(self) -> None:
        path, name = self._path, self.family.name
        if name in fast.TIKTOKEN_SCHEMES:
            self.fast_encoder = FastEncoder.checked(lambda: fast.from_tiktoken(path, name), self._reference)

    def _reference(self, text: str) -> Ids:
        try:
            return np.array(self._encoding.encode_ordinary(text), dtype=np.int32)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # tiktoken panics when its regex runs out of stack.
            raise RequestError("The prompt has too long a run of one kind of character. Shorten it.") from None

    def _encode_between(self, text: str, first: bool) -> Ids:
        return (self.fast_encoder or self._reference)(unicodedata.normalize("NFC", text) if self.family.nfc else text)

    def token_id(self, text: str) -> int | None:
        return self.added[text].id if text in self.added else self._ranks.get(text.encode())

    def _detokenizer(self) -> TokenBytes:
        pieces = [*self._ranks, *[b""] * (self.size - len(self._ranks))]
        for token in self.added.values():
            pieces[token.id] = token.content.encode()
        return TokenBytes(pieces, self.special_ids)
