"""Matches a marker against text that may not have arrived in full."""

from __future__ import annotations

import re
from functools import lru_cache

from tritok.formats.spec import PLACEHOLDER

_SPACE = r"\s{0,64}"
_WORD = r"""[^\s<>\[\]{}()"',|=]{1,128}"""
_PLACEHOLDERS = {
    "name": _WORD,
    "key": r"""[^\s<>"][^\n<>"]{0,127}?""",
    "type": r"\w{1,16}",
    "id": _WORD,
    "any": r"[^\n]{0,80}?",
}
# Models vary the white space between tags, and around JSON's punctuation.
_GAP = re.compile(r"""\s+|(?<=[>\]])(?=[<\[])|(?<=[{\[,:])(?=["{\[])|(?<=["}\]])(?=[:,}\]])""")


class Marker:
    """White space in a marker is optional, and that at its ends is no part of it."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        steps = _steps(self.text)
        whole = "".join(steps)
        if re.search(r"\w\Z", self.text):
            whole += r"(?!\w)"
        self.whole = re.compile(whole)
        # Matches where more text could still change the outcome.
        self.begun = re.compile("".join(rf"(?:{step}|\Z)" for step in steps) + r"\Z")
        # Empty where it starts with a placeholder.
        self.first = PLACEHOLDER.split(self.text)[0][:1]


def _steps(text: str) -> list[str]:
    """A pattern for each character, gap and placeholder."""
    steps: list[str] = []
    named: set[str] = set()
    parts = PLACEHOLDER.split(text)
    for n, part in enumerate(parts):
        if n % 2:
            pattern = _PLACEHOLDERS[part]
            if part == "key" and (text.startswith("{key}") or text.endswith("{key}")):
                # Nothing marks its start or its end, so it must not run over several words.
                pattern = r"[\w.-]{1,128}"
            steps.append(f"(?:{pattern})" if part in named else f"(?P<{part}>{pattern})")
            named.add(part)
            continue
        for k, run in enumerate(_GAP.split(part)):
            if k and steps[-1:] != [_SPACE]:
                steps.append(_SPACE)
            steps += map(re.escape, run)
    return steps


@lru_cache(maxsize=1024)
def marker(text: str) -> Marker:
    return Marker(text)


@lru_cache(maxsize=256)
def pieces_of(text: str) -> tuple[Marker, ...]:
    """A closing marker's tags one by one, since a model may leave some out."""
    return tuple(marker(piece) for piece in re.split(r"\s+|(?<=>)(?=</)|(?<=[\]}])(?=</|<\|)", text) if piece)


@lru_cache(maxsize=256)
def all_but(chars: str | frozenset[str]) -> re.Pattern[str]:
    """Matches a run of text that has none of `chars`."""
    if not chars:
        return re.compile(r"(?s:.*)")
    return re.compile(f"[^{re.escape(''.join(sorted(set(chars))))}]*")
