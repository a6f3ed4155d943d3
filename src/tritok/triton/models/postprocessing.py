"""`postprocessing`: whole replies' ids -> text. It keeps no state, so it cannot stream correctly."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tritok import contract
from tritok.checkpoint.model import Checkpoint
from tritok.errors import RequestError
from tritok.postprocessing.reader import Delta, whole_reply
from tritok.prompt import ReplyPlan
from tritok.serving import tensors
from tritok.serving.tensors import Array
from tritok.triton.models import common
from tritok.triton.models.metrics import Metrics
from tritok.triton.models.responses import make_error_response, make_last_response
from tritok.triton.repository.writer import parameters_of, read_config


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            checkpoint = model.checked(Checkpoint.load(model.settings))
            self._vocabulary = checkpoint.tokenizer.detokenizer
            self._stop_ids = checkpoint.stop_ids
            self._filler = {-1, checkpoint.ids.pad.value, *self._stop_ids} & {
                -1,
                *self._vocabulary.special,
                *self._stop_ids,
            }
            self._skip_special_tokens = model.settings.skip_special_tokens
            engine = read_config(model.repository, contract.ENGINE)
            excludes = parameters_of(engine).get("exclude_input_in_output", "") if engine else "true"
            self._engine_echoes = excludes.lower() not in ("true", "1")
            ensemble = read_config(model.repository, contract.ENSEMBLE)
            self._sees_chunks = bool(
                ensemble and ensemble.platform and engine and engine.model_transaction_policy.decoupled
            )
            self._metrics = Metrics(model.name)
            del checkpoint

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            try:
                responses.append(make_last_response(self._outputs(common.inputs_of(request))))
            except Exception as error:
                responses.append(make_error_response(error))
        return responses

    def finalize(self) -> None:
        self._metrics.close()

    def _outputs(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        tokens, lengths = inputs["TOKENS_BATCH"], inputs.get("SEQUENCE_LENGTH")
        if lengths is not None and lengths.shape != tokens.shape[:2]:
            raise RequestError(f"SEQUENCE_LENGTH has the shape {lengths.shape}, but TOKENS_BATCH has {tokens.shape}.")
        deltas: list[Delta] = []
        omit: Any = ["num_input_tokens"]
        for row, beams in enumerate(tokens.tolist()):
            if lengths is not None:
                beams = [ids[: max(length, 0)] for ids, length in zip(beams, lengths[row].tolist(), strict=True)]
            if contract.REPLY_PLAN.name not in inputs:
                skip = inputs["SKIP_SPECIAL_TOKENS"].item(row) if "SKIP_SPECIAL_TOKENS" in inputs else None
                deltas += [self._without_plan(ids, skip) for ids in beams]
                continue
            try:
                plan = ReplyPlan(**json.loads(inputs[contract.REPLY_PLAN.name].item(row)))
                deltas += [whole_reply(self._vocabulary, plan, ids) for ids in beams]
            except (AttributeError, IndexError, TypeError, ValueError):
                raise RequestError("REPLY_PLAN is not what preprocessing writes. Leave it out.") from None
            omit = plan.omit
        self._metrics.count("output_tokens_total", sum(delta.num_output_tokens for delta in deltas))
        outputs = tensors.reply_tensors(deltas, omit)
        if contract.REPLY_PLAN.name in inputs:
            for delta in deltas:
                self._metrics.count("finished_total", reason=delta.finish_reason)
        else:
            # Without the request's limit, the reason is not known.
            outputs.pop("finish_reason", None)
        relayed = {f"OUT_{t.name}": inputs[t.name] for t in contract.POSTPROCESSING_RELAYS if t.name in inputs}
        return {contract.REPLY_NAMES[name]: array for name, array in outputs.items()} | relayed

    def _without_plan(self, ids: list[int], skip_special_tokens: bool | None) -> Delta:
        """In NVIDIA's ensemble the ids may start with the prompt, whose own turn ends must not cut the text.

        A client that sets SKIP_SPECIAL_TOKENS wants every id decoded.
        """
        if skip_special_tokens is not None:
            return whole_reply(self._vocabulary, ReplyPlan(skip_special_tokens=skip_special_tokens), ids)
        while ids and ids[-1] in self._filler:
            ids.pop()
        has_prompt = self._engine_echoes or (bool(ids) and ids[0] in self._vocabulary.special)
        plan = ReplyPlan(stop_ids=() if has_prompt else self._stop_ids, skip_special_tokens=self._skip_special_tokens)
        # One token alone is most likely a step of a stream, whose words would run together without their spaces.
        plan.continues_text = self._sees_chunks and len(ids) == 1
        return whole_reply(self._vocabulary, plan, ids)
