"""`preprocessing`: request tensors -> the engine's tensors."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tritok import contract
from tritok.errors import RequestError
from tritok.preprocessing.pipeline import Preprocessor, Row
from tritok.prompt import Prompt
from tritok.serving import tensors
from tritok.serving.tensors import Array
from tritok.triton.models import common
from tritok.triton.models.metrics import Metrics
from tritok.triton.models.responses import Responder, make_error_response, make_last_response
from tritok.triton.repository.deployment import engine_capacity

_FIELDS = {inner: outer for outer, inner in contract.FIELD_NAMES.items()}
_ENGINE_NAMES = {output: name for name, output in contract.PREPARED_NAMES.items()}
# What NVIDIA's preprocessing always makes.
_STOCK = contract.STOCK_OUTPUT_NAMES.keys() - {"prompt_table_extra_ids"}
_STOCK_OUTPUTS = frozenset(contract.STOCK_OUTPUT_NAMES[name] for name in _STOCK)
_URL = re.compile(rb'"\s*https?:', re.IGNORECASE)
_MOST_FETCHING = 32


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._preprocessor = Preprocessor(model.settings, engine_capacity(model.settings, model.repository))
            model.checked(self._preprocessor.checkpoint)
            self._metrics = Metrics(model.name)
            # One worker, so that the memory of slow requests does not add up.
            self._slow_lane = ThreadPoolExecutor(1, thread_name_prefix="slow-lane")
            self._media_lane = ThreadPoolExecutor(2, thread_name_prefix="media-lane")
            # These mostly wait, each for its own URLs. Whatever the lane, one item is decoded at a time.
            self._fetch_lane = ThreadPoolExecutor(_MOST_FETCHING, thread_name_prefix="fetch-lane")

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._take(request) for request in requests]

    def finalize(self) -> None:
        for lane in (self._slow_lane, self._media_lane, self._fetch_lane):
            lane.shutdown()
        self._metrics.close()

    def _take(self, request: Any) -> Any:
        """The response, or None for a slow request: that is answered from a thread, and holds up no other."""
        try:
            common.check_parameters(request)
            inputs = common.inputs_of(request)
            table = inputs.pop(contract.PROMPT_TABLE_IN.name, None)
            for name in inputs.keys() - _FIELDS.keys():
                raise RequestError(
                    f"{name} is not supported. Send media in messages, on --backend llmapi.", "unsupported"
                )
            rows = tensors.rows_of({_FIELDS[name]: array for name, array in inputs.items()})
            wanted = request.requested_output_names()
            if not (lane := self._lane(rows)):
                return make_last_response(self._answer(rows, wanted, table))
        except Exception as error:
            return make_error_response(self._counted(error))
        lane.submit(self._answer_later, Responder(request), rows, wanted, table)
        return None

    def _lane(self, rows: Sequence[Row]) -> ThreadPoolExecutor | None:
        preprocessor = self._preprocessor
        if not preprocessor.has_media(rows):
            return self._slow_lane if preprocessor.is_slow(rows) else None
        if preprocessor.settings.allowed_media_hosts and any(_URL.search(row.get("messages", b"")) for row in rows):
            return self._fetch_lane
        return self._media_lane

    def _answer_later(
        self, responder: Responder, rows: Sequence[Row], wanted: Collection[str], table: Array | None
    ) -> None:
        try:
            responder.finish(self._answer(rows, wanted, table))
        except Exception as error:
            responder.fail(self._counted(error))

    def _counted(self, error: Exception) -> Exception:
        if isinstance(error, RequestError):
            self._metrics.count("refusals_total", cause=error.cause)
        return error

    def _answer(self, rows: Sequence[Row], wanted: Collection[str], table: Array | None) -> Any:
        started = time.perf_counter()
        prompts = self._preprocessor.prepare(rows)
        outputs = self._outputs(prompts, wanted)
        if table is not None and contract.PROMPT_TABLE_OUT.name in wanted:
            outputs[contract.PROMPT_TABLE_OUT.name] = table
        self._metrics.prepared(prompts, time.perf_counter() - started)
        return outputs

    def _outputs(self, prompts: list[Prompt], wanted: Collection[str]) -> dict[str, Array]:
        """Only what was asked for: each tensor costs more than tokenising a short prompt."""
        packed, planned = contract.PACKED_PROMPTS.name in wanted, contract.REPLY_PLAN.name in wanted
        if packed and not planned:
            return {contract.PACKED_PROMPTS.name: tensors.pack_prompts(prompts)}
        if _STOCK_OUTPUTS.issuperset(wanted):
            return {output: tensors.engine_input(_ENGINE_NAMES[output], prompts) for output in wanted}
        needed = {name for prompt in prompts for name in tensors.needed_inputs(prompt)}
        if planned and not packed:
            return self._for_true_ensemble(prompts, needed, wanted)
        # NVIDIA's ensemble, or a client. One that names no output is given NVIDIA's.
        names = [_ENGINE_NAMES[output] for output in wanted if output in _ENGINE_NAMES]
        return {
            contract.PREPARED_NAMES[name]: tensors.engine_input(name, prompts)
            for name in names
            if name in _STOCK or (name in needed and not (packed and name in prompts[0].options))
        }

    def _for_true_ensemble(self, prompts: list[Prompt], needed: set[str], wanted: Collection[str]) -> dict[str, Array]:
        if prompts[0].stream:
            raise RequestError("stream needs the streaming ensemble. Serve without --no-streaming.", "unsupported")
        several = len(prompts) > 1 or ("num_return_sequences" in needed and "beam_width" not in needed)
        if several and self._preprocessor.settings.backend == "tensorrtllm":
            raise RequestError(
                "With --no-streaming, the engine takes one prompt and returns one sequence. "
                "Send separate requests, or serve without --no-streaming.",
                "unsupported",
            )
        for name in sorted(needed):
            if contract.PREPARED_NAMES[name] not in wanted:
                raise tensors.cannot_honour(name)
        outputs = {
            output: tensors.engine_input(name, prompts)
            for name, output in contract.PREPARED_NAMES.items()
            if output in wanted and (name in needed or name == "exclude_input_in_output")
        }
        outputs[contract.REPLY_PLAN.name] = tensors.strings(json.dumps(vars(p.reply)) for p in prompts)[:, None]
        return outputs
