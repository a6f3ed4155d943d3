"""What preprocessing makes of one prompt, for the engine and for postprocessing. It crosses processes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

# The options that a prompt does not hand on to its continuation, which is one sequence and has been scored.
_ONLY_FOR_THE_START = ("num_return_sequences", "min_tokens", "return_prompt_log_probs", "return_context_logits")
_GUIDE_OPTIONS = ("guided_decoding_guide_type", "guided_decoding_guide")


@dataclass
class ReplyPlan:
    num_input_tokens: int = 0
    # After clamping: a reply of this length ended for its length.
    max_tokens: int = 2**31 - 1
    # No stop id or stop string among this many first tokens ends the reply.
    min_tokens: int = 0
    stop_ids: Sequence[int] = ()
    # These apply only to the answer. The ids are those of stop strings that are special tokens, which have no text.
    stop_strings: Sequence[str] = ()
    answer_stop_ids: Sequence[int] = ()
    include_stop_string: bool = False
    skip_special_tokens: bool = True
    # The reply carries on the prompt's text, so a leading space is a real one.
    continues_text: bool = False
    # Text to put before the reply, for `exclude_input_in_output: false`.
    preamble: str = ""
    # Outputs that the request turned off.
    omit: Sequence[str] = ()
    # Whether the client gets the ids of prompt and reply. The plan has the prompt's only where its reader needs them.
    returns_ids: bool = False
    prompt_ids: Sequence[int] = ()

    # Whether to list the tokens with their log-probabilities, and with how many of the likeliest in each place.
    logprobs: bool = False
    top_logprobs: int = 0
    scores_prompt: bool = False
    # Each token of the reply is the likeliest one, so the engine need not name that.
    chooses_likeliest: bool = False

    # The markup to look for: a `ReplyFormat` as JSON, or empty for none.
    format: str = ""
    # Where the reply starts: "possible" (it may open a block of reasoning), "open" (the prompt opened one), "midway"
    # (the prompt also began the block's text) or "" (there will be none).
    reasoning_start: str = ""
    # The most tokens of reasoning; and the ids that then close the block, the first time and any later time.
    reasoning_budget: int | None = None
    reasoning_closers: Sequence[Sequence[int]] = ()
    tool_names: Sequence[str] = ()
    # Tool -> argument -> its JSON types, for the formats that write strings without quotes.
    argument_types: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)
    # Tool -> the schema that its arguments must fit, for `strict` tools.
    strict_schemas: Mapping[str, Any] = field(default_factory=dict)
    parallel_tool_calls: bool = True
    # The start of a forced call, where the prompt has written it.
    opening: str = ""
    # The form of a call's id, where the model reads the tool's name from it; and the first call's number.
    call_id: str = ""
    first_call: int = 0
    # The ids of the conversation's calls, which no new call may repeat.
    used_call_ids: Sequence[str] = ()


@dataclass
class Prompt:
    """What `Processor.prepare` returns. `input_ids`, `end_id`, `pad_id` and `stop_ids` are public."""

    ids: npt.NDArray[np.int32]
    # The engine's scalar inputs by name, `end_id`, `pad_id` and `request_output_len` among them.
    options: dict[str, Any]
    reply: ReplyPlan
    # The engine's, which sizes the bias. Ids from here up select rows of a prompt table.
    vocab_size: int
    # The most tokens of prompt and reply together.
    window: int
    stream: bool = False
    extra_id: int | None = None
    # The stops that the engine is given, and those that it is not, since it could apply them too early.
    stop_words: Sequence[Sequence[int]] = ()
    withheld_stop_words: Sequence[Sequence[int]] = ()
    bad_words: Sequence[Sequence[int]] = ()
    biases: Sequence[tuple[int, float]] = ()
    decoder_ids: Sequence[int] = ()
    # Images and audio for the engine's `multimodal_data` input, which pads it with zeros.
    media: bytes = b""
    # Those of `options` that are there only for `logprobs`. The client does not get their outputs.
    scoring_options: Sequence[str] = ()
    # Where the engine's guide must be compiled beforehand: the field that it comes from.
    guide_field: str = ""
    # Where the guide lets the model reason first: the options that replace it once the budget has closed the block.
    guide_after_reasoning: Mapping[str, Any] = field(default_factory=dict)

    def continued(self, reply_ids: Sequence[int], sequence: int = 0) -> Prompt:
        """The prompt with which an engine goes on with one of the replies, whose reasoning has just been closed."""
        done = len(reply_ids)
        dropped = _ONLY_FOR_THE_START + _GUIDE_OPTIONS * bool(self.guide_after_reasoning)
        options = {name: value for name, value in self.options.items() if name not in dropped}
        options |= self.guide_after_reasoning
        options["request_output_len"] = self.reply.max_tokens - done
        if self.reply.min_tokens > done:
            options["min_tokens"] = self.reply.min_tokens - done
        if "seed" in options:
            # With one seed, sequences that have reasoned alike would also answer alike.
            options["seed"] = (options["seed"] + (done << 16) + sequence) % 2**63
        reply = replace(self.reply, max_tokens=options["request_output_len"], scores_prompt=False)
        ids = np.concatenate([self.ids, reply_ids], dtype=np.int32)
        return replace(self, ids=ids, options=options, reply=reply)

    @property
    def sequences(self) -> int:
        """How many replies the engine returns."""
        return int(self.options.get("num_return_sequences") or self.options.get("beam_width", 1))

    @property
    def may_end_before_engine(self) -> bool:
        """Whether the reader may find a stop, or the end of a budget, that the engine does not know of."""
        return bool(self.reply.stop_strings or self.withheld_stop_words or self.reply.reasoning_closers)

    @property
    def input_ids(self) -> npt.NDArray[np.int32]:
        """The ids for the engine, with the shape [1, length]."""
        return self.ids[None]

    @property
    def end_id(self) -> int:
        """The id that ends a turn; -1 with `ignore_eos`."""
        return int(self.options["end_id"])

    @property
    def pad_id(self) -> int:
        return int(self.options["pad_id"])

    @property
    def stop_ids(self) -> list[int]:
        """Every id that ends the reply. Many models have several."""
        return list(self.reply.stop_ids)
