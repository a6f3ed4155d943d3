"""The guard: one verdict for `tritok check`, `tritok serve` and the models' own load. Standard library only."""

import contextlib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tritok.check import findings
from tritok.check.files import config, ensemble, family
from tritok.check.files import repository as rules
from tritok.check.files.config import (
    check_encoding,
    check_fields,
    check_model,
    check_program_exists,
    check_strays,
    warn_if_unavailable,
)
from tritok.check.files.parameters import check_arguments, check_required, check_values, count_ranks, parse, sources
from tritok.check.files.tokenizer import check_tokenizer_fits, read_vocabulary
from tritok.check.findings import Finding, warning
from tritok.checkpoint.adapters import read_adapters
from tritok.checkpoint.files import Folder, check_weights, locate
from tritok.contract.releases import NEWEST_IMAGE, Runtime, count_gpus, image_with
from tritok.errors import TritokError
from tritok.repository.engine import Engine, read_engine
from tritok.repository.pbtxt import VARIABLE
from tritok.repository.read import USUAL, ModelFolder, engine_folder, pipelines, read_models, served_sets, set_of
from tritok.settings import Settings
from tritok.support.parsing import as_path, parse_boolean, parse_strings

_NEEDED = "the checkpoint's folder at that path, wherever the repository is served."

log = logging.getLogger(__name__)

# How `serve` passes --skip-version-check on to the models. It works for a Triton started by hand too.
SKIP_VARIABLE = "TRITOK_SKIP_VERSION_CHECK"
OVERRIDDEN = "WARNING: the guard failed, and --skip-version-check overrides it. Expect crashes or wrong replies."


def check_loading(repository: Path, count_gpus: Callable[[], int | None]) -> Iterator[Finding]:
    """Leaves out what `Guard.check_repository` finds, such as a config that does not parse."""
    models, unreadable = read_models(repository)
    if not models and not unreadable:
        return
    yield from check_strays(repository)
    yield from warn_if_unavailable()
    # A config that Triton cannot read says nothing reliable about the rest.
    readable = {}
    for name, model in models.items():
        if _has_bare_variable(model):
            continue
        errors = list(check_encoding(model)) or list(check_fields(model))
        yield from errors
        if not errors:
            readable[name] = model
    for model in readable.values():
        yield from check_model(model)
        yield from config.check_config(model, count_gpus)
        if model.config.has("ensemble_scheduling"):
            yield from ensemble.check_ensemble(model, readable)
    yield from check_stages(readable)


def _has_bare_variable(model: ModelFolder) -> bool:
    return any(VARIABLE.search(value.text) and not value.quoted for value in model.config.values())


def check_stages(models: Mapping[str, ModelFolder]) -> Iterator[Finding]:
    # The stages of one pipeline read the same files, so each checkpoint is read once.
    read: set[tuple[str, bool, str]] = set()
    for model in models.values():
        is_ours = model.imports_our_adapter() and model.config.text("backend") in ("python", "")
        if not is_ours and not {"QUERY", "TOKENS_BATCH"} & model.input_names():
            continue
        settings = None
        if is_ours and not model.is_unfilled("tokenizer_dir"):
            try:
                settings = Settings.from_parameters(model.stored())
            except TritokError as error:
                needed = "parameters as `tritok init` writes them."
                yield Finding("parameter-invalid", f"{model.path}: {error}", needed, "Correct it, or run that again.")
                continue
            yield from _check_siblings(model)
            yield from _check_weights(model, settings)
        name = model.config.parameter("tokenizer_dir")
        key = (name, is_ours, model.stored().get("chat_template", ""))
        if name and key not in read:
            read.add(key)
            yield from _check_checkpoint(model, name, settings)


def _check_siblings(model: ModelFolder) -> Iterator[Finding]:
    """Our default `ensemble` has no steps for Triton to check."""
    if not model.is_our_ensemble:
        return
    existing = [folder.name for folder in model.path.parent.parent.iterdir() if folder.is_dir()]
    names = set_of(model.name, existing)
    for name in (names.preprocessing, names.engine):
        if name not in existing:
            found = f"{model.name} calls {name}, which is not in the repository, so it can answer no request."
            fix = "Put it back, or write the repository again with `tritok init --force`."
            yield Finding("step-without-model", found, f"the model {name}.", fix)


def _check_weights(model: ModelFolder, settings: Settings) -> Iterator[Finding]:
    folder, backend = as_path(settings.model), settings.backend_row
    # LLM reads more formats of weights than tritok knows.
    if "input_ids" in model.input_names() and backend.needs_weights and not backend.uses_llm_api and folder.is_dir():
        try:
            check_weights(folder)
        except TritokError as error:
            needed = f"the model's weights, for the backend {backend.name}."
            yield Finding("weights-unreadable", str(error), needed, "Give a whole checkpoint.")


def _check_checkpoint(model: ModelFolder, name: str, settings: Settings | None) -> Iterator[Finding]:
    folder = as_path(name)
    if not folder.is_dir():
        # Any other name may be a Hugging Face id.
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            found = f"tokenizer_dir in {model.path} is {name}, which is no folder."
            yield Finding("file-missing", found, _NEEDED, "Correct the path, or run the check where it is served.")
        return
    # NVIDIA's stages run the checkpoint's own code, which may read files that tritok does not know.
    if (settings is None or settings.trust_remote_code) and any(folder.glob("*.py")):
        return
    try:
        _read(folder, settings)
    except TritokError as error:
        yield Finding("tokenizer-unreadable", f"{model.name} cannot load. {error}", _NEEDED, "Give a whole checkpoint.")


def _read(folder: Path, settings: Settings | None) -> None:
    """As far as this Python can. Raises `TritokError`."""
    try:
        from tritok.checkpoint.model import Checkpoint
    except ImportError:
        settings = None
    if settings is None:
        read_vocabulary(folder)
    else:
        Checkpoint.load(settings)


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

    def check_family(self, model: str, lora: Iterable[str] = (), may_fall_back: bool = False) -> None:
        """Whether `LLM` loads this checkpoint, and applies these adapters to it. It downloads no weights."""
        # Other checks report files that cannot be read.
        with contextlib.suppress(ImportError, TritokError):
            folder, version = Folder(locate(model)), self.runtime.version or NEWEST_IMAGE.version
            self.add(family.check_family(folder, self.runtime, may_fall_back))
            self.add(family.check_adapters(folder, read_adapters(lora).values(), version))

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
            self.add(rules.check_variables(entry, self._runs_engine(entry)))
            self.add(rules.check_wiring(entry, models))
            self.add(rules.check_siblings(entry, models))
            self.add(rules.check_paths(entry))
            self.add(check_program_exists(entry))
            if entry.is_ours and entry.runs_tensorrt_llm and not entry.is_native:
                self.add(findings.check_llm_api(self.runtime))
                if as_path(folder := entry.config.parameter("tokenizer_dir")).is_dir():
                    self.check_family(folder, parse_strings(entry.config.parameter("lora")) or ())
            if "gpt_model_type" in entry.stored() or entry.is_native:
                self.add(check_values(str(entry.path), entry.stored()))
            self._check_llm_arguments(entry)
        for names in dict.fromkeys([USUAL, *served_sets(models)]):
            self.add(rules.check_postprocessing_is_used(models, names))
            self.add(rules.check_plugins_agree(models, names))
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

        runners = [stage for stage in stages if stage.is_engine_model]
        for runner in runners or stages[:1]:
            runs, version = self._runs_engine(runner), self.runtime.version
            folder = engine_folder([runner, *(stage for stage in stages if not stage.is_engine_model)])
            if folder and (engine := self.check_engine(folder, tokenizers.values(), runs)):
                version = version or (engine.version if runs else None)
                if runs:
                    self.ranks[runner.name] = engine.ranks
                    self.add(_check_beams(runner, engine))
            elif runner.is_native and not folder and not runner.is_unfilled("gpt_model_path"):
                self.add([findings.no_engine(f"{runner.path} names no engine in gpt_model_path.")])
            if version and runner.is_engine_model and not runner.is_ours:
                self.add(rules.check_tensor_names(runner, version))
            if runner.is_native:
                self.add(check_required(str(runner.path), runner.stored(), version.release if version else None))
                self.add(rules.check_native_tensors(runner))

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


def _check_beams(model: ModelFolder, engine: Engine) -> Iterable[Finding]:
    width = model.config.parameter("max_beam_width")
    if width.isdecimal() and int(width) > engine.max_beam_width:
        found, needed = f"max_beam_width in {model.path} is {width}.", f"at most {engine.max_beam_width}, as built."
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
