"""What preprocessing makes of one prompt, for the engine and for postprocessing. It crosses processes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt


@dataclass
class ReplyPlan:
    num_input_tokens: int = 0
    # After clamping: a reply of this length ended for its length.
    max_tokens: int = 2**31 - 1
    stop_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    include_stop_string: bool = False
    skip_special_tokens: bool = True
    # The reply carries on the prompt's text, so a leading space is a real one.
    continues_text: bool = False
    # A stop id that does not stop as the reply's first token: `echo` replays a prompt that opens with one.
    opening_id: int = -1
    # Text to put before the reply, for `exclude_input_in_output: false`.
    preamble: str = ""
    # Outputs that the request turned off.
    omit: Sequence[str] = ()

    # The format of tool calls to look for; empty for none.
    tool_parser: str = ""
    tool_names: Sequence[str] = ()
    # Tool -> argument -> its JSON types, for the formats that write strings without quotes.
    argument_types: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)
    # A guide makes the whole reply JSON: the arguments of `forced_tool`, or else a list of calls.
    forced_call: bool = False
    forced_tool: str = ""
    parallel_tool_calls: bool = True
    # Where the reply starts: "" (no reasoning is parsed), "possible" (it may open a block), "open" (the prompt
    # opened one) or "midway" (the prompt also began its text).
    reasoning: str = ""


@dataclass
class Prompt:
    ids: npt.NDArray[np.int32]
    # The engine's scalar inputs by name, `end_id`, `pad_id` and `request_output_len` among them.
    options: dict[str, Any]
    reply: ReplyPlan
    # The engine's, which sizes the bias. Ids from here up select rows of a prompt table.
    vocab_size: int
    stream: bool = False
    extra_id: int | None = None
    stop_words: Sequence[Sequence[int]] = ()
    bad_words: Sequence[Sequence[int]] = ()
    biases: Sequence[tuple[int, float]] = ()
    decoder_ids: Sequence[int] = ()
    # Images and audio for the engine's `multimodal_data` input, which pads it with zeros.
    media: bytes = b""
