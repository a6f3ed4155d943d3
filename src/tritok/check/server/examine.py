"""One examination, from the list of models to the report."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from urllib.parse import SplitResult

from tritok.check.files.tokenizer import check_tokenizer_fits
from tritok.check.findings import Finding
from tritok.check.server.client import Exchange, Reference, Report, Triton, failure
from tritok.check.server.models import ModelConfig, Pipeline, beam_fields, find_pipelines
from tritok.check.server.prompts import TEXT, Outcome, PromptCheck
from tritok.check.server.replies import ReplyCheck, check_chunks, check_decoding, decodes_each_chunk
from tritok.contract.messages import Generate, as_parameters
from tritok.contract.releases import image_with
from tritok.contract.tensors import ENGINE, MODELS
from tritok.errors import TritokError
from tritok.repository.engine import Engine, read_engine
from tritok.support.parsing import as_path
from tritok.triton.probe import Probe

_USUAL_NAMES = (*MODELS, f"{ENGINE}_bls")
# These bound an examination's requests and its time, whatever the server holds.
_MOST_MODELS, _MOST_PIPELINES, _MOST_TIMEOUTS = 256, 32, 4


def examine(url: SplitResult, model: str, only: Collection[str], seconds: float) -> Report:
    """`model` is the checkpoint, or empty. Raises `TritokError` if the server or that checkpoint cannot be read."""
    triton = Triton(url, seconds)
    report = Report(triton.version())
    models = _read_models(triton, report, only)
    everything = find_pipelines(models)
    pipelines = [pipeline for pipeline in everything if not only or any(m.name in only for m in pipeline.models)]
    for name in models.keys() - {member.name for pipeline in everything for member in pipeline.models}:
        if not only or name in only:
            report.skip(name, "anything", "its tensors are not those of a language model's stage")
    if not pipelines and not report.findings:
        found = f"Triton at {url.netloc} has no ready model that takes text_input, QUERY or input_ids."
        fix = "Wait until it has loaded, or give the server that runs the language model."
        report.add(Finding("nothing-to-examine", found, "the models of a language model.", fix))

    examination = _Examination(triton, report, model, everything)
    for number, pipeline in enumerate(pipelines):
        if number >= _MOST_PIPELINES or triton.timeouts >= _MOST_TIMEOUTS:
            report.skip(pipeline.models[0].name, "anything", "the check had used up its requests or time. Pass --only")
        else:
            examination.examine(pipeline)
    report.requests = triton.requests
    return report


def _read_models(triton: Triton, report: Report, only: Collection[str]) -> dict[str, ModelConfig]:
    """Those that are ready. One that failed to load is a finding."""
    entries = Probe(triton.url, triton.seconds).index()
    if entries is None:
        report.skip("Triton", "models with unusual names", "it does not list its models. Name them with --only")
        found = map(triton.model, dict.fromkeys([*_USUAL_NAMES, *only]))
        return {model.name: model for model in found if model}
    if unknown := set(only) - {entry["name"] for entry in entries}:
        names = ", ".join(sorted({entry["name"] for entry in entries})[:20])
        raise TritokError(f"--only names {min(unknown)}, which is no model of this server. It has: {names}.")

    ready = list(dict.fromkeys(entry["name"] for entry in entries if entry["state"] == "READY"))
    for entry in entries:
        name, reason = entry["name"], entry["reason"]
        if name in ready or (only and name not in only):
            continue
        if entry["state"] == "UNAVAILABLE" and reason not in ("", "unloaded"):
            report.add(failure(f"{name} failed to load", Exchange("the repository's index", error=reason)))
        else:
            report.skip(name, "anything", "it is not loaded")
    if len(ready) > _MOST_MODELS:
        report.skip("Triton", f"{len(ready) - _MOST_MODELS} models", f"only {_MOST_MODELS} are read")
    models = {}
    for name in ready[:_MOST_MODELS]:
        if model := triton.model(name):
            models[name] = model
        else:
            report.skip(name, "anything", "Triton does not give its config")
    return models


class _Examination:
    def __init__(self, triton: Triton, report: Report, model: str, pipelines: list[Pipeline]) -> None:
        self._triton, self._report, self._model = triton, report, model
        self._references: dict[tuple[str, str], Reference | None] = {}
        if model:
            self._references[model, ""] = Reference.load(model)
        self._is_named_by_ours = any(_same_folder(p.settings.get("tokenizer_dir", ""), model) for p in pipelines)
        # What is known of each stage, so that one that pipelines share is asked once.
        self._prompts: dict[tuple[str, str], Outcome] = {}
        self._working: dict[str, bool] = {}

    def examine(self, pipeline: Pipeline) -> None:
        front, reference = pipeline.front, self._reference_for(pipeline)
        replies, first_answer = None, None
        if front:
            replies = ReplyCheck(self._triton, self._report, pipeline, front, reference)
            if replies.can_bound_replies():
                first_answer = replies.first_request()
            else:
                self._report.skip(front.name, "anything", "it has no max_tokens to keep a reply short")
        works = first_answer is not None and not first_answer.error
        stages_work, ids = self._examine_stages(pipeline, reference, works)
        files = engine_files(pipeline)
        if files and reference and pipeline.engine:
            for finding in check_tokenizer_fits(files, reference.name, reference.checkpoint.tokenizer.size):
                if finding.level == "error":
                    evidence = f"gpt_model_path is {files.path}"
                    self._report.add(replace(finding, sent=f"{pipeline.engine.name}/config", received=evidence))
        if front is None or replies is None or first_answer is None:
            return

        if first_answer.timed_out and stages_work:
            # Every stage answers, so it may only have been warming up, or busy.
            first_answer = replies.first_request_again()
            works = not first_answer.error
        if not first_answer.refused:
            self._report.looked_at(front.name, "an answer")
        failed: Exchange | None = first_answer
        if works:
            has_streamed = False
            if decodes_each_chunk(pipeline) and check_chunks(self._triton, self._report, pipeline, ids, reference):
                self._report.looked_at(front.name, "streams")
                has_streamed = True
            failed = replies.run(has_streamed, files.version if files else None)
        else:
            self._report.skip(front.name, "streams, stop words and seeds", "its first request failed")
        if failed and failed.refused:
            self._report.skip(front.name, "a reply", f"it turned the request down: {failed.error}")
        # A slow reply after a prompt one is no proof of a fault, and a stage's fault has its own finding.
        elif failed and stages_work and not (works and failed.timed_out):
            self._report.add(failure(f"{front.name} fails a request", failed, reference))

    def _examine_stages(self, pipeline: Pipeline, reference: Reference | None, works: bool) -> tuple[bool, list[int]]:
        """Whether a request can pass them all, and the ids of the sample text."""
        first, engine, last = pipeline.first, pipeline.engine, pipeline.last
        # Only in a true ensemble is a reply sure to have passed every stage.
        passed_all = works and pipeline.is_wired
        outcome = Outcome()
        if first:
            key = (first.name, str(sorted(pipeline.feeds)))
            if key not in self._prompts and self._working.get(first.name, True):
                check = PromptCheck(self._triton, self._report, pipeline, first, reference)
                self._prompts[key] = check.run(passed_all)
                self._working[first.name] = not self._prompts[key].is_broken
            outcome = self._prompts.get(key, outcome)
        elif pipeline.front:
            self._report.skip(pipeline.front.name, "ids, BOS and stop ids", "it has no stage that shows them")

        ids = list(outcome.ids)
        if reference:
            ids = reference.encode(TEXT)
        if last and last.name not in self._working:
            self._working[last.name] = check_decoding(self._triton, self._report, last, ids, reference, passed_all)
        if engine and works:
            self._report.looked_at(engine.name, "an answer")
        elif engine and engine.name not in self._working:
            self._working[engine.name] = check_engine(self._triton, self._report, pipeline, engine)
        return all(self._working.get(model.name, True) for model in pipeline.models), ids

    def _reference_for(self, pipeline: Pipeline) -> Reference | None:
        stage = pipeline.first or pipeline.last
        if stage is None:
            return None
        own = stage.parameters.get("tokenizer_dir", "")
        # A server may hold several sets of our models, and --model is then about one of them.
        is_another_set = stage.is_ours and self._is_named_by_ours and not _same_folder(own, self._model)
        name = self._model
        if not name or is_another_set:
            # A name from the server is never downloaded.
            if not _is_folder(own):
                return None
            name = own
        key = (name, pipeline.settings.get("chat_template", ""))
        if key not in self._references:
            try:
                self._references[key] = Reference.load(*key)
            except TritokError as error:
                self._references[key] = None
                self._report.skip(stage.name, "its tokenizer_dir", f"that cannot be read here: {error}")
        if self._references[key] and name not in self._report.checkpoints:
            self._report.checkpoints.append(name)
        return self._references[key]


def _is_folder(name: str) -> bool:
    try:
        return bool(name) and as_path(name).is_dir()
    except (OSError, RuntimeError, ValueError):
        return False


def _same_folder(one: str, other: str) -> bool:
    return _is_folder(one) and _is_folder(other) and as_path(one).samefile(as_path(other))


def engine_files(pipeline: Pipeline) -> Engine | None:
    """The engine that the model names, if that folder is on this machine too."""
    if pipeline.engine and (folder := pipeline.engine.parameters.get("gpt_model_path")):
        with contextlib.suppress(OSError, RuntimeError, TritokError, ValueError):
            return read_engine(as_path(folder))
    return None


def check_engine(triton: Triton, report: Report, pipeline: Pipeline, engine: ModelConfig) -> bool:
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
