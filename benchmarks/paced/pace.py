"""What both stand-in engines do: each step, every running request gets one token."""

import itertools

STEP_SECONDS = 0.02
# What a chat template puts after the last message is shorter than this.
_CLOSING_TOKENS = 8


def reply_to(ids, count):
    """The end of the prompt's last message, over and over. So equal replies show equal ids."""
    passage = ids[-_CLOSING_TOKENS - min(200, len(ids) // 4) : -_CLOSING_TOKENS]
    return list(itertools.islice(itertools.cycle(passage or ids), count))
