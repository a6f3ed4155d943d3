"""`postprocessing`: whole replies' ids -> text. It keeps no state, so it cannot stream correctly."""

import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from tritok.contract.messages import AskLoad, CheckHealth, Generate, ReportMetrics, question_in
from tritok.contract.prompt import ReplyPlan
from tritok.contract.tensors import POSTPROCESSING_RELAYS, REPLY_NAMES, REPLY_PLAN
from tritok.errors import NotReadyError, RequestError
from tritok.postprocessing.reader import Delta, Reader, whole_reply
from tritok.serving import capture, origin, tensors
from tritok.serving.capture import Capture, RawReply
from tritok.serving.events import Event
from tritok.serving.metrics import Metrics, Series, is_known
from tritok.serving.tensors import Array
from tritok.triton.models import common
from tritok.triton.models.common import Publisher
from tritok.triton.models.load import read_load
from tritok.triton.models.responses import make_error_response, make_last_response
from tritok.triton.processes import ModelProcesses

log = logging.getLogger(__name__)


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._load(model)
            self._names = model.names
            self._engine_processes = ModelProcesses(os.getppid(), model.names.engine)
            self._metrics, self._gateway_metrics = Metrics(), Metrics()
            self._publishers = [
                Publisher(model.name, self._metrics.take),
                Publisher(model.names.ensemble, self._gateway_metrics.take),
            ]

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            try:
                responses.append(make_last_response(self._answer(request)))
            except Exception as error:
                responses.append(make_error_response(request, error))
        return responses

    def finalize(self) -> None:
        for publisher in self._publishers:
            publisher.close()
        if self._capture:
            self._capture.close()

    def _answer(self, request: Any) -> dict[str, Array]:
        question = question_in(common.parameters_of(request))
        if isinstance(question, CheckHealth):
            if self._engine_processes.is_paused():
                raise NotReadyError("The engine's process is paused.")
            return {}
        if isinstance(question, AskLoad):
            return {REPLY_NAMES["text_output"]: tensors.strings([json.dumps(vars(read_load(self._names)))])}
        if not isinstance(question, ReportMetrics):
            return self._outputs(request, question if isinstance(question, Generate) else Generate())
        amounts = {Series(*entry[:4]): float(entry[4]) for entry in question.amounts}
        self._gateway_metrics.add({series: amount for series, amount in amounts.items() if is_known(series)})
        return {}

    def _load(self, model: common.LoadingModel) -> None:
        checkpoint = model.load_checkpoint()
        postprocessor = model.postprocessor_for(checkpoint)
        self._vocabulary, self._filters = postprocessor.vocabulary, postprocessor.filters
        capture_path = capture.checked_path()
        self._capture = Capture(capture_path, self._vocabulary) if capture_path else None
        self._stop_ids = checkpoint.stop_ids
        self._skip_special_tokens = model.settings.skip_special_tokens
        # What an engine may fill the end of a row with. A pad that is an ordinary token may be text.
        self._filler = {-1, *self._stop_ids}
        if checkpoint.ids.pad.value in self._vocabulary.special:
            self._filler.add(checkpoint.ids.pad.value)

        engine, ensemble = model.siblings.get(model.names.engine), model.siblings.get(model.names.ensemble)
        self._engine_echoes = engine is not None and not engine.is_on("exclude_input_in_output")
        self._may_see_chunks = bool(ensemble and ensemble.steps() and engine and engine.is_decoupled)
        if self._may_see_chunks and self._filters:
            log.warning(
                "warning: In this ensemble, a reply_filter cannot check a stream. A chunk of one token is refused, and "
                "a longer one is filtered alone. To filter streams, use the ensemble that `tritok init` writes."
            )

    def _outputs(self, request: Any, question: Generate) -> dict[str, Array]:
        origin.set_key_name(question.key_name)
        inputs = common.inputs_of(request)
        replies: list[Delta] = []
        omit: Any = ["num_input_tokens", "num_reasoning_tokens"]
        captured_id = common.origin_of(request).request_id if self._capture and question.is_counted else ""
        for row, beams in enumerate(_beams_of(inputs)):
            if REPLY_PLAN.name in inputs:
                plan, readers = self._with_plan(beams, inputs[REPLY_PLAN.name].item(row))
                omit, row_replies = plan.omit, [reader.reply for reader in readers]
                if self._capture and captured_id:
                    numbered = enumerate(readers, len(replies))
                    raw = [RawReply(number, reader.ids, reader.reply.finish_reason) for number, reader in numbered]
                    self._capture.add(captured_id, plan.prompt_ids, raw)
            elif "SKIP_SPECIAL_TOKENS" in inputs:
                row_replies = [self._detokenized(ids, inputs["SKIP_SPECIAL_TOKENS"].item(row)) for ids in beams]
            else:
                row_replies = [self._without_plan(ids) for ids in beams]
            replies += row_replies
        outputs = tensors.reply_tensors(replies, omit)
        if REPLY_PLAN.name not in inputs:
            # Without the request's limit, the reason is not known.
            outputs.pop("finish_reason", None)
            for reply in replies:
                reply.finish_reason = ""
        elif question.wants_details:
            outputs["tool_calls"] = tensors.strings(Event.of_whole(reply).details() for reply in replies)
        if question.is_counted:
            for reply in replies:
                self._metrics.finished(reply)
        relayed = {f"OUT_{t.name}": inputs[t.name] for t in POSTPROCESSING_RELAYS if t.name in inputs}
        return {REPLY_NAMES[name]: array for name, array in outputs.items()} | relayed

    def _with_plan(self, beams: list[list[int]], written_plan: bytes) -> tuple[ReplyPlan, list[Reader]]:
        """The plan, and a reader that has read each beam."""
        try:
            plan = ReplyPlan(**json.loads(written_plan))
            return plan, [self._read(plan, ids) for ids in beams]
        except (AttributeError, LookupError, TypeError, ValueError):
            raise RequestError("REPLY_PLAN is not what preprocessing writes. Leave it out.") from None

    def _read(self, plan: ReplyPlan, ids: list[int]) -> Reader:
        """A true ensemble runs its engine once, so it can serve a budget only where the model keeps within it."""
        reader = Reader(self._vocabulary, plan, self._filters)
        reader.feed(ids)
        if reader.is_at_budget:
            raise RequestError(
                f"The reasoning reached thinking_token_budget, {plan.reasoning_budget}, and with --no-streaming "
                "it cannot be closed there. Raise the budget, or serve without --no-streaming.",
                "unsupported",
                fields=["thinking_token_budget"],
            )
        reader.finish(cut=False)
        return reader

    def _detokenized(self, ids: list[int], skip_special_tokens: bool) -> Delta:
        """A client that sets SKIP_SPECIAL_TOKENS wants its own ids decoded, all of them. They are no reply."""
        return whole_reply(self._vocabulary, ReplyPlan(skip_special_tokens=skip_special_tokens), ids)

    def _without_plan(self, ids: list[int]) -> Delta:
        """In NVIDIA's ensemble the ids may start with the prompt, whose own turn ends must not cut the text."""
        while ids and ids[-1] in self._filler:
            ids.pop()
        plan = ReplyPlan(skip_special_tokens=self._skip_special_tokens)
        has_prompt = self._engine_echoes or (bool(ids) and ids[0] in self._vocabulary.special)
        if not has_prompt:
            plan.stop_ids = self._stop_ids
        # One token alone is most likely a step of a stream, whose words would run together without their spaces.
        plan.continues_text = self._may_see_chunks and len(ids) == 1
        if plan.continues_text and self._filters:
            raise RequestError(
                "This ensemble decodes each streamed token alone, so the server's reply filter cannot check a stream "
                "or a reply of one token. Leave stream out, or serve the ensemble that `tritok init` writes.",
                "unsupported",
            )
        return whole_reply(self._vocabulary, plan, ids, self._filters)


def _beams_of(inputs: Mapping[str, Array]) -> list[list[list[int]]]:
    """The ids of each beam of each row, cut to their lengths."""
    tokens, lengths = inputs["TOKENS_BATCH"], inputs.get("SEQUENCE_LENGTH")
    rows: list[list[list[int]]] = tokens.tolist()
    if lengths is None:
        return rows
    if lengths.shape != tokens.shape[:2]:
        raise RequestError(f"SEQUENCE_LENGTH has the shape {lengths.shape}, but TOKENS_BATCH has {tokens.shape}.")
    for beams, beam_lengths in zip(rows, lengths.tolist(), strict=True):
        for ids, length in zip(beams, beam_lengths, strict=True):
            del ids[max(length, 0) :]
    return rows
