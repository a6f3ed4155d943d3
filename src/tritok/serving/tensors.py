"""Prompts and replies <-> arrays in the contract's layouts."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np
import numpy.typing as npt

from tritok.contract import tensors as contract
from tritok.contract.backends import MEDIA_ADVICE
from tritok.contract.fields import BY_SPELLING, CARRIED, OPTIONS, Row, field_for_input
from tritok.contract.prompt import Prompt, ReplyPlan
from tritok.contract.tensors import EXTRA_OPTIONS, LOGPROBS, MEDIA, PYTHON_ENGINE_INPUTS
from tritok.errors import RequestError
from tritok.postprocessing.reader import Delta
from tritok.settings import Settings

Array = npt.NDArray[Any]

DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "UINT32": np.uint32,
    "INT64": np.int64,
    "UINT64": np.uint64,
    "FP16": np.float16,
    "FP32": np.float32,
    "STRING": np.object_,
}
_ENGINE_DTYPES = {t.name: DTYPES[t.type] for t in PYTHON_ENGINE_INPUTS}
# What a row gets when only other rows of its batch set an option. Zero otherwise.
_NEUTRAL = {row.engine_name: row.off or 0 for row in OPTIONS} | {"temperature": 1, "len_penalty": 1}
_SAME_IN_A_BATCH = ("beam_width", "num_return_sequences", "guided_decoding_guide_type")

_PACKED, _PLAN = contract.PACKED_PROMPTS.name, contract.REPLY_PLAN.name
# The engine's inputs that NVIDIA's preprocessing always makes.
_STOCK = contract.STOCK_OUTPUT_NAMES.keys() - {"prompt_table_extra_ids"}
_INPUT_NAMES = {output: name for name, output in contract.PREPARED_NAMES.items()}


def rows_of(arrays: Mapping[str, Array]) -> list[dict[str, Any]]:
    """Request tensors -> each prompt's fields."""
    count = max(map(len, arrays.values()), default=1)
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, array in arrays.items():
        for row, values in zip(rows, array.tolist(), strict=False):
            if values and BY_SPELLING[name].many:
                row[name] = values
            elif values:
                row[name] = values[0]
    return rows


def arrays_of(rows: Sequence[Row]) -> dict[str, Array]:
    """The reverse of `rows_of`. Every row has the same fields, with its text as bytes. See also `carried_in`."""
    arrays = {}
    for name in rows[0]:
        if name in CARRIED:
            continue
        known = BY_SPELLING[name]
        column = [row[name] for row in rows]
        arrays[name] = np.array(column, dtype=DTYPES[known.type]).reshape(len(rows), -1)
    return arrays


def carried_in(rows: Sequence[Row]) -> list[dict[str, Any]] | None:
    """The fields that `arrays_of` leaves out, for a question to carry."""
    if CARRIED.isdisjoint(rows[0]):
        return None
    return [{name: row[name] for name in CARRIED.intersection(row)} for row in rows]


def check_undeclared(name: str, value: Any) -> None:
    """For a field that the model has no tensor for. It is refused, unless it is a newer option that is turned off."""
    newer = {row.name: row.off for row in EXTRA_OPTIONS}
    if name not in newer or value != newer[name]:
        raise RequestError(
            f"{name} is not an input of this model, so it would be ignored. "
            "Leave it out, or use the ensemble that `tritok init` writes today.",
            "unsupported",
            fields=[name],
        )


def pad_rows(rows: Sequence[Array], fill: Iterable[int] | None = None) -> Array:
    """Stacks arrays on a new first axis, each padded on the right with its `fill`."""
    shape = [max(sizes) for sizes in zip(*(row.shape for row in rows), strict=True)]
    batch = np.zeros((len(rows), *shape), dtype=rows[0].dtype)
    for n, value in enumerate(fill or ()):
        batch[n] = value
    for n, row in enumerate(rows):
        batch[(n, *map(slice, row.shape))] = row
    return batch


def word_list(rows: Sequence[Sequence[Sequence[int]]]) -> Array:
    """[batch, 2, length]: all words' ids joined; then where each word ends, filled with -1."""
    length = max(1, *[sum(map(len, words)) for words in rows])
    batch = []
    for words in rows:
        ids, ends = list(chain.from_iterable(words)), list(accumulate(map(len, words)))
        batch.append([ids + [0] * (length - len(ids)), ends + [-1] * (length - len(ends))])
    return np.array(batch, dtype=np.int32)


def _column(values: Iterable[Any], dtype: Any = np.int32) -> Array:
    return np.array(list(values), dtype=dtype)[:, None]


def _bias(prompts: Sequence[Prompt]) -> Array:
    size = 0
    if any(prompt.biases for prompt in prompts):
        size = prompts[0].vocab_size
    bias = np.zeros((len(prompts), size), dtype=np.float32)
    for row, prompt in zip(bias, prompts, strict=True):
        for token, weight in prompt.biases:
            row[token] = weight
    return bias


def _decoder_rows(prompts: Sequence[Prompt]) -> list[Array]:
    """NVIDIA's preprocessor sends one pad id where there is no decoder input."""
    return [np.array(p.decoder_ids or [p.options["pad_id"]], dtype=np.int32) for p in prompts]


def _extra_ids(prompts: Sequence[Prompt]) -> Array:
    return pad_rows([(p.ids >= p.vocab_size).astype(np.uint64) * np.uint64(p.extra_id or 0) for p in prompts])


def _pads(prompts: Sequence[Prompt]) -> list[int]:
    return [prompt.options["pad_id"] for prompt in prompts]


_BUILDERS: dict[str, Callable[[Sequence[Prompt]], Array]] = {
    "input_ids": lambda prompts: pad_rows([p.ids for p in prompts], _pads(prompts)),
    "input_lengths": lambda prompts: _column(len(p.ids) for p in prompts),
    "stop_words_list": lambda prompts: word_list([p.stop_words for p in prompts]),
    "bad_words_list": lambda prompts: word_list([p.bad_words for p in prompts]),
    "embedding_bias": _bias,
    "decoder_input_ids": lambda prompts: pad_rows(_decoder_rows(prompts), _pads(prompts)),
    "decoder_input_lengths": lambda prompts: _column(map(len, _decoder_rows(prompts))),
    "prompt_table_extra_ids": _extra_ids,
    "exclude_input_in_output": lambda prompts: np.ones((len(prompts), 1), dtype=np.bool_),
    "multimodal_data": lambda prompts: pad_rows([np.frombuffer(p.media, dtype=np.uint8) for p in prompts]),
}


def needed_inputs(prompt: Prompt) -> list[str]:
    """The engine inputs that carry something of this prompt."""
    names = ["input_ids", "input_lengths", *prompt.options]
    if prompt.stop_words:
        names.append("stop_words_list")
    if prompt.bad_words:
        names.append("bad_words_list")
    if prompt.biases:
        names.append("embedding_bias")
    if prompt.decoder_ids:
        names += ["decoder_input_ids", "decoder_input_lengths"]
    if prompt.extra_id is not None:
        names.append("prompt_table_extra_ids")
    if prompt.media:
        names.append("multimodal_data")
    return names


def engine_input(name: str, prompts: Sequence[Prompt]) -> Array:
    if name in _BUILDERS:
        return _BUILDERS[name](prompts)
    values = [prompt.options.get(name, _NEUTRAL.get(name, 0)) for prompt in prompts]
    if len(prompts) > 1 and name in _SAME_IN_A_BATCH and len(set(values)) > 1:
        raise RequestError(f"{name} differs between the prompts of one request. Give it one value.")
    if _ENGINE_DTYPES[name] is np.object_:
        values = [(value or "").encode() for value in values]
    return _column(values, _ENGINE_DTYPES[name])


def cannot_honour(name: str) -> RequestError:
    """For an input that the engine's config lacks."""
    message = (
        f"This engine has no input {name}, so it cannot honour that option. "
        "Leave it out, or serve on a newer TensorRT-LLM."
    )
    if name == MEDIA.name:
        message = f"This engine takes no images or audio. {MEDIA_ADVICE}"
    return RequestError(message, "unsupported", fields=field_for_input(name))


def pack_prompts(prompts: Sequence[Prompt]) -> Array:
    """The length of a JSON header, the header, then each prompt's ids and media."""
    header = json.dumps(
        [{**vars(p), "ids": len(p.ids), "media": len(p.media), "reply": vars(p.reply)} for p in prompts]
    ).encode()
    parts = [len(header).to_bytes(4, "little"), header]
    for prompt in prompts:
        parts += [prompt.ids.tobytes(), prompt.media]
    return np.frombuffer(b"".join(parts), dtype=np.uint8)[None]


def unpack_prompts(data: bytes) -> list[Prompt]:
    position = 4 + int.from_bytes(data[:4], "little")
    prompts = []
    for entry in json.loads(data[4:position]):
        ids = np.frombuffer(data, dtype=np.int32, count=entry["ids"], offset=position)
        start = position + ids.nbytes
        position = start + entry["media"]
        entry.update(ids=ids, media=data[start:position], reply=ReplyPlan(**entry["reply"]))
        prompts.append(Prompt(**entry))
    return prompts


def strings(texts: Iterable[str]) -> Array:
    return np.array([text.encode() for text in texts], dtype=np.object_)


def _calls_as_json(delta: Delta) -> str:
    if not delta.tool_calls:
        return ""
    return json.dumps(delta.tool_calls, ensure_ascii=False)


def reply_tensors(deltas: Sequence[Delta], omit: Sequence[str] = ()) -> dict[str, Array]:
    """One value a sequence. An output that says nothing is left out."""
    tensors = {"text_output": strings(delta.text for delta in deltas)}
    if any(delta.reasoning for delta in deltas):
        tensors["reasoning_output"] = strings(delta.reasoning for delta in deltas)
    if any(delta.logprobs for delta in deltas):
        tensors[LOGPROBS.name] = strings(json.dumps(delta.logprobs, ensure_ascii=False) for delta in deltas)
    if deltas and deltas[0].finish_reason:
        tensors["finish_reason"] = strings(delta.finish_reason for delta in deltas)
        if any(delta.tool_calls for delta in deltas):
            tensors["tool_calls"] = strings(_calls_as_json(delta) for delta in deltas)
        for name in ("num_input_tokens", "num_output_tokens", "num_reasoning_tokens"):
            if name not in omit:
                tensors[name] = np.array([getattr(delta, name) for delta in deltas], dtype=np.int32)
    return tensors


def join_outputs(rows: Sequence[Sequence[Mapping[str, Array]]]) -> dict[str, Array]:
    """The engine's outputs by row and sequence, without their batch axis -> one batch, sequences as beams."""
    joined = {}
    for name in rows[0][0]:
        if not all(name in outputs for row in rows for outputs in row):
            continue
        fill = [0]
        if name == "output_ids":
            fill = [-1]
        merged = []
        for row in rows:
            parts = [outputs[name] for outputs in row]
            if name == "context_logits":
                # They are the prompt's, and so the same in every sequence.
                parts = parts[:1]
            stacked = pad_rows(parts, fill * len(parts))
            merged.append(stacked.reshape(stacked.shape[0] * stacked.shape[1], *stacked.shape[2:]))
        joined[name] = pad_rows(merged, fill * len(merged))
    return joined


def is_for_serving(wanted: Collection[str]) -> bool:
    """Whether the caller is the default `ensemble` or the gateway."""
    return _PACKED in wanted and _PLAN not in wanted


def prepared_outputs(prompts: Sequence[Prompt], wanted: Collection[str], settings: Settings) -> dict[str, Array]:
    """Builds only the outputs that the caller asks for, which are also all that tells a true ensemble from others."""
    if is_for_serving(wanted):
        return {_PACKED: pack_prompts(prompts)}
    needed: set[str] = set()
    for prompt in prompts:
        if prompt.reply.logprobs:
            raise RequestError(
                "logprobs needs the streaming ensemble. Use return_log_probs, or serve without --no-streaming.",
                "unsupported",
                fields=["logprobs"],
            )
        needed.update(needed_inputs(prompt))
    if _PLAN in wanted and _PACKED not in wanted:
        _check_true_ensemble(prompts, needed, wanted, settings)
        plans = strings(json.dumps(vars(prompt.reply)) for prompt in prompts)
        return _engine_inputs(prompts, needed | {"exclude_input_in_output"}, wanted) | {_PLAN: plans[:, None]}
    if any(prompt.reply.reasoning_closers for prompt in prompts):
        raise RequestError(
            "thinking_token_budget needs the ensemble that `tritok init` writes. Leave it out.",
            "unsupported",
            fields=["thinking_token_budget"],
        )
    # NVIDIA's ensemble, or a client. For a client that names no output, Triton asks for all, and it gets NVIDIA's.
    if _PACKED in wanted:
        needed -= prompts[0].options.keys()
    elif any(prompt.withheld_stop_words for prompt in prompts):
        # There, postprocessing gets no plan, so only the engine can apply a stop.
        prompts = [replace(prompt, stop_words=[*prompt.stop_words, *prompt.withheld_stop_words]) for prompt in prompts]
    return _engine_inputs(prompts, needed | _STOCK, wanted)


def _engine_inputs(prompts: Sequence[Prompt], names: set[str], wanted: Collection[str]) -> dict[str, Array]:
    outputs = {}
    for output in wanted:
        if _INPUT_NAMES.get(output) in names:
            outputs[output] = engine_input(_INPUT_NAMES[output], prompts)
    return outputs


def _check_true_ensemble(
    prompts: Sequence[Prompt], needed: set[str], wanted: Collection[str], settings: Settings
) -> None:
    if prompts[0].stream:
        raise RequestError("stream needs the streaming ensemble. Serve without --no-streaming.", "unsupported")
    several = len(prompts) > 1 or ("num_return_sequences" in needed and "beam_width" not in needed)
    if several and settings.backend_row.is_native:
        raise RequestError(
            "With --no-streaming, the engine takes one prompt and returns one sequence. "
            "Send separate requests, or serve without --no-streaming.",
            "unsupported",
        )
    for name in sorted(needed):
        if contract.PREPARED_NAMES[name] not in wanted:
            raise cannot_honour(name)
