"""Examines the engine's own model, apart from the stages around it."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from tritok.check.server.client import Triton
from tritok.check.server.models import Model, Pipeline
from tritok.check.server.report import Report, failure
from tritok.contract.llm_args import fixed_beam_width
from tritok.contract.messages import Generate, as_parameters
from tritok.contract.releases import image_with
from tritok.errors import TritokError
from tritok.repository.engine import Engine, read_engine
from tritok.support.parsing import as_path


def engine_files(pipeline: Pipeline) -> Engine | None:
    """The engine that the model names, if that folder is on this machine too."""
    if pipeline.engine and (folder := pipeline.engine.parameters.get("gpt_model_path")):
        with contextlib.suppress(OSError, RuntimeError, TritokError, ValueError):
            return read_engine(as_path(folder))
    return None


def beam_fields(pipeline: Pipeline) -> dict[str, int]:
    """The LLM API takes only requests of the beam width that it was started with."""
    text = next((model.parameters["llm_args"] for model in pipeline.models if "llm_args" in model.parameters), "{}")
    with contextlib.suppress(ImportError, TritokError):
        if (width := fixed_beam_width(text)) > 1:
            return {"beam_width": width}
    return {}


def check_engine(triton: Triton, report: Report, pipeline: Pipeline, engine: Model) -> bool:
    """Sends it one id, so that a fault here is found even behind one in preprocessing. False if it fails."""
    fields: dict[str, object] = {"input_ids": [1], "input_lengths": 1, "request_output_len": 1, **beam_fields(pipeline)}
    fields = {name: value for name, value in fields.items() if name in engine.inputs}
    if engine.is_ours:
        fields |= as_parameters(Generate())
    answer = triton.generate(engine, fields, engine.is_decoupled)
    if answer.refused:
        report.skip(engine.name, "an answer", f"it turned the request down: {answer.error}")
        return True
    report.looked_at(engine.name, "an answer")
    if not answer.error:
        return True
    finding = failure(f"The engine {engine.name} fails a request of one id", answer)
    if files := engine_files(pipeline):
        fix = finding.fix.replace("--engine DIR", f"--engine {files.path}")
        if fix != finding.fix and (image := image_with(files.version)):
            fix += f" As it is, it belongs in {image.name}."
        finding = replace(finding, fix=fix)
    report.add(finding)
    return False
