"""Vocabularies of ranked byte strings: the tiktoken files of Qwen 1, GLM-4, Kimi and Llama, and Mistral's Tekken."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import tiktoken

from tritok.checkpoint.families import TEKKEN, THREE_DIGIT_SPLIT, Family
from tritok.checkpoint.files import Folder, damaged
from tritok.checkpoint.tokenizer.base import AddedToken, SplittingTokenizer
from tritok.checkpoint.tokenizer.fast import GIGATOKEN, FastEncoder, Ids, from_qwen_ranks, from_ranks
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes
from tritok.checkpoint.vocabulary_files import read_tekken
from tritok.errors import RequestError
from tritok.support.work_budget import before_reference_encoding

# No combining mark is ASCII, a letter or a digit.
_LONG_RUN = re.compile(r"[^\w\x00-\x7f]{64,}")


class RankTokenizer(SplittingTokenizer):
    library = "tiktoken"

    def __init__(
        self, folder: Folder, path: Path, ranks: dict[bytes, int], family: Family, leading: Sequence[str] = ()
    ) -> None:
        """`leading` are control tokens whose ids come before the ranks."""
        self.source = path.name
        self.added = {text: AddedToken(n, text) for n, text in enumerate(leading)}
        self._adopt(folder, family, len(leading) + len(ranks))
        self._path = path
        self._ranks = ranks
        self._encoding = tiktoken.Encoding(family.name, pat_str=family.split, mergeable_ranks=ranks, special_tokens={})

    def accelerate(self) -> None:
        if self.family.name == "qwen1":
            build = partial(from_qwen_ranks, self._path)
        elif self.family.split == THREE_DIGIT_SPLIT:
            build = partial(from_ranks, self._ranks, self.family.split)
        else:
            return
        self.fast_encoder = FastEncoder.checked({GIGATOKEN: build}, self._reference)

    def _reference(self, text: str) -> Ids:
        before_reference_encoding(text)
        try:
            return np.array(self._encoding.encode_ordinary(text), dtype=np.int32)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # tiktoken panics when its regex runs out of stack.
            raise RequestError("The prompt has too long a run of one kind of character. Shorten it.") from None

    def _encode_between(self, text: str, first: bool) -> Ids:
        if self.family.nfc:
            text = to_nfc(text)
        return (self.fast_encoder or self._reference)(text)

    def token_id(self, text: str) -> int | None:
        return self.added[text].id if text in self.added else self._ranks.get(text.encode())

    def _detokenizer(self) -> TokenBytes:
        pieces = [b""] * self.size
        for piece, rank in self._ranks.items():
            pieces[rank] = piece
        for token in self.added.values():
            pieces[token.id] = token.content.encode()
        return TokenBytes(pieces, self.special_ids)


def from_tekken(folder: Folder, path: Path) -> RankTokenizer:
    tekken = read_tekken(path)
    try:
        tokenizer = RankTokenizer(folder, path, tekken.ids, replace(TEKKEN, split=tekken.split), tekken.specials)
    except (TypeError, ValueError) as error:
        raise damaged(path, f"its pattern: {error}") from None
    tokenizer.eos = TEKKEN.eos[0]
    return tokenizer


def to_nfc(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _LONG_RUN.sub(_in_order, text))


def _in_order(run: re.Match[str]) -> str:
    decomposed = "".join(unicodedata.normalize("NFD", char) for char in run[0])
    groups = groupby(decomposed, key=lambda char: unicodedata.combining(char) > 0)
    return "".join("".join(sorted(group, key=unicodedata.combining)) for _, group in groups)
