"""Whether Triton would load a repository, by Triton's own rules. Standard library only; no model's code is run."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tritok.check.files import config, ensemble, folders
from tritok.check.files.config import check_fields, warn_if_unavailable
from tritok.check.files.tokenizer import read_vocabulary
from tritok.check.findings import Finding
from tritok.checkpoint.files import check_weights
from tritok.errors import TritokError
from tritok.repository.model_sets import set_of
from tritok.repository.pbtxt import VARIABLE
from tritok.repository.read import ModelFolder, read_models
from tritok.settings import Settings
from tritok.support.parsing import as_path

_NEEDED = "the checkpoint's folder at that path, wherever the repository is served."


def check_loading(repository: Path, count_gpus: Callable[[], int | None]) -> Iterator[Finding]:
    """Leaves out what `Guard.check_repository` finds, such as a config that does not parse."""
    models, unreadable = read_models(repository)
    if not models and not unreadable:
        return
    yield from folders.check_strays(repository)
    yield from warn_if_unavailable()
    # A config that Triton cannot read says nothing reliable about the rest.
    readable = {}
    for name, model in models.items():
        if _has_bare_variable(model):
            continue
        errors = list(folders.check_encoding(model)) or list(check_fields(model))
        yield from errors
        if not errors:
            readable[name] = model
    for model in readable.values():
        yield from folders.check_model(model)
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
