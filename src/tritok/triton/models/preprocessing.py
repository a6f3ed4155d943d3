"""`preprocessing`: request tensors -> the engine's tensors."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tritok.contract import tensors as contract
from tritok.contract.backends import MEDIA_ADVICE
from tritok.contract.fields import Row
from tritok.contract.messages import Notices, Prepare, question_in
from tritok.contract.prompt import Prompt
from tritok.errors import RequestError, TritokError
from tritok.serving import capture, origin, tensors
from tritok.serving.metrics import Metrics
from tritok.serving.offload.pool import POOL
from tritok.serving.offload.preparer import Preparer
from tritok.serving.service import is_held
from tritok.serving.tensors import Array
from tritok.triton.models import common
from tritok.triton.models.common import Publisher
from tritok.triton.models.responses import Responder, make_error_response, make_last_response

log = logging.getLogger(__name__)

_FIELDS = {inner: outer for outer, inner in contract.FIELD_NAMES.items()}


@dataclass
class _Work:
    rows: Sequence[Row]
    wanted: Collection[str]
    # Passed on as it is.
    prompt_table: Array | None
    # Empty unless the caller is one of tritok's processes on this machine.
    ticket: str
    is_counted: bool
    key_name: str


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._preprocessor = model.load_processor().preprocessor
            if self._preprocessor.validator.editors:
                _check_prompt_is_not_echoed(model)
            self._preparer = Preparer(self._preprocessor, Notices.from_environment())
            self._captures = bool(capture.checked_path())
            ensemble = model.siblings.get(model.names.ensemble)
            if self._captures and ensemble and not ensemble.is_our_ensemble:
                log.warning("warning: --capture misses the requests to %s, which tritok did not write.", ensemble.name)
            self._metrics = Metrics()
            self._publisher = Publisher(model.name, self._metrics.take)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._take(request) for request in requests]

    def finalize(self) -> None:
        POOL.threads.shutdown()
        self._publisher.close()

    def _take(self, request: Any) -> Any:
        """The response, or None for a slow request: that is answered from a thread, and holds up no other."""
        wanted = request.requested_output_names()
        try:
            parameters = common.parameters_of(request)
            common.check_parameters(parameters)
            work = _read(request, wanted, parameters)
            origin.set_key_name(work.key_name)
            started = time.monotonic()
            if prompts := self._preparer.prepare_if_quick(work.rows):
                return make_last_response(self._outputs(work, prompts, started))
            POOL.threads.submit(self._answer_later, Responder(request), work, started)
            return None
        except Exception as error:
            self._count(error, wanted)
            return make_error_response(request, error)

    def _answer_later(self, responder: Responder, work: _Work, started: float) -> None:
        origin.set_key_name(work.key_name)

        def is_abandoned() -> bool:
            if work.ticket:
                return not is_held(work.ticket)
            return responder.client_left()

        try:
            with self._metrics.counting_as_slow():
                responder.finish(self._outputs(work, self._preparer.prepare(work.rows, is_abandoned), started))
        except Exception as error:
            self._count(error, work.wanted)
            responder.fail(error)

    def _outputs(self, work: _Work, prompts: Sequence[Prompt], started: float) -> dict[str, Array]:
        if self._captures and work.is_counted:
            # In a true ensemble, `postprocessing` writes the line.
            for prompt in prompts:
                prompt.reply.prompt_ids = prompt.reply.prompt_ids or prompt.ids.tolist()
        outputs = tensors.prepared_outputs(prompts, work.wanted, self._preprocessor.settings)
        if work.prompt_table is not None and contract.PROMPT_TABLE_OUT.name in work.wanted:
            outputs[contract.PROMPT_TABLE_OUT.name] = work.prompt_table
        if work.is_counted:
            self._metrics.prepared(prompts, time.monotonic() - started)
        return outputs

    def _count(self, error: Exception, wanted: Collection[str]) -> None:
        if isinstance(error, RequestError) and not tensors.is_for_serving(wanted):
            self._metrics.refused(error.cause)


def _check_prompt_is_not_echoed(model: common.LoadingModel) -> None:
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
    rows = common.rows_with_carried({_FIELDS[name]: array for name, array in inputs.items()}, parameters)
    # `serving` counts its own requests, wherever they are prepared.
    question = question_in(parameters)
    is_counted = not tensors.is_for_serving(wanted) and common.is_counted(question)
    ticket = ""
    if isinstance(question, Prepare) and is_held(question.ticket):
        ticket = question.ticket
    return _Work(rows, wanted, table, ticket, is_counted, common.key_name_in(question))
