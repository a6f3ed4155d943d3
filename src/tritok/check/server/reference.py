"""What is right, according to the checkpoint."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritok.check.known_errors import INTO
from tritok.errors import TritokError
from tritok.settings import Settings

if TYPE_CHECKING:
    from tritok.checkpoint.model import Checkpoint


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
