"""The guard: one verdict for `tritok check`, `tritok serve` and the models' own load. Standard library only."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tritok.check import findings
from tritok.check.files.folders import check_program_exists
from tritok.check.files.loading import check_loading
from tritok.check.files.parameters import check_arguments, check_required, check_values, count_ranks, parse, sources
from tritok.check.files.repository import (
    check_native_tensors,
    check_paths,
    check_plugins_agree,
    check_postprocessing_is_used,
    check_siblings,
    check_tensor_names,
    check_variables,
    check_wiring,
)
from tritok.check.files.tokenizer import check_tokenizer_fits, read_vocabulary
from tritok.check.findings import Finding, warning
from tritok.checkpoint.files import locate
from tritok.contract.releases import Runtime, count_gpus, image_with
from tritok.errors import TritokError
from tritok.repository.engine import Engine, read_engine
from tritok.repository.model_sets import USUAL
from tritok.repository.read import ModelFolder, engine_folder, pipelines, read_models, served_sets
from tritok.support.parsing import as_path, parse_boolean

log = logging.getLogger(__name__)

# How `serve` passes --skip-version-check on to the models. It works for a Triton started by hand too.
SKIP_VARIABLE = "TRITOK_SKIP_VERSION_CHECK"
OVERRIDDEN = "WARNING: the guard failed, and --skip-version-check overrides it. Expect crashes or wrong replies."


def skipped_by_environment() -> bool:
    return bool(parse_boolean(os.environ.get(SKIP_VARIABLE, "")))


class Guard:
    """Collects findings. `sizes` holds the tokenizers that the caller has loaded anyway."""

    def __init__(self, runtime: Runtime, gpus: int = 0, sizes: Mapping[str, int] | None = None) -> None:
        self.runtime = runtime
        self.findings: list[Finding] = list(findings.check_runtime(runtime))
        self.engines: dict[Path, Engine] = {}
        # The models that load an engine, and how many ranks each has.
        self.ranks: dict[str, int] = {}
        # Whether the repository was written with --skip-version-check.
        self.waived = False
        self._gpus = gpus
        self._sizes = dict(sizes or {})
        self._vocabularies: dict[str, dict[int, str]] = {}

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def add(self, found: Iterable[Finding]) -> None:
        self.findings = list(dict.fromkeys([*self.findings, *found]))

    def check_engine(self, folder: str, models: Iterable[str] = (), runs: bool = True) -> Engine | None:
        """Without `runs`, a stand-in takes the engine's place, so only its config matters."""
        try:
            engine = read_engine(Path(folder))
        except TritokError as error:
            self.add([findings.no_engine(str(error))])
            return None
        self.engines[engine.path] = engine
        self.add(findings.check_version(engine, self.runtime, required=runs))
        self.add(findings.check_batching(engine))
        if runs:
            self.add(findings.check_rank_files(engine, self.runtime))
            if (gpus := self._count_gpus()) is not None:
                self.add(findings.check_gpus(engine.ranks, engine.path, gpus, f"build it again with --tp {gpus}"))
        for model in models:
            if size := self._sizes.get(model) or max(self.vocabulary(model), default=-1) + 1:
                self.add(check_tokenizer_fits(engine, model, size))
        return engine

    def _count_gpus(self) -> int | None:
        """None in an MPI job, whose ranks may be on other machines."""
        if not self._gpus and {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"} & os.environ.keys():
            return None
        self._gpus = self._gpus or count_gpus()
        return self._gpus

    def vocabulary(self, model: str, level: str = "warning") -> dict[int, str]:
        """Empty, with a finding, if it cannot be read."""
        if model not in self._vocabularies:
            self._vocabularies[model] = {}
            needed, fix = "the checkpoint's tokenizer, to check its ids.", "Give a checkpoint folder on this machine."
            try:
                self._vocabularies[model] = read_vocabulary(locate(model))
            except ImportError:
                found = f"{model} is no folder, and this Python has no huggingface_hub to download it."
                self.add([warning("tokenizer-unreadable", found, needed, fix)])
            except TritokError as error:
                self.add([Finding("tokenizer-unreadable", str(error), needed, fix, level)])
        return self._vocabularies[model]

    def check_repository(self, repository: Path, only: Collection[str] = (), model: str = "") -> None:
        """`only` names the models that will be loaded. `model` is the checkpoint that it is meant for."""
        models, unreadable = read_models(repository, only)
        self.add(unreadable)
        if not models and not unreadable:
            found = f"{repository} is no model repository: no folder in it has a config.pbtxt."
            fix = "Write one with `tritok init MODEL -o DIR`."
            self.add([Finding("not-a-repository", found, "the folder that holds the models.", fix)])
        for entry in models.values():
            self.waived |= entry.is_on("skip_version_check")
            self.add(check_variables(entry, self._runs_engine(entry)))
            self.add(check_wiring(entry, models))
            self.add(check_siblings(entry, models))
            self.add(check_paths(entry))
            self.add(check_program_exists(entry))
            if entry.is_ours and entry.runs_tensorrt_llm and not entry.is_native:
                self.add(findings.check_llm_api(self.runtime))
            if "gpt_model_type" in entry.stored() or entry.is_native:
                self.add(check_values(str(entry.path), entry.stored()))
            self._check_llm_arguments(entry)
        for names in dict.fromkeys([USUAL, *served_sets(models)]):
            self.add(check_postprocessing_is_used(models, names))
            self.add(check_plugins_agree(models, names))
        for stages in pipelines(models):
            self._check_pipeline(stages, model)

    def check_loading(self, repository: Path) -> None:
        """What Triton itself would refuse. `serve` and the models leave that to Triton."""
        self.add(check_loading(repository, self._count_gpus))

    def _check_llm_arguments(self, model: ModelFolder) -> None:
        for where, text in sources(model):
            arguments = parse(where, text)
            if isinstance(arguments, Finding):
                self.add([arguments])
                continue
            self.add(check_arguments(where, arguments))
            ranks = count_ranks(arguments)
            if ranks > 1 and (gpus := self._count_gpus()) is not None:
                self.add(findings.check_gpus(ranks, where, gpus, "lower tensor_parallel_size and its like"))

    def _runs_engine(self, model: ModelFolder) -> bool:
        """NVIDIA's C++ backend does, and so does its Python one, which needs the runtime."""
        has_engine = "gpt_model_path" in model.config.parameters()
        return model.is_native or (
            model.is_engine_model and not model.is_ours and has_engine and self.runtime.installed
        )

    def _check_pipeline(self, stages: list[ModelFolder], model: str) -> None:
        # The C++ backend ignores its tokenizer_dir.
        named = {stage.name: stage.config.parameter("tokenizer_dir") for stage in stages if not stage.is_native}
        tokenizers = {stage: name for stage, name in {**named, "--model": model}.items() if name}
        first, *others = list(tokenizers.items()) or [("", "")]
        for stage, name in others:
            same = as_path(name).resolve() == as_path(first[1]).resolve()
            if not same and not (self.vocabulary(name) and self.vocabulary(name) == self.vocabulary(first[1])):
                found = f"Two stages use different tokenizers: {first[0]} has {first[1]}, and {stage} has {name}."
                fix = "Set tokenizer_dir to the same checkpoint in every config.pbtxt."
                self.add([Finding("tokenizers-differ", found, "one tokenizer, or ids turn into other text.", fix)])

        engine_models = [stage for stage in stages if stage.is_engine_model]
        for engine_model in engine_models or stages[:1]:
            runs, version = self._runs_engine(engine_model), self.runtime.version
            folder = engine_folder([engine_model, *(stage for stage in stages if not stage.is_engine_model)])
            if folder and (engine := self.check_engine(folder, tokenizers.values(), runs)):
                version = version or (engine.version if runs else None)
                if runs:
                    self.ranks[engine_model.name] = engine.ranks
                    self.add(_check_beams(engine_model, engine))
            elif engine_model.is_native and not folder and not engine_model.is_unfilled("gpt_model_path"):
                self.add([findings.no_engine(f"{engine_model.path} names no engine in gpt_model_path.")])
            if version and engine_model.is_engine_model and not engine_model.is_ours:
                self.add(check_tensor_names(engine_model, version))
            if engine_model.is_native:
                self.add(
                    check_required(str(engine_model.path), engine_model.stored(), version.release if version else None)
                )
                self.add(check_native_tensors(engine_model))

    def enforce(self, skip: bool, warnings: bool = True) -> None:
        """Logs the findings, and raises `TritokError` if one is an error and nothing overrides it."""
        for finding in self.findings:
            if warnings and finding.level == "warning":
                log.warning("warning: %s", finding)
        if not self.errors:
            return
        if not (skip or self.waived or skipped_by_environment()):
            lines = [*map(str, self.errors), "To go on regardless, pass --skip-version-check."]
            raise TritokError("\n  ".join(lines))
        log.warning(OVERRIDDEN)
        for finding in self.errors:
            log.warning("overridden: %s", finding)

    def as_json(self) -> dict[str, Any]:
        runtime = self.runtime
        return {
            "ok": not self.errors,
            "runtime": {
                "tensorrt_llm": runtime.version and str(runtime.version),
                "source": runtime.source or None,
                "tensorrt": runtime.tensorrt or None,
                "triton": runtime.triton or None,
                "image": runtime.image and runtime.image.tag,
            },
            "engines": [describe(engine) for engine in self.engines.values()],
            "findings": [finding.as_json() for finding in self.findings],
        }


def _check_beams(engine_model: ModelFolder, engine: Engine) -> Iterable[Finding]:
    width = engine_model.config.parameter("max_beam_width")
    if width.isdecimal() and int(width) > engine.max_beam_width:
        found, needed = (
            f"max_beam_width in {engine_model.path} is {width}.",
            f"at most {engine.max_beam_width}, as built.",
        )
        yield Finding("beam-width", found, needed, "Lower it, or build the engine again with --max-beam-width.")


def describe(engine: Engine) -> dict[str, Any]:
    image = image_with(engine.version)
    return {
        "path": str(engine.path),
        "version": engine.version and str(engine.version),
        "image": image and image.name,
        "ranks": engine.ranks,
        "vocab_size": engine.vocab_size,
        "max_batch_size": engine.max_batch_size,
        "max_beam_width": engine.max_beam_width,
        "max_input_tokens": engine.prompt_limit(),
        "max_sequence_tokens": engine.max_seq_len,
    }
