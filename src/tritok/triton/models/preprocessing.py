"""`preprocessing`: request tensors -> the engine's tensors."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tritok.contract import tensors as contract
from tritok.contract.backends import MEDIA_ADVICE
from tritok.contract.fields import Row
from tritok.contract.messages import Notices, Prepare, question_in
from tritok.contract.prompt import Prompt
from tritok.errors import RequestError, TritokError
from tritok.serving import tensors
from tritok.serving.metrics import Metrics
from tritok.serving.offload.pool import POOL
from tritok.serving.offload.preparer import Preparer
from tritok.serving.service import is_held
from tritok.serving.tensors import Array
from tritok.settings import Settings
from tritok.triton.models import common
from tritok.triton.models.common import Publisher
from tritok.triton.models.responses import Responder, make_error_response, make_last_response

_FIELDS = {inner: outer for outer, inner in contract.FIELD_NAMES.items()}


_PACKED, _PLAN = contract.PACKED_PROMPTS.name, contract.REPLY_PLAN.name
# The engine's inputs that NVIDIA's preprocessing always makes.
_STOCK = contract.STOCK_OUTPUT_NAMES.keys() - {"prompt_table_extra_ids"}
_INPUT_NAMES = {output: name for name, output in contract.PREPARED_NAMES.items()}


@dataclass
class _Work:
    rows: Sequence[Row]
    wanted: Collection[str]
    # Passed on as it is.
    prompt_table: Array | None
    # Empty unless the caller is one of tritok's processes on this machine.
    ticket: str
    is_counted: bool


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._preprocessor = model.load_processor().preprocessor
            if self._preprocessor.validator.editors:
                _check_prompt_is_not_echoed(model)
            self._preparer = Preparer(self._preprocessor, Notices.from_environment())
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
            started = time.monotonic()
            if prompts := self._preparer.prepare_if_quick(work.rows):
                return make_last_response(self._outputs(work, prompts, started))
            POOL.threads.submit(self._answer_later, Responder(request), work, started)
            return None
        except Exception as error:
            self._count(error, wanted)
            return make_error_response(request, error)

    def _answer_later(self, responder: Responder, work: _Work, started: float) -> None:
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
        outputs = prepared_outputs(prompts, work.wanted, self._preprocessor.settings)
        if work.prompt_table is not None and contract.PROMPT_TABLE_OUT.name in work.wanted:
            outputs[contract.PROMPT_TABLE_OUT.name] = work.prompt_table
        if work.is_counted:
            self._metrics.prepared(prompts, time.monotonic() - started)
        return outputs

    def _count(self, error: Exception, wanted: Collection[str]) -> None:
        if isinstance(error, RequestError) and not is_for_serving(wanted):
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
    rows = tensors.rows_of({_FIELDS[name]: array for name, array in inputs.items()})
    # `serving` counts its own requests, wherever they are prepared.
    question = question_in(parameters)
    is_counted = not is_for_serving(wanted) and common.is_counted(question)
    ticket = ""
    if isinstance(question, Prepare) and is_held(question.ticket):
        ticket = question.ticket
    return _Work(rows, wanted, table, ticket, is_counted)


def is_for_serving(wanted: Collection[str]) -> bool:
    """Whether the caller is the default `ensemble` or the gateway."""
    return _PACKED in wanted and _PLAN not in wanted


def prepared_outputs(prompts: Sequence[Prompt], wanted: Collection[str], settings: Settings) -> dict[str, Array]:
    """Builds only the outputs that the caller asks for, which are also all that tells a true ensemble from others."""
    if is_for_serving(wanted):
        return {_PACKED: tensors.pack_prompts(prompts)}
    needed: set[str] = set()
    for prompt in prompts:
        if prompt.reply.logprobs:
            raise RequestError(
                "logprobs needs the streaming ensemble. Use return_log_probs, or serve without --no-streaming.",
                "unsupported",
                fields=["logprobs"],
            )
        needed.update(tensors.needed_inputs(prompt))
    if _PLAN in wanted and _PACKED not in wanted:
        _check_true_ensemble(prompts, needed, wanted, settings)
        plans = tensors.strings(json.dumps(vars(prompt.reply)) for prompt in prompts)
        return _engine_inputs(prompts, needed | {"exclude_input_in_output"}, wanted) | {_PLAN: plans[:, None]}
    # NVIDIA's ensemble, or a client. For a client that names no output, Triton asks for all, and it gets NVIDIA's.
    if _PACKED in wanted:
        needed -= prompts[0].options.keys()
    else:
        # There, postprocessing gets no plan, so only the engine can apply a stop.
        prompts = [replace(prompt, stop_words=[*prompt.stop_words, *prompt.withheld_stop_words]) for prompt in prompts]
    return _engine_inputs(prompts, needed | _STOCK, wanted)


def _engine_inputs(prompts: Sequence[Prompt], names: set[str], wanted: Collection[str]) -> dict[str, Array]:
    outputs = {}
    for output in wanted:
        if _INPUT_NAMES.get(output) in names:
            outputs[output] = tensors.engine_input(_INPUT_NAMES[output], prompts)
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
            raise tensors.cannot_honour(name)
