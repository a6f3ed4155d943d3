"""`tokenizer.json`, and `vocab.json` with `merges.txt`, through the `tokenizers` library."""

import re
import secrets
from bisect import bisect
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers

from tritok.checkpoint.families import QWEN2, QWEN_SPLIT, recognise, tokenizer_class
from tritok.checkpoint.files import Folder, Json, damaged, read_json, read_text
from tritok.checkpoint.tokenizer import token_bytes
from tritok.checkpoint.tokenizer.base import AddedToken, Tokenizer, declared_markup, declared_tokens
from tritok.checkpoint.tokenizer.control_mask import ControlMask
from tritok.checkpoint.tokenizer.fast import (
    FASTOKENS,
    GIGATOKEN,
    FastEncoder,
    Ids,
    from_json,
    from_json_by_fastokens,
    probe_ids,
)
from tritok.checkpoint.tokenizer.token_bytes import OpaqueDecoder
from tritok.errors import CheckpointError
from tritok.support.memory import trim_heap
from tritok.support.work_budget import any_work, before_reference_encoding, before_slow_work

_SENTENCEPIECE_STEPS = {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"}
# Where a letter or a digit meets punctuation. Every pattern that gigatoken knows ends a word there, in any context.
_WORD_END = re.compile(r"(?<=[A-Za-z0-9])(?=[|>\]｜])")
# With more hidden control strings than this, the reference is quicker.
_MOST_CUTS = 64


class HfTokenizer(Tokenizer):
    library = "tokenizers"
    _is_waiting = False

    def __init__(self, spec: Json, path: Path) -> None:
        # Trainers save their batch settings here. They would cut or pad a prompt without a word.
        spec["truncation"] = spec["padding"] = None
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self._spec = msgspec.json.encode(spec)
        self._normalises = bool(spec.get("normalizer"))
        try:
            whole = tokenizers.Tokenizer.from_buffer(self._spec)
        except Exception as error:
            raise CheckpointError(
                f"tokenizers {tokenizers.__version__} cannot load {path}: {error}. If a newer release wrote it, "
                "upgrade tokenizers. Otherwise download or copy it again."
            ) from None
        self.source = path.name
        self._decoder: Json = spec.get("decoder") or {}
        declared = (AddedToken.from_entry(entry["id"], entry) for entry in spec["added_tokens"])
        self.added = {t.content: replace(t, id=whole.token_to_id(t.content)) for t in declared if t.content}
        vocab = spec["model"]["vocab"]
        last = max(vocab.values(), default=0) if isinstance(vocab, dict) else len(vocab) - 1
        self.size = max([last, *(token.id for token in self.added.values())]) + 1

        wrapped = whole.encode("a")
        own = [n for n, sequence in enumerate(wrapped.sequence_ids) if sequence is not None]
        if own:
            self.prefix, self.suffix = tuple(wrapped.ids[: own[0]]), tuple(wrapped.ids[own[-1] + 1 :])
        self._tokenizer = _without_post_processor(whole)
        self._cuts = self._find_cuts()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the tables that take long to make, and loads the reference only if it needs it."""
        state = vars(self) | {"detokenizer": self.detokenizer, "_probe_ids": self._probe_ids}
        return {name: value for name, value in state.items() if name not in ("_tokenizer", "_aliased")}

    def accelerate(self) -> None:
        builds = {GIGATOKEN: partial(from_json, self._spec)}
        if self._decoder.get("type") == "ByteLevel":
            builds[FASTOKENS] = partial(from_json_by_fastokens, self._spec)
        self.fast_encoder = FastEncoder.checked(builds, self._reference, self._probe_ids)
        if not self._can_do_without_reference():
            self.load_reference()
        self._is_waiting = False

    def accelerate_on_use(self) -> None:
        # A reference that is loaded can go only once the encoder is built. One that masking needs must be loaded.
        if "_tokenizer" in vars(self) or self._matches_normalised:
            self.accelerate()
        else:
            self._is_waiting = True

    @property
    def is_fast(self) -> bool:
        return self._is_waiting or super().is_fast

    def load_reference(self) -> None:
        assert self._tokenizer

    def drop_reference(self) -> None:
        if self._can_do_without_reference():
            vars(self).pop("_tokenizer", None)
            vars(self).pop("_aliased", None)

    def _can_do_without_reference(self) -> bool:
        has_table = isinstance(self.detokenizer, token_bytes.TokenBytes)
        return bool(self.fast_encoder) and has_table and not self._matches_normalised

    @cached_property
    def _tokenizer(self) -> Any:
        before_slow_work()
        return _without_post_processor(tokenizers.Tokenizer.from_buffer(self._spec))

    @cached_property
    def _probe_ids(self) -> dict[str, list[int]]:
        kinds = {replace(token, id=0, content=""): token.content for token in self.added.values()}
        return probe_ids(self._reference, kinds.values())

    def _reference(self, text: str) -> Ids:
        return np.array(_encode(self._tokenizer, text).ids, dtype=np.int32)

    def encode(self, text: str, mask: ControlMask | None = None) -> Ids:
        if self._is_waiting:
            if text in self._probe_ids:
                return np.array(self._probe_ids[text], dtype=np.int32)
            with any_work():
                self.accelerate()
            trim_heap()
        if not mask:
            return (self.fast_encoder or self._reference)(text)
        if self.fast_encoder and not self._matching_depends_on_context:
            if self.fast_encoder.name == GIGATOKEN and (parts := self._cut_through_hidden(text, mask)):
                return np.concatenate([self.fast_encoder(part) for part in parts])
            return self._encode_in_stretches(text, mask, self.fast_encoder)
        return self._encode_masked(text, mask)

    def _encode_in_stretches(self, text: str, mask: ControlMask, fast: FastEncoder) -> Ids:
        """Gives the reference only the stretches between control tokens that hold a hidden control string.

        Neighbouring pieces both have the control token between them, since it may strip white space on either side.
        """
        controls = list(self.control.finditer(text))
        starts = [control.start() for control in controls]
        # Stretch n lies before control token n.
        masked = {bisect(starts, place) for place in mask.places(text)}
        pieces = []
        for is_masked, run in groupby(range(len(controls) + 1), masked.__contains__):
            stretches = list(run)
            first, last = stretches[0], stretches[-1]
            start = controls[first - 1].start() if first else 0
            end = controls[last].end() if last < len(controls) else len(text)
            ids = self._encode_masked(text[start:end], mask) if is_masked else fast(text[start:end])
            pieces.append(ids[1:] if first else ids)
        return np.concatenate(pieces)

    def _cut_through_hidden(self, text: str, mask: ControlMask) -> list[str]:
        """Reveals the text, and cuts each hidden control string in two, so that no encoder sees one.

        The parts have the same ids as the whole. It returns none where that is not certain.
        """
        plain, hidden = mask.split(text)
        if len(hidden) > _MOST_CUTS or not all(control in self._cuts for control in hidden):
            return []
        halves = [("", ""), *(self._cuts[control] for control in hidden), ("", "")]
        reach, parts = self._longest_control, []
        for n, between in enumerate(plain):
            before, after = halves[n][1], halves[n + 1][0]
            # A half could make another control string with the text beside it.
            edges = between if len(between) <= 2 * reach else f"{between[:reach]} {between[-reach:]}"
            if self.control.findall(before + edges + after) != self.control.findall(edges):
                return []
            parts.append(before + between + after)
        return parts

    @cached_property
    def _longest_control(self) -> int:
        return max(map(len, self._control_texts.values()))

    def _find_cuts(self) -> dict[str, tuple[str, str]]:
        """The halves of each control string that the pre-tokenizer would split there anyway."""
        normalizer, pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        if pre_tokenizer is None or self._decoder.get("type") != "ByteLevel":
            return {}

        def words(text: str) -> list[str]:
            normalised = normalizer.normalize_str(text) if normalizer else text
            return [word for word, _ in pre_tokenizer.pre_tokenize_str(normalised)]

        cuts = {}
        for control in self._control_texts.values():
            if end := _WORD_END.search(control):
                left, right = control[: end.start()], control[end.start() :]
                if words(f" a {control} b ") == words(f" a {left}") + words(f"{right} b "):
                    cuts[control] = left, right
        return cuts

    def token_id(self, text: str) -> int | None:
        if text in self.added:
            return self.added[text].id
        token: int | None = self._tokenizer.token_to_id(text)
        return token

    def control_mask(self) -> ControlMask:
        return ControlMask(self.control, self._disguised if self._matches_normalised else None)

    @cached_property
    def _matches_normalised(self) -> bool:
        normalised = any(token.normalized and token.is_control for token in self.added.values())
        return normalised and self._normalises

    def _disguised(self, text: str) -> bool:
        """Whether normalising makes a control string, as NFKC does of full-width brackets."""
        normalised = self._tokenizer.normalizer.normalize_str(self.control.sub(" ", text))
        return self.control.search(normalised) is not None

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, str], dict[int, int]]:
        """A twin that shares the model but knows control tokens only under secret names, with their flags."""
        twin = tokenizers.Tokenizer(self._tokenizer.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(self._tokenizer, step) is not None:
                setattr(twin, step, getattr(self._tokenizer, step))
        nonce = secrets.token_hex(8)
        names = {t.id: f"<{nonce}{t.id}>" if t.is_control else t.content for t in self.added.values()}
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    names[t.id],
                    single_word=t.single_word,
                    lstrip=t.lstrip,
                    rstrip=t.rstrip,
                    normalized=t.normalized,
                )
                for t in self.added.values()
            ]
        )
        return twin, names, {twin.token_to_id(name): token for token, name in names.items()}

    @cached_property
    def _control_texts(self) -> dict[int, str]:
        return {token.id: token.content for token in self.added.values() if token.is_control}

    def _encode_masked(self, text: str, mask: ControlMask) -> Ids:
        """Renames the real control tokens, reveals the hidden ones, and encodes it all as one text."""
        twin, names, real_ids = self._aliased
        control = self._control_texts
        parts, position = [], 0
        for start, token in self._controls_in(text):
            parts += [text[position:start], names[token]]
            position = start + len(control[token])
        ids: list[int] = []
        for token in _encode(twin, mask.reveal("".join([*parts, text[position:]]))).ids:
            if token in real_ids:
                ids.append(real_ids[token])
            elif token in control and token != self._unknown:
                # The model itself has this piece, as Unigram vocabularies do.
                ids += [piece.id for char in control[token] for piece in twin.model.tokenize(char)]
            else:
                ids.append(token)
        return np.array(ids, dtype=np.int32)

    def _controls_in(self, text: str) -> list[tuple[int, int]]:
        """Where each control token starts, and its id."""
        if not self._matching_depends_on_context:
            return [(match.start(), self.added[match[0]].id) for match in self.control.finditer(text)]
        control, encoded = self._control_texts, _encode(self._tokenizer, text, offsets=True)
        found, position = [], 0
        for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            if token in control and (place := text.find(control[token], max(start, position), end)) >= 0:
                found.append((place, token))
                position = place + len(control[token])
        return found

    @cached_property
    def _matching_depends_on_context(self) -> bool:
        return self._matches_normalised or any(token.single_word for token in self.added.values())

    @cached_property
    def _unknown(self) -> int | None:
        """The id of a character outside the vocabulary, where there is such an id."""
        pieces = self._tokenizer.model.tokenize("\U0010fffd")
        return int(pieces[0].id) if len(pieces) == 1 else None

    def _detokenizer(self) -> token_bytes.Detokenizer:
        steps = self._decoder.get("decoders", [self._decoder])
        kinds = {step.get("type") for step in steps}
        pieces = [self._tokenizer.id_to_token(token) or "" for token in range(self.size)]
        if kinds == {"ByteLevel"}:
            table = [piece.encode() if piece in self.added else token_bytes.byte_level_bytes(piece) for piece in pieces]
            return token_bytes.TokenBytes(table, self.special_ids)
        replaced = [(step["pattern"], step["content"]) for step in steps if step.get("type") == "Replace"]
        if kinds <= _SENTENCEPIECE_STEPS and (replaced == [({"String": "▁"}, " ")] or kinds == {"Metaspace"}):
            table = [token_bytes.sentencepiece_bytes(piece, "ByteFallback" in kinds) for piece in pieces]
            dummy_space = self._tokenizer.decoder.decode(["▁a"]) == "a"
            return token_bytes.TokenBytes(table, self.special_ids, self.prefix, dummy_space)
        decode = self._tokenizer.decode
        return OpaqueDecoder(lambda ids: decode(ids, skip_special_tokens=False), self.size, self.special_ids)


def from_tokenizer_json(folder: Folder) -> HfTokenizer:
    path = folder.path / "tokenizer.json"
    spec = read_json(path)
    try:
        _add_tokens(spec, folder, declared_tokens(folder))
    except (AttributeError, KeyError, TypeError) as error:
        raise damaged(path, f"it lacks {error}") from None
    return HfTokenizer(spec, path)


def from_vocab_and_merges(folder: Folder) -> HfTokenizer:
    vocab = read_json(folder.path / "vocab.json")
    path = folder.path / "merges.txt"
    merges = [line for line in read_text(path).split("\n") if line and not line.startswith("#version")]
    declared = declared_tokens(folder)
    _check_merges(path, merges, vocab, {token.content for token in declared})

    config, name = folder.tokenizer_config, tokenizer_class(folder)
    family = recognise(folder, "vocab.json", len(vocab))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    spec: Json = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level | {"use_regex": True, "add_prefix_space": bool(config.get("add_prefix_space"))},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    if name == "Qwen2Tokenizer" or (family is QWEN2 and name != "GPT2Tokenizer"):
        pattern = {"Regex": config.get("pretokenize_regex") or QWEN_SPLIT}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        spec["normalizer"] = {"type": "NFC"}
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, byte_level]}
    implied = [AddedToken(n, text) for n, text in enumerate(family.specials, len(vocab))]
    if "<|endoftext|>" in vocab:
        implied.append(AddedToken(vocab["<|endoftext|>"], "<|endoftext|>"))
    _add_tokens(spec, folder, [*declared, *implied])

    tokenizer = HfTokenizer(spec, path)
    tokenizer.source = "vocab.json + merges.txt"
    tokenizer.family = family
    tokenizer.eos = "<|endoftext|>" if "<|endoftext|>" in tokenizer.added else ""
    if config.get("add_bos_token"):
        named = (tokenizer.token_id(text) for text, _ in folder.named_tokens("bos_token")[:1])
        tokenizer.prefix = tuple(token for token in named if token is not None)
    return tokenizer


def _check_merges(path: Path, merges: list[str], vocab: Json, added: set[str]) -> None:
    """A file cut at a line's end still parses, but leaves pieces of the vocabulary that nothing builds."""
    built = {merge.replace(" ", "") for merge in merges}
    orphans = [
        piece
        for piece in vocab.keys() - built - added
        if len(piece) > 1 and not (piece[0] in "<[" and piece[-1] in ">]") and not piece.startswith("madeupword")
    ]
    if orphans:
        raise CheckpointError(
            f"{path} has no merge that builds {len(orphans)} pieces of vocab.json. If it was cut off, copy it again. "
            "If those pieces were added by hand, list them in added_tokens.json."
        )


def _add_tokens(spec: Json, folder: Folder, tokens: list[AddedToken]) -> None:
    """Adds what the configs declare and `spec` lacks. What `spec` already holds stays as written."""
    entries = spec["added_tokens"] = spec.get("added_tokens") or []
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        tokens = tokens + [AddedToken(vocab[text], text) for text in declared_markup(folder) if text in vocab]
    ids, texts = {entry["id"] for entry in entries}, {entry["content"] for entry in entries}
    for token in tokens:
        free = token.id >= len(vocab) or not isinstance(vocab, dict) or vocab.get(token.content) == token.id
        if free and token.id not in ids and token.content not in texts:
            entries.append(asdict(token))
            ids.add(token.id)
            texts.add(token.content)
    entries.sort(key=lambda entry: entry["id"])
    if isinstance(vocab, dict):
        # `tokenizers` numbers new tokens in a row, whatever ids they declare. Entries in the vocabulary keep theirs.
        new = {entry["content"]: entry["id"] for entry in entries if entry["content"] not in vocab}
        if list(new.values()) != list(range(len(vocab), len(vocab) + len(new))):
            vocab.update(new)


def _without_post_processor(tokenizer: Any) -> Any:
    """tritok adds BOS itself, and needs offsets that are not trimmed."""
    tokenizer.post_processor = tokenizers.processors.Sequence([])
    return tokenizer


def _encode(tokenizer: Any, text: str, offsets: bool = False) -> Any:
    """Only the batch calls let other threads run meanwhile."""
    before_reference_encoding(text)
    batch = tokenizer.encode_batch if offsets else getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    return batch([text], add_special_tokens=False)[0]
