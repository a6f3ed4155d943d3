"""`preprocessing`: request tensors -> the engine's tensors."""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tritok import contract
from tritok.backends import MEDIA_ADVICE
from tritok.checkpoint.tokenizer.fast import QUIET_SECONDS, FastEncoder
from tritok.errors import RequestError, TritokError
from tritok.fields import Row
from tritok.prompt import Prompt
from tritok.serving import cost, tensors
from tritok.serving.lanes import Lane, Lanes
from tritok.serving.metrics import GATEWAY_CAUSES, Metrics
from tritok.serving.tensors import Array
from tritok.triton.models import common
from tritok.triton.models.kept_tensors import KeptTensors
from tritok.triton.models.metrics import start_publishing
from tritok.triton.models.responses import Responder, make_error_response, make_last_response
from tritok.triton.prepared_outputs import is_for_serving, prepared_outputs

_FIELDS = {inner: outer for outer, inner in contract.FIELD_NAMES.items()}
_MOST_DROPPED = 1024
# Few, since they would split up the shared memory that media needs.
_MOST_KEPT_TENSORS = 256


@dataclass
class _Work:
    rows: Sequence[Row]
    wanted: Collection[str]
    # Passed on as it is.
    prompt_table: Array | None
    ticket: str
    is_counted: bool


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._preprocessor = model.load_processor().preprocessor
            if self._preprocessor.validator.editors:
                _check_prompt_is_not_echoed(model)
            encoder = self._preprocessor.tokenizer.fast_encoder
            if encoder:
                # While its cache is full, long texts go to the workers, which start with an empty one.
                encoder.restarts_by_itself = False
            self._lanes = Lanes(self._preprocessor)
            self._busy_at = time.monotonic()
            self._closing = threading.Event()
            if encoder:
                threading.Thread(target=self._restart_when_quiet, args=(encoder,), name="encoder", daemon=True).start()
            # The tickets of the latest requests whose clients have left. One may come before its request.
            self._dropped: deque[str] = deque(maxlen=_MOST_DROPPED)
            self._kept = KeptTensors(_MOST_KEPT_TENSORS)
            self._metrics = Metrics()
            self._publisher = start_publishing(model.name, self._metrics)

    def execute(self, requests: list[Any]) -> list[Any]:
        self._busy_at = time.monotonic()
        return [self._take(request) for request in requests]

    def finalize(self) -> None:
        self._closing.set()
        self._lanes.close()
        self._publisher.close()
        self._kept.release()

    def _restart_when_quiet(self, encoder: FastEncoder) -> None:
        while not self._closing.wait(QUIET_SECONDS / 2):
            if time.monotonic() - self._busy_at >= QUIET_SECONDS:
                encoder.restart_if_full()

    def _take(self, request: Any) -> Any:
        """The response, or None for a slow request: that is answered from a thread, and holds up no other."""
        wanted = request.requested_output_names()
        try:
            parameters = common.parameters_of(request)
            if contract.REFUSALS in parameters:
                self._count_for_gateway(json.loads(parameters[contract.REFUSALS]))
                return make_last_response({})
            if contract.DROP in parameters:
                self._dropped.append(parameters[contract.DROP])
                return make_last_response({})
            common.check_parameters(parameters)
            work = _read(request, wanted, parameters)
            lane = self._lanes.choose(work.rows)
            if lane is None:
                started = time.monotonic()
                if prompts := cost.prepare_if_quick(work.rows, self._preprocessor):
                    return make_last_response(self._outputs(work, prompts, started), self._kept)
                lane = self._lanes.large
            self._metrics.count_slow_requests(1)
            lane.threads.submit(self._answer_later, Responder(request), work, lane)
            return None
        except Exception as error:
            self._count(error, wanted)
            return make_error_response(request, error)

    def _answer_later(self, responder: Responder, work: _Work, lane: Lane) -> None:
        def is_abandoned() -> bool:
            if work.ticket:
                return work.ticket in self._dropped
            return responder.client_left()

        try:
            started = time.monotonic()
            responder.finish(self._outputs(work, self._lanes.prepare(lane, work.rows, is_abandoned), started))
        except Exception as error:
            self._count(error, work.wanted)
            responder.fail(error)
        finally:
            self._metrics.count_slow_requests(-1)

    def _outputs(self, work: _Work, prompts: Sequence[Prompt], started: float) -> dict[str, Array]:
        outputs = prepared_outputs(prompts, work.wanted, self._preprocessor.settings)
        if work.prompt_table is not None and contract.PROMPT_TABLE_OUT.name in work.wanted:
            outputs[contract.PROMPT_TABLE_OUT.name] = work.prompt_table
        if work.is_counted:
            self._metrics.prepared(prompts, time.monotonic() - started)
        return outputs

    def _count_for_gateway(self, counts: Mapping[str, int]) -> None:
        for cause in GATEWAY_CAUSES:
            if counts.get(cause, 0) > 0:
                self._metrics.count_refusals(cause, counts[cause])

    def _count(self, error: Exception, wanted: Collection[str]) -> None:
        if isinstance(error, RequestError) and not is_for_serving(wanted):
            self._metrics.refused(error)


def _check_prompt_is_not_echoed(model: common.Model) -> None:
    """By default, NVIDIA's ensemble starts each reply with the prompt, and so with what a plugin has added."""
    ensemble, engine = model.siblings.get(model.names.ensemble), model.siblings.get(model.names.engine)
    if ensemble and engine and not ensemble.is_our_ensemble and not engine.is_on("exclude_input_in_output"):
        raise TritokError(
            f"{ensemble.name} would return each prompt, with what a plugin has added to it. "
            f"Set the parameter exclude_input_in_output to true in {engine.path}."
        )


def _read(request: Any, wanted: Collection[str], parameters: Mapping[str, Any]) -> _Work:
    inputs = common.inputs_of(request)
    table = inputs.pop(contract.PROMPT_TABLE_IN.name, None)
    if retired := inputs.keys() - _FIELDS.keys():
        raise RequestError(f"{min(retired)} is not supported. Send media in messages. {MEDIA_ADVICE}", "unsupported")
    rows = tensors.rows_of({_FIELDS[name]: array for name, array in inputs.items()})
    # `serving` counts its own requests, wherever they are prepared.
    is_counted = not is_for_serving(wanted) and contract.UNCOUNTED not in parameters
    return _Work(rows, wanted, table, parameters.get(contract.TICKET, ""), is_counted)
