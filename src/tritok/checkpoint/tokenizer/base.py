"""What every vocabulary offers, whichever library reads it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from tritok.checkpoint.families import GENERIC, Family
from tritok.checkpoint.files import Folder, damaged, token_text
from tritok.checkpoint.tokenizer.control_mask import ControlMask, any_of
from tritok.checkpoint.tokenizer.fast import FastEncoder, Ids
from tritok.checkpoint.tokenizer.token_bytes import Detokenizer, TokenBytes

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")

# Added tokens that only shorten ordinary text: white space, words, single characters and Gemma's HTML tags.
_ORDINARY = re.compile(
    r"[\w\s▁'-]+|.|</?(table|caption|thead|tbody|tfoot|tr|th|td|h[1-6]|blockquote|strong|em|b|i|u|s|sub|sup"
    r"|code|a|html|body|img|span|ul|li|div|iframe|footer)>"
)


@dataclass(frozen=True)
class AddedToken:
    id: int
    content: str
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False

    @classmethod
    def from_entry(cls, token_id: int, entry: dict[str, object]) -> AddedToken:
        return cls(token_id, str(entry["content"]), *(bool(entry.get(flag)) for flag in _FLAGS))

    @property
    def is_control(self) -> bool:
        return self.special or not _ORDINARY.fullmatch(self.content)


def _declared_specials(folder: Folder) -> list[str]:
    """Every token that the tokenizer's configs call special."""
    keys = (*NAMED_TOKENS, "additional_special_tokens", "extra_special_tokens")
    return list(dict.fromkeys(text for key in keys for text, _ in folder.named_tokens(key)))


def declared_markup(folder: Folder) -> list[str]:
    """Those that can be told from text. A trainer's `pad_token = "!"` must not change how "!" is encoded or shown."""
    return [text for text in _declared_specials(folder) if not _ORDINARY.fullmatch(text)]


def declared_tokens(folder: Folder) -> list[AddedToken]:
    """The tokens that the configs add to the vocabulary file, with their ids."""
    special = set(_declared_specials(folder))
    tokens: dict[int, AddedToken] = {}
    name = "added_tokens.json"
    try:
        for text, token_id in folder.json(name).items():
            tokens[int(token_id)] = AddedToken(int(token_id), text, text in special)
        name = "tokenizer_config.json"
        for key, entry in (folder.tokenizer_config.get("added_tokens_decoder") or {}).items():
            token = AddedToken.from_entry(int(key), entry if isinstance(entry, dict) else {"content": entry})
            if token_text(entry):
                tokens[token.id] = replace(token, special=token.special or token.content in special)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder.path / name, f"its added tokens: {error}") from None
    return [tokens[token_id] for token_id in sorted(tokens)]


class Tokenizer(ABC):
    """Text to ids. No method adds BOS or EOS: those are `prefix` and `suffix`."""

    source: str
    size: int
    added: dict[str, AddedToken]
    family: Family = GENERIC
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    # The end of text according to the vocabulary file itself.
    eos: str = ""
    # The reference library, and the fast encoder that stands in for it after `accelerate`.
    library: str
    fast_encoder: FastEncoder | None = None

    @abstractmethod
    def encode(self, text: str, mask: ControlMask | None = None) -> Ids:
        """Control strings become control ids, except those that `mask` hid."""

    @abstractmethod
    def token_id(self, text: str) -> int | None: ...

    @abstractmethod
    def _detokenizer(self) -> Detokenizer: ...

    def accelerate(self) -> None:  # noqa: B027
        """Moves to the fast encoder, where one gives the same ids."""

    def accelerate_on_use(self) -> None:
        """The same, for a process that may never be asked to encode. Building the encoder may then wait."""
        self.accelerate()

    def load_reference(self) -> None:  # noqa: B027
        """Loads the reference library now, where that would otherwise wait for the first text that needs it."""

    def drop_reference(self) -> None:  # noqa: B027
        """Frees the reference library's memory, where that is large. Loading it again is slow work."""

    @property
    def is_fast(self) -> bool:
        return self.fast_encoder is not None

    @property
    def encoder(self) -> str:
        return self.fast_encoder.name if self.fast_encoder else self.library

    @cached_property
    def detokenizer(self) -> Detokenizer:
        return self._detokenizer()

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(token.id for token in self.added.values() if token.special)

    @cached_property
    def control(self) -> re.Pattern[str]:
        return any_of(
            text for text, token in self.added.items() if token.is_control and text not in self.family.unmatched
        )

    def control_mask(self) -> ControlMask:
        return ControlMask(self.control)

    def encode_plain(self, text: str) -> Ids:
        """Control strings stay text."""
        mask = self.control_mask()
        return self.encode(mask.hide(text), mask)

    def encode_fragment(self, text: str) -> list[int]:
        """`text` as it stands inside a longer text, without the space that SentencePiece puts first."""
        return list(self._cached_fragment(text))

    @cached_property
    def _cached_fragment(self) -> Callable[[str], list[int]]:
        """The prompts of a request share their stop words and bad words."""
        return lru_cache(2048)(self._encode_fragment)

    def _encode_fragment(self, text: str) -> list[int]:
        ids: list[int] = self.encode(text).tolist()
        if isinstance(self.detokenizer, TokenBytes) and self.detokenizer.dummy_space:
            lead = self.encode("\n").tolist()
            after = self.encode("\n" + text).tolist()
            if len(lead) > 1 and after[: len(lead)] == lead:
                return list(after[len(lead) :])
        return ids

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        """The text of whole ids, with a dummy space left in. Replies use `postprocessing` instead."""
        table = self.detokenizer
        kept = [token for token in ids if not (skip_special and token in table.special)]
        if isinstance(table, TokenBytes):
            return b"".join([table[token] for token in kept]).decode(errors="replace")
        return table.decode([token for token in kept if 0 <= token < table.size])


class SplittingTokenizer(Tokenizer):
    """For libraries that know no added tokens: cuts the text at them, and encodes what lies between."""

    @abstractmethod
    def _encode_between(self, text: str, first: bool) -> Ids: ...

    @cached_property
    def _markers(self) -> dict[str, tuple[AddedToken, ...]]:
        markers: dict[str, tuple[AddedToken, ...]] = {
            text: (token,) for text, token in self.added.items() if text not in self.family.unmatched
        }
        if self.family.unmatched:
            for gap in ("", " "):
                markers[gap.join(self.family.prefix)] = tuple(self.added[text] for text in self.family.prefix)
        return markers

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return any_of(self._markers)

    def _split(self, text: str) -> Iterator[str | AddedToken]:
        start, strip = 0, False
        for match in self._marker_pattern.finditer(text):
            tokens = self._markers[match[0]]
            before = text[start : match.start()]
            before = before.lstrip() if strip else before
            yield before.rstrip() if tokens[0].lstrip else before
            yield from tokens
            start, strip = match.end(), tokens[-1].rstrip
        yield text[start:].lstrip() if strip else text[start:]

    def encode(self, text: str, mask: ControlMask | None = None) -> Ids:
        parts: list[Ids | list[int]] = []
        for part in self._split(text):
            if isinstance(part, AddedToken):
                parts.append([part.id])
            elif part:
                parts.append(self._encode_between(mask.reveal(part) if mask else part, not parts))
        return np.concatenate(parts, dtype=np.int32) if parts else np.empty(0, dtype=np.int32)

    def encode_plain(self, text: str) -> Ids:
        if text and not self._marker_pattern.search(text):
            return self._encode_between(text, first=True)
        return super().encode_plain(text)

    def _adopt(self, folder: Folder, family: Family, entries: int) -> None:
        """Takes the family's control tokens, then the checkpoint's own, which win."""
        by_id = {token.id: token for token in self.added.values()}
        by_id |= {n: AddedToken(n, text) for n, text in family.control_tokens(entries).items()}
        for token in declared_tokens(folder):
            known = by_id.get(token.id)
            was_special = known is not None and known.special and known.content == token.content
            by_id[token.id] = replace(token, special=token.special or was_special)
        self.family = family
        self.added = {token.content: token for token in by_id.values()}
        self.size = max([entries - 1, *by_id]) + 1
        self.prefix = tuple(self.added[text].id for text in family.prefix if text in self.added)
