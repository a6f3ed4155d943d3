"""What TensorRT-LLM says only in its log, among thousands of other lines."""

from __future__ import annotations

import re

from tritok.contract.messages import Notices

_LOWERED = re.compile(
    r"(?:Adjusted max_seq_len to|in kvCache\. they are reduced to|maxSequenceLen is reduced to maxAttentionWindow:)"
    r" (\d+)"
)
_TRIAL_ENDED = re.compile(r"Estimated max (?:memory|tokens) in KV cache")
_CAPPED = re.compile(r"larger than what the model can support.*Setting max_seq_len to (\d+)")
_TURNED_OFF = re.compile(r"(KV cache reuse|Chunked context)\b.*\bdisabled\b.*", re.IGNORECASE)


class EngineLog:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        # False where several engines write to the log, which does not say whose window it means.
        self.sets_window = True
        self._capped = self._lowered = 0
        self._turned_off: dict[str, None] = {}

    def read(self, line: str) -> None:
        if match := _CAPPED.search(line):
            self._capped = int(match[1])
        elif match := _LOWERED.search(line):
            self._lowered = int(match[1])
        elif _TRIAL_ENDED.search(line):
            # LLM first measures its memory with a tiny cache, for which it always lowers the window.
            self._lowered = 0
        else:
            if "[WARNING]" in line or "[W]" in line:
                self._note_turned_off(line)
            return
        if self.sets_window:
            self._notices.post_window(self._lowered or self._capped)

    def warnings(self) -> list[str]:
        found = [f"TensorRT-LLM says: {line}" for line in self._turned_off]
        if self._lowered:
            found.append(
                f"The KV cache cannot hold one full sequence, so TensorRT-LLM has lowered the window to "
                f"{self._lowered} tokens. One request without max_tokens then takes the whole cache. Give it more "
                "memory, or set --max-sequence-tokens and a default max_tokens."
            )
        elif self._capped:
            found.append(
                f"TensorRT-LLM has lowered the window to {self._capped} tokens, the most that the model takes."
            )
        return found

    def _note_turned_off(self, line: str) -> None:
        if (match := _TURNED_OFF.search(line)) and len(self._turned_off) < 8:
            self._turned_off[match[0]] = None
