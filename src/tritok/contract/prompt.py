"""What preprocessing makes of one prompt, for the engine and for postprocessing. It crosses processes."""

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

    @property
    def sequences(self) -> int:
        """How many replies the engine returns."""
        return int(self.options.get("num_return_sequences") or self.options.get("beam_width", 1))

    @property
    def may_end_before_engine(self) -> bool:
        """Whether the reader may find a stop that the engine does not know of."""
        return bool(self.reply.stop_strings or self.withheld_stop_words)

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
