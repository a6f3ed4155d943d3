"""A fast encoder, held to the reference tokenizer's ids.

Three things keep it exact and bounded: a comparison on probe text at load, a detour to the reference for
characters on which Unicode versions disagree, and a fresh start when its word cache has grown too large.
"""

from __future__ import annotations

import logging
import os
import threading
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec
import numpy as np
import numpy.typing as npt

from tritok.checkpoint.tokenizer.token_bytes import byte_level_bytes
from tritok.errors import one_line
from tritok.settings import MIB
from tritok.support.memory import resident_bytes, trim_heap
from tritok.support.work_budget import before_work

log = logging.getLogger(__name__)

Ids = npt.NDArray[np.int32]

# gigatoken caches every word that it has seen, and has no limit of its own.
CACHE_BYTES = 48 * MIB
_PROBES = (
    # What the warm-up and health checks send. They then need no encoder.
    "a",
    "Hello, world! It's 07:45 and they'LL've paid $1234567.89 (or 3.14159).",
    " leading space",
    "\n\nleading lines and trailing spaces   ",
    "def f(x):\r\n\treturn x ** 2  # note\n\n\n    pass\n \n",
    "a  b   c \n\n d\u00a0e\u3000f\u2028g\u200bh\x0b\x0c\x1f\x85i ▁j",
    "你好，请问你叫什么？日本語のテキスト、한국어 123 ١٢٣ ½Ⅳ",
    "🦩 龘 👩‍💻 Привет नमस्ते สวัสดี مرحبا",
    "Cafe\u0301 re\u0301sume\u0301 \u212b ﬁ Ａ İß camelCaseHTTPServer snake_case/a.b",
    "x  12   345\t6 \x00\x04\x7f\ufffd\ufeff",
    " " * 70 + "=" * 70 + "a" * 70,
    "".join(" " * count + "x" for count in range(40)),
)

_UNKNOWN, _SETTLED, _DOUBTFUL = 0, 1, 2
_STATUS = np.zeros(0x110000, dtype=np.uint8)

# It takes UTF-8.
Encode = Callable[[bytes], npt.NDArray[np.uint32]]

GIGATOKEN, FASTOKENS = "gigatoken", "fastokens"


def _is_settled(char: str) -> bool:
    """Whether every Unicode version in use splits and normalises this character alike."""
    if unicodedata.ucd_3_2_0.category(char) != "Cn" or "\U0001f300" <= char <= "\U0001faff":
        return True
    category = unicodedata.category(char)
    return category != "Cn" and category[0] != "M" and not unicodedata.decomposition(char)


def _all_settled(utf8: bytes) -> bool:
    if utf8.isascii():
        return True
    data = np.frombuffer(utf8, dtype=np.uint8)
    beyond_ascii = data[data > 127].tobytes().decode()
    points = np.frombuffer(beyond_ascii.encode("utf-32-le"), dtype=np.uint32)
    status = _STATUS.take(points)
    if status.max() == _DOUBTFUL:
        return False
    if status.min() == _SETTLED:
        return True
    for point in np.unique(points[status == _UNKNOWN]).tolist():
        _STATUS[point] = _SETTLED if _is_settled(chr(point)) else _DOUBTFUL
        if _STATUS[point] == _DOUBTFUL:
            return False
    return True


def probe_ids(reference: Callable[[str], Ids], added: Iterable[str] = ()) -> dict[str, list[int]]:
    """Returns the reference's ids for texts on which encoders tend to differ, some of them around added tokens."""
    around = [form.format(token) for token in added for form in ("{0}a{0}{0} b {0} \n{0}\nc", "a {0}")]
    return {probe: reference(probe).tolist() for probe in (*_PROBES, *around)}


class FastEncoder:
    """Encodes as `reference` does."""

    def __init__(self, name: str, build: Callable[[], Encode], reference: Callable[[str], Ids]) -> None:
        self.name = name
        self._build = build
        self._reference = reference
        self._encode = build()
        self._lock = threading.Lock()
        self._cache_bytes = 0

    @classmethod
    def checked(
        cls,
        builds: Mapping[str, Callable[[], Encode]],
        reference: Callable[[str], Ids],
        expected: Mapping[str, list[int]] | None = None,
    ) -> FastEncoder | None:
        """Returns the first of these libraries that gives the `expected` ids, which are those of `probe_ids`."""
        expected = expected or probe_ids(reference)
        for name, build in builds.items():
            try:
                encoder = cls(name, build, reference)
                for probe, ids in expected.items():
                    if encoder._encode(probe.encode()).tolist() != ids:
                        raise ValueError(f"it gives other ids for {probe!r}")
                return encoder
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # A Rust panic is not an Exception.
                log.debug("%s does not fit it: %s", name, one_line(str(error).partition("\n")[0], 120))
        log.info("This vocabulary is encoded by its reference tokenizer, which is slower than gigatoken.")
        return None

    def __call__(self, text: str) -> Ids:
        utf8 = text.encode()
        if not _all_settled(utf8):
            return self._reference(text)
        before_work(30)
        with self._lock:
            if self._cache_bytes > CACHE_BYTES:
                # This holds the interpreter for about half a second.
                self._encode, self._cache_bytes = self._build(), 0
                trim_heap()
            # The cache's size cannot be read, but it grows only during these calls, and nothing else does.
            before = resident_bytes()
            ids = self._encode(utf8)
            self._cache_bytes += resident_bytes() - before
        return ids.view(np.int32)


def from_json(spec: bytes) -> Encode:
    import gigatoken

    return gigatoken.Tokenizer.from_json(spec.decode()).backend.encode


def from_json_by_fastokens(spec: bytes) -> Encode:
    """It knows more ways to split text, and needs no token for every byte. But it takes twice the memory."""
    # Its pool of threads would spin, on cores that the server needs.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(spec.decode())
    return lambda utf8: np.array(tokenizer.encode(utf8.decode()).ids, dtype=np.uint32)


def from_sentencepiece(model: bytes) -> Encode:
    import gigatoken

    return gigatoken.Tokenizer.from_sentencepiece(model).backend.encode


def from_qwen_ranks(path: Path) -> Encode:
    import gigatoken

    return gigatoken.Tokenizer.from_tiktoken(path, "qwen2").backend.encode


def from_ranks(ranks: Mapping[bytes, int], split: str) -> Encode:
    """gigatoken's own reader panics on ranks that no single merge builds, so these go by way of a `tokenizer.json`."""
    from tokenizers.pre_tokenizers import ByteLevel

    letters = {byte_level_bytes(letter)[0]: letter for letter in ByteLevel.alphabet()}
    names = {piece: piece.decode("latin-1").translate(letters) for piece in ranks}
    merges = []
    for piece in sorted(ranks, key=ranks.__getitem__):
        halves = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece)) if piece[:cut] in ranks]
        known = sorted((ranks[left], left, right) for left, right in halves if right in ranks)
        merges += [f"{names[left]} {names[right]}" for _, left, right in known]

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    by_pattern = {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
    vocab = {names[piece]: rank for piece, rank in ranks.items()}
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [by_pattern, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
    }
    return from_json(msgspec.json.encode(spec))
