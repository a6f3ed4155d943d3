"""A SentencePiece `tokenizer.model` alone, through SentencePiece itself."""

import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from sentencepiece import SentencePieceProcessor

from tritok.checkpoint.families import CHATGLM2, CHATGLM3, GENERIC, recognise, tokenizer_class
from tritok.checkpoint.files import Folder, damaged, read_bytes
from tritok.checkpoint.tokenizer.base import AddedToken, SplittingTokenizer, declared_markup
from tritok.checkpoint.tokenizer.fast import GIGATOKEN, FastEncoder, Ids, from_sentencepiece
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes, sentencepiece_bytes
from tritok.checkpoint.vocabulary_files import is_whole_model, read_pieces, replace_in_pieces
from tritok.errors import CheckpointError
from tritok.support.work_budget import before_reference_encoding

# Protobuf messages merge when joined. This is `normalizer_spec { add_dummy_prefix: false }`, and its opposite.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
_DUMMY_PREFIX = b"\x1a\x02\x18\x01"
_RESERVED = re.compile(r"<reserved_\d+>|\[UNUSED_TOKEN_\d+\]|<unused\d+>|<\|\w+\|>|<(start|end)_of_\w+>")
# Baichuan's role markers: ordinary pieces in the file, control tokens in use.
_ROLE_KEYS = ("user_token_id", "assistant_token_id")


def _class_adds_the_space(folder: Folder) -> bool:
    """Outside legacy mode, transformers' LlamaTokenizer turns the file's dummy prefix off and adds the space itself.

    It may then save the file that way.
    """
    config, name = folder.tokenizer_config, tokenizer_class(folder)
    if name == "GemmaTokenizer" or config.get("legacy") is not False:
        return False
    # Older releases saved no such key, and always added it.
    return config.get("add_prefix_space", name == "LlamaTokenizer") is True


class _NulProcessor(SentencePieceProcessor):  # type: ignore[misc]
    """Reads a model that has a NUL in a piece, as InternLM 2's has, although some releases of SentencePiece refuse it.

    The library sees NUL swapped with a character that is in no piece, both in the model and in the text.
    """

    def __init__(self, model_proto: bytes) -> None:
        # These code points are for private use, so no normalizer changes them.
        spare = next(char for char in map(chr, range(0x10FFFD, 0xFFFFF, -1)) if char.encode() not in model_proto)
        super().__init__(model_proto=replace_in_pieces(model_proto, "\0", spare))
        self._spare = spare
        self._swap = str.maketrans("\0" + spare, spare + "\0")
        self._nul_bytes = [self.PieceToId("<0x00>")]
        self._spare_bytes = [self.PieceToId(f"<0x{byte:02X}>") for byte in spare.encode()]

    def encode(self, text: str) -> list[int]:
        if "\0" not in text and self._spare not in text:
            return list(self.Encode(text))
        ids = list(self.Encode(text.translate(self._swap)))
        if not self.IsByte(self._nul_bytes[0]):
            return ids
        # Where either character fell back to its bytes, those are swapped back.
        restored = []
        position = 0
        while position < len(ids):
            found = meant = ids[position : position + 1]
            if found == self._nul_bytes:
                meant = self._spare_bytes
            elif ids[position : position + len(self._spare_bytes)] == self._spare_bytes:
                found, meant = self._spare_bytes, self._nul_bytes
            restored += meant
            position += len(found)
        return restored

    def id_to_piece(self, ids: int | list[int]) -> Any:
        if isinstance(ids, list):
            return [piece.replace(self._spare, "\0") for piece in self.IdToPiece(ids)]
        return self.IdToPiece(ids).replace(self._spare, "\0")

    def piece_to_id(self, piece: str) -> int:
        return int(self.PieceToId(piece.translate(self._swap)))


def _processor_class(path: Path, data: bytes) -> Any:
    """The class that reads this model. Refuses a file that is no whole model."""
    if not is_whole_model(data):
        raise damaged(path, "it is neither a whole SentencePiece model nor a tiktoken file")
    try:
        pieces = read_pieces(data)
    except (IndexError, KeyError):
        raise damaged(path, "one of its pieces cannot be read") from None
    if "\0" in "".join(pieces):
        return _NulProcessor
    return SentencePieceProcessor


class SentencePieceTokenizer(SplittingTokenizer):
    library = "sentencepiece"

    def __init__(self, folder: Folder, path: Path) -> None:
        data = read_bytes(path)
        processor = _processor_class(path, data)
        try:
            self._model = model = processor(model_proto=data)
            self._bare = processor(model_proto=data + _NO_DUMMY_PREFIX)
        except (RuntimeError, OSError, ValueError) as error:
            raise CheckpointError(
                f"sentencepiece {sentencepiece.__version__} cannot load {path}: {error}. "
                "Install the release that wrote it, or use the model's tokenizer.json."
            ) from None
        config = folder.tokenizer_config
        entries = model.get_piece_size()
        family = recognise(folder, "sentencepiece", entries)
        if family is GENERIC and _class_adds_the_space(folder):
            self._model = model = processor(model_proto=data + _DUMMY_PREFIX)
        self.source = path.name
        self._path = path
        self.eos = model.id_to_piece(model.eos_id()) if model.eos_id() >= 0 else ""

        control = {n for n in range(entries) if model.is_control(n) or model.is_unknown(n)}
        control |= {model.piece_to_id(text) for text in declared_markup(folder)}
        control |= {n for n in map(folder.generation_config.get, _ROLE_KEYS) if isinstance(n, int) and 0 <= n < entries}
        self.added = {model.id_to_piece(n): AddedToken(n, model.id_to_piece(n)) for n in sorted(control)}
        self.added = self._reserved() | self.added
        self._adopt(folder, family, entries)

        if not self.family.prefix and config.get("add_bos_token", self.family.bos):
            self.prefix = self._named(folder, "bos_token", model.bos_id())
        if config.get("add_eos_token"):
            self.suffix = self._named(folder, "eos_token", model.eos_id())
        self._first = self._bare if config.get("add_prefix_space") is False else model
        self._later = self._bare if config.get("legacy") is False else self._first

    def _reserved(self) -> dict[str, AddedToken]:
        """Markers that SentencePiece matches by itself, though no config declares them.

        With a dummy space, cutting the text at them would change its ids, so there they stay SentencePiece's.
        """
        model = self._model
        if model.encode("a") != self._bare.encode("a"):
            return {}
        pieces = enumerate(model.id_to_piece(list(range(model.get_piece_size()))))
        marked = ((n, piece) for n, piece in pieces if _RESERVED.fullmatch(piece))
        return {piece: AddedToken(n, piece, special=False) for n, piece in marked if model.encode(piece) == [n]}

    def _named(self, folder: Folder, key: str, default: int) -> tuple[int, ...]:
        named = [self.token_id(text) for text, _ in folder.named_tokens(key)]
        return tuple(n for n in [*named, default] if n is not None and n >= 0)[:1]

    @cached_property
    def _reachable(self) -> Any:
        """Control ids that SentencePiece itself finds in text: its user-defined pieces."""
        size = self._model.get_piece_size()
        ids = (t.id for t in self.added.values() if t.is_control and t.id < size)
        return frozenset(n for n in ids if not (self._model.is_control(n) or self._model.is_unknown(n)))

    def accelerate(self) -> None:
        """gigatoken works out merges from the pieces' scores. That is known to be exact only for these families."""
        if self.family in (CHATGLM2, CHATGLM3) and self._later is self._model:
            build = partial(from_sentencepiece, read_bytes(self._path))
            self.fast_encoder = FastEncoder.checked({GIGATOKEN: build}, self._reference)

    def _encode_between(self, text: str, first: bool) -> Ids:
        # gigatoken would read a control string as its token.
        if self.fast_encoder and not self.control.search(text):
            return self.fast_encoder(text)
        return self._reference(text, first)

    def _reference(self, text: str, first: bool = True) -> Ids:
        before_reference_encoding(text)
        ids = (self._first if first else self._later).encode(text)
        if not self._reachable.isdisjoint(ids):
            ids = [n for token in ids for n in (self._spell(token) if token in self._reachable else [token])]
        return np.array(ids, dtype=np.int32)

    def _spell(self, token: int) -> list[int]:
        piece = self._model.id_to_piece(token)
        return [*self._bare.encode(piece[:1]), *self._bare.encode(piece[1:])]

    def token_id(self, text: str) -> int | None:
        if text in self.added:
            return self.added[text].id
        token = int(self._model.piece_to_id(text))
        return token if self._model.id_to_piece(token) == text else None

    def _detokenizer(self) -> TokenBytes:
        entries = self._model.get_piece_size()
        pieces = [sentencepiece_bytes(piece) for piece in self._model.id_to_piece(list(range(entries)))]
        pieces += [b""] * (self.size - entries)
        for token in self.added.values():
            pieces[token.id] = sentencepiece_bytes(token.content)
        dummy_space = self._first.encode("a") != self._bare.encode("a")
        return TokenBytes(pieces, self.special_ids, self.prefix, dummy_space)
