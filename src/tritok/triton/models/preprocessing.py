"""`preprocessing`: request tensors -> the engine's tensors."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tritok import contract
from tritok.backends import MEDIA_ADVICE
from tritok.errors import RequestError
from tritok.fields import Row
from tritok.serving import cost, tensors
from tritok.serving.metrics import GATEWAY_CAUSES, Metrics
from tritok.serving.tensors import Array
from tritok.triton.models import common
from tritok.triton.models.metrics import Publisher
from tritok.triton.models.responses import Responder, make_error_response, make_last_response
from tritok.triton.prepared_outputs import is_for_serving, prepared_outputs

_FIELDS = {inner: outer for outer, inner in contract.FIELD_NAMES.items()}
_URL = re.compile(rb'"\s*https?:', re.IGNORECASE)
_MOST_WAITING = 32


@dataclass(frozen=True)
class _Work:
    rows: Sequence[Row]
    wanted: Collection[str]
    # Passed on as it is.
    prompt_table: Array | None


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._preprocessor = model.load_processor().preprocessor
            self._metrics = Metrics()
            self._publisher = Publisher(model.name, self._metrics.take)
            self._metrics.on_add = self._publisher.publish_if_quiet
            # One worker, so that the memory of slow requests does not add up.
            self._slow_lane = ThreadPoolExecutor(1, thread_name_prefix="slow-lane")
            self._media_lane = ThreadPoolExecutor(2, thread_name_prefix="media-lane")
            # These mostly wait, for a URL or in a plugin. Whatever the lane, one media item is decoded at a time.
            self._waiting_lane = ThreadPoolExecutor(_MOST_WAITING, thread_name_prefix="waiting-lane")

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._take(request) for request in requests]

    def finalize(self) -> None:
        for lane in (self._slow_lane, self._media_lane, self._waiting_lane):
            lane.shutdown()
        self._publisher.close()

    def _take(self, request: Any) -> Any:
        """The response, or None for a slow request: that is answered from a thread, and holds up no other."""
        wanted = request.requested_output_names()
        try:
            parameters = common.parameters_of(request)
            if contract.REFUSALS in parameters:
                self._count_for_gateway(json.loads(parameters[contract.REFUSALS]))
                return make_last_response({})
            common.check_parameters(parameters)
            work = _read(request, wanted)
            lane = self._lane(work.rows)
            if lane is None:
                return make_last_response(self._answer(work))
            lane.submit(self._answer_later, Responder(request), work)
            return None
        except Exception as error:
            self._count(error, wanted)
            return make_error_response(request, error)

    def _lane(self, rows: Sequence[Row]) -> ThreadPoolExecutor | None:
        preprocessor = self._preprocessor
        if cost.has_media(rows, preprocessor):
            may_fetch = bool(preprocessor.settings.allowed_media_hosts)
            if may_fetch and any(_URL.search(row.get("messages", b"")) for row in rows):
                return self._waiting_lane
            return self._media_lane
        if cost.is_slow(rows, preprocessor):
            return self._slow_lane
        if cost.runs_plugins(preprocessor):
            return self._waiting_lane
        return None

    def _answer_later(self, responder: Responder, work: _Work) -> None:
        try:
            responder.finish(self._answer(work))
        except Exception as error:
            self._count(error, work.wanted)
            responder.fail(error)

    def _answer(self, work: _Work) -> dict[str, Array]:
        started = time.monotonic()
        prompts = self._preprocessor.prepare(work.rows)
        outputs = prepared_outputs(prompts, work.wanted, self._preprocessor.settings)
        if work.prompt_table is not None and contract.PROMPT_TABLE_OUT.name in work.wanted:
            outputs[contract.PROMPT_TABLE_OUT.name] = work.prompt_table
        # `serving` counts its own requests, wherever they are prepared.
        if not is_for_serving(work.wanted):
            self._metrics.prepared(prompts, time.monotonic() - started)
        return outputs

    def _count_for_gateway(self, counts: Mapping[str, int]) -> None:
        for cause in GATEWAY_CAUSES:
            if counts.get(cause, 0) > 0:
                self._metrics.count_refusals(cause, counts[cause])

    def _count(self, error: Exception, wanted: Collection[str]) -> None:
        if isinstance(error, RequestError) and not is_for_serving(wanted):
            self._metrics.refused(error)


def _read(request: Any, wanted: Collection[str]) -> _Work:
    inputs = common.inputs_of(request)
    table = inputs.pop(contract.PROMPT_TABLE_IN.name, None)
    if retired := inputs.keys() - _FIELDS.keys():
        raise RequestError(f"{min(retired)} is not supported. Send media in messages. {MEDIA_ADVICE}", "unsupported")
    return _Work(tensors.rows_of({_FIELDS[name]: array for name, array in inputs.items()}), wanted, table)
