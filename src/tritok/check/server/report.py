"""What is right according to the checkpoint, and what an examination has found and looked at."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tritok.check.findings import Finding
from tritok.check.known_errors import INTO, recognise
from tritok.check.server.client import Exchange
from tritok.errors import TritokError, one_line
from tritok.settings import Settings

if TYPE_CHECKING:
    from tritok.checkpoint.model import Checkpoint

_SEE_LOG = "Give the server's log to `tritok check --log`, and its repository to `tritok check --model-repository`."


@dataclass(frozen=True)
class Reference:
    # As the user or the config gave it.
    name: str
    checkpoint: Checkpoint

    @classmethod
    def load(cls, name: str, chat_template: str = "") -> Reference:
        """Raises `TritokError`. The checkpoint's own code is never run."""
        try:
            from tritok.checkpoint.model import Checkpoint

            return cls(name, Checkpoint.load(Settings(model=name, chat_template=chat_template)))
        except ImportError as error:
            raise TritokError(f"This Python lacks {error.name}, so it cannot read {name}. Install tritok.") from None

    def encode(self, text: str) -> list[int]:
        """Without BOS."""
        ids: list[int] = self.checkpoint.tokenizer.encode(text).tolist()
        return ids

    def decode(self, ids: list[int], skip_special: bool = True) -> str:
        tokenizer = self.checkpoint.tokenizer
        return tokenizer.decode([token for token in ids if 0 <= token < tokenizer.size], skip_special)

    def describe(self, token: int) -> str:
        """Such as: `<|im_end|>`, 151645."""
        return f"`{self.decode([token], skip_special=False)}`, {token}"


def into(reference: Reference | None) -> str:
    """The sentence for a finding that our two stages cure."""
    if reference is None:
        return INTO
    return INTO.replace("MODEL", shlex.quote(reference.name))


@dataclass
class Report:
    triton: str = ""
    requests: int = 0
    checkpoints: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Each model, and what was examined in it, whether or not that led to a finding.
    examined: dict[str, list[str]] = field(default_factory=dict)
    not_examined: list[str] = field(default_factory=list)

    def add(self, finding: Finding) -> None:
        """Pipelines share stages, so the same fault may be met twice."""
        if not any((known.code, known.found) == (finding.code, finding.found) for known in self.findings):
            self.findings.append(finding)

    def looked_at(self, model: str, what: str) -> None:
        if what not in self.examined.setdefault(model, []):
            self.examined[model].append(what)

    def skip(self, model: str, what: str, why: str) -> None:
        line = f"{model}: {what}, since {one_line(why, 300).rstrip('.')}."
        if line not in self.not_examined:
            self.not_examined.append(line)


def failure(what: str, answer: Exchange, reference: Reference | None = None) -> Finding:
    """`what` says what happened, as the start of a sentence."""
    received = one_line(answer.error, 400)
    if answer.timed_out:
        return Finding(
            "model-dead",
            f"{what}: Triton calls it ready, but it does not answer. Its process has died or hangs, or is overloaded.",
            "an answer to a small request.",
            "Restart Triton, or raise --timeout if it is only busy. `tritok serve` and `tritok health` notice this.",
            sent=answer.sent,
            received=received,
        )
    known = recognise(answer.error)
    if known is None:
        return Finding("request-failed", f"{what}.", "an answer.", _SEE_LOG, sent=answer.sent, received=received)
    needed = known.needed
    if known.code == "token-text-as-id" and reference:
        needed = right_ids(reference)
    fix = known.fix.replace(INTO, into(reference))
    return Finding(known.code, f"{what}. {known.cause}", needed, fix, sent=answer.sent, received=received)


def right_ids(reference: Reference) -> str:
    ids = reference.checkpoint.ids
    end, pad = reference.describe(ids.end.value), reference.describe(ids.pad.value)
    return f"integers. The end id is that of {end}, and the pad id that of {pad}."
