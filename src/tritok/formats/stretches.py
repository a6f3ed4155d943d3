"""Joins the stretches of text between a reply's markers, without the white space that belongs to those."""


class Stretches:
    def __init__(self, holds_space: bool) -> None:
        """With `holds_space`, white space waits until more text shows that no markup follows it."""
        self._holds_space = holds_space
        self._ready: list[str] = []
        self._held: list[str] = []
        # Of all the text that it has released.
        self.length = 0
        # Since the last markup, if no words have followed it: the white space, and what stands in if there is none.
        self._gap: list[str] | None = None
        self._joiner = ""
        self.at_line_start = True

    @property
    def held_length(self) -> int:
        return sum(map(len, self._held))

    def add(self, text: str) -> None:
        if not text:
            return
        inked = text.rstrip(" \t")
        if inked:
            self.at_line_start = inked.endswith("\n")
        if self._gap is not None:
            words = text.lstrip()
            self._gap.append(text[: len(text) - len(words)])
            if not words:
                return
            if self.length:
                self._ready.append("".join(self._held) or "".join(self._gap) or self._joiner)
                self.length += len(self._ready[-1])
            self._held, self._gap, self._joiner, text = [], None, "", words
        words = text.rstrip()
        # Before the first words, any format may still open a block.
        if not self._holds_space and (words or self.length):
            words = text
        if words:
            self._ready += self._held
            self._ready.append(words)
            self.length += self.held_length + len(words)
            self._held = []
        self._held.append(text[len(words) :])

    def interrupt(self, joiner: str = "") -> None:
        """Markup came. `joiner` goes between the words before and after it, if the model put no space there."""
        if self._gap is None:
            self._gap = []
        self._joiner = self._joiner or joiner
        self.at_line_start = True

    def keep_last_space(self) -> None:
        if self._gap is None:
            self._ready += self._held
        self._held = []

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text
