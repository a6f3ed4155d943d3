"""What can be wrong in a model repository, ours or NVIDIA's. Standard library only."""

from collections.abc import Iterator, Mapping

from tritok.check.findings import Finding, warning
from tritok.contract.releases import DISPUTED_NAMES, Version
from tritok.contract.tensors import ENGINE, ENGINE_INPUTS, NATIVE_INPUTS, OLD_NAMES
from tritok.repository import pbtxt
from tritok.repository.read import ModelFolder, ModelSet, set_of
from tritok.support.parsing import as_path, parse_strings

_RENAMED = OLD_NAMES | {old: new for new, old in OLD_NAMES.items()}
# Parameters that hold the user's own text, where `${...}` is no variable.
_USERS_TEXT = ("chat_template", "llm_args", "reply_format", "request_defaults")
_REWRITE = "Write the repository again with `tritok init`, or take NVIDIA's from /app/all_models in the serving image."

# They say which model answers.
_IDENTITY = ("tokenizer_dir", "gpt_model_path", "backend", "lora")
_FIX = "Write each model into the repository with `tritok init MODEL --name NAME`."


def check_variables(model: ModelFolder, runs_engine: bool) -> Iterator[Finding]:
    """A `${...}` breaks the parse outside quotes. Inside, it breaks only what has no default."""
    parameters = {id(value): key for key, value in model.config.parameters().items()}
    required = {"tokenizer_dir"}
    if runs_engine and not model.is_ours:
        required = {"gpt_model_path", "gpt_model_type"}
    elif model.is_engine_model and not model.is_ours:
        required = set()
    harmless = []
    for value in model.config.values():
        key = parameters.get(id(value))
        if key in _USERS_TEXT:
            continue
        for variable in pbtxt.VARIABLE.findall(value.text):
            if value.quoted and key and key not in required:
                harmless.append(f"{variable} (line {value.line})")
            else:
                yield Finding(
                    "unfilled-variable",
                    f"{model.path}:{value.line} still holds {variable}.",
                    f"a value for {key or variable[2:-1]}; the model cannot load without it.",
                    f"Edit line {value.line}, or pass {variable[2:-1]}:VALUE to NVIDIA's fill_template.py.",
                )
    if harmless:
        found = f"{model.path} still holds {', '.join(harmless)}."
        yield warning("unfilled-optional", found, "nothing; the defaults apply.", "Fill in those that you want to set.")


def check_tensor_names(model: ModelFolder, version: Version) -> Iterator[Finding]:
    """NVIDIA's backend ignores a name that it does not know, so a seed would be dropped without a word."""
    known = {t.name: t for t in NATIVE_INPUTS}
    for entry in model.config.messages("input"):
        name = entry.value("name")
        if not (tensor := known.get(name.text)):
            continue
        where = f"{model.path}:{name.line} declares {name.text}"
        if version.release == DISPUTED_NAMES and name.text in OLD_NAMES:
            if _RENAMED[name.text] not in model.input_names():
                yield warning(
                    "tensor-from-other-release",
                    f"{where}. NVIDIA's sources disagree on whether {version} reads that or {_RENAMED[name.text]}.",
                    f"the name that your image reads: {name.text}, or the name {_RENAMED[name.text]}.",
                    "Run `tritok check --url` on the server, which tries whether a seed has an effect.",
                )
        elif not tensor.since <= version.release <= tensor.until:
            # A preview may come from before its release's changes.
            early = version.is_preview and version.release == (tensor.until[0], tensor.until[1] + 1)
            yield Finding(
                "tensor-from-other-release",
                f"{where}, a tensor of another release, which TensorRT-LLM {version} would silently ignore.",
                f"the name {_RENAMED[name.text]}." if name.text in _RENAMED else f"the config of {version}.",
                _REWRITE,
                "warning" if early else "error",
            )
        elif (entry.text("data_type"), tensor.type) == ("TYPE_UINT32", "INT32"):
            found = f"{where} as TYPE_UINT32, as releases before 0.7 did."
            yield Finding("tensor-from-other-release", found, f"TYPE_INT32, for {version}.", _REWRITE)


def check_native_tensors(model: ModelFolder) -> Iterator[Finding]:
    """Triton loads NVIDIA's backend with any tensors. The backend needs some, and reads each as its own type."""
    inputs, outputs = model.tensors("input"), model.tensors("output")
    missing = [name for name in ("input_ids", "input_lengths", "request_output_len") if name not in inputs]
    missing += [name for name in ("output_ids", "sequence_length") if name not in outputs]
    for name in missing:
        found = f"{model.path} does not declare the tensor {name}, so the backend fails requests."
        yield Finding("tensor-missing", found, f"{name}, as TYPE_INT32.", f"Declare it. Or: {_REWRITE}")
    for tensor in ENGINE_INPUTS:
        declared = inputs.get(tensor.name, pbtxt.Block()).text("data_type")
        # FP16 stands for the engine's own type, and UINT32 has a finding of its own.
        if tensor.type == "FP16" or declared in (f"TYPE_{tensor.type}", "TYPE_UINT32"):
            continue
        if declared.startswith("TYPE_"):
            found = f"{model.path}:{inputs[tensor.name].line} declares {tensor.name} as {declared}."
            yield Finding("tensor-type", found, f"TYPE_{tensor.type}, as the backend reads it.", "Correct data_type.")


def check_wiring(ensemble: ModelFolder, models: dict[str, ModelFolder]) -> Iterator[Finding]:
    for step in ensemble.steps():
        if not (model := models.get(step.text("model_name"))):
            continue
        for side in ("input", "output"):
            declared = {entry.text("name") for entry in model.config.messages(side)}
            # A model that declares none gets them from its own code.
            if not declared and model.completes_its_config():
                continue
            for entry in step.messages(f"{side}_map"):
                key = entry.value("key")
                if key.text not in declared:
                    twin = _RENAMED.get(key.text)
                    yield Finding(
                        "tensor-from-other-release",
                        f"{ensemble.path}:{key.line} maps {key.text}, which is no {side} of {model.name}"
                        + (f"; that has {twin}." if twin in declared else "."),
                        f"configs of one release for {ensemble.name} and {model.name}.",
                        f"Correct the name, or declare it in {model.path}. Or: {_REWRITE}",
                    )


def check_paths(model: ModelFolder) -> Iterator[Finding]:
    info = model.config.parameter("xgrammar_tokenizer_info_path")
    if model.is_native and info and model.config.parameter("guided_decoding_backend") and not as_path(info).is_file():
        yield Finding(
            "file-missing",
            f"xgrammar_tokenizer_info_path in {model.path} is {info}, which does not exist.",
            "the vocabulary file for guided decoding.",
            "If the repository was moved, correct that path, or run `tritok init` where it is served.",
        )
    for plugin in parse_strings(model.config.parameter("plugin")) or ():
        if model.is_ours and as_path(plugin).is_absolute() and not as_path(plugin).is_file():
            yield Finding(
                "file-missing",
                f"The repository names the plugin {plugin}, which does not exist.",
                "the plugin's file at that path, wherever the repository is served.",
                "Put it there, or run `tritok init --plugin` where it is served.",
            )
    for key in ("tokenizer_dir", "gpt_model_path"):
        if (text := model.config.parameter(key)) and not as_path(text).is_absolute() and as_path(text).is_dir():
            found = f"{key} in {model.path} is the relative path {text}."
            yield warning("relative-path", found, "a path that holds wherever Triton starts.", "Make it absolute.")


def check_postprocessing_is_used(models: dict[str, ModelFolder], names: ModelSet) -> Iterator[Finding]:
    """The default `ensemble` reads replies in its own process, since `postprocessing` cannot stream."""
    ensemble, last = models.get(names.ensemble), models.get(names.postprocessing)
    if not ensemble or not last or not ensemble.imports_our_adapter() or ensemble.steps():
        return
    # A set that has no postprocessing of its own borrows another's, which has that set's parameters.
    if set_of(last.name, models).ensemble != ensemble.name:
        return
    changed = []
    if not last.runs_our_adapter_unchanged():
        changed.append("its code")
    first = models.get(names.preprocessing, ensemble)
    for key in last.stored():
        value = last.config.parameter(key)
        # Tokenizers that differ have a finding of their own, and a format is no edit.
        if key in ("tokenizer_dir", "tritok_format"):
            continue
        if value and value not in (ensemble.stored().get(key), first.stored().get(key)):
            changed.append(f"the parameter {key}")
    if changed:
        yield Finding(
            "postprocessing-ignored",
            f"{last.path.parent} has been edited ({', '.join(changed)}), but ensemble and the gateway do not call it, "
            "so the edit does not reach their replies.",
            "an edit where every reply passes.",
            "Move it to a reply_filter, and pass that to `tritok init` with --plugin; give a setting as its flag.",
        )


def check_plugins_agree(models: dict[str, ModelFolder], names: ModelSet) -> Iterator[Finding]:
    """Each model loads the plugins for itself, so one that only some of them name would run on only some requests."""
    in_set = [models[name] for name in names.by_role.values() if name in models]
    ours = [model for model in in_set if model.is_ours and not model.is_engine_model]
    if len({model.config.parameter("plugin") for model in ours}) > 1:
        yield Finding(
            "plugins-differ",
            f"The parameter plugin is not the same in {', '.join(model.name for model in ours)}.",
            "the same plugins in each, or some requests and replies pass them by.",
            "Write the repository again with `tritok init --plugin`.",
        )


def check_siblings(ensemble: ModelFolder, models: Mapping[str, ModelFolder]) -> Iterator[Finding]:
    """For one of tritok's ensembles that does not have its usual name."""
    names = set_of(ensemble.name, models)
    if not ensemble.is_our_ensemble or not names.label:
        return
    for step in ensemble.steps():
        called = step.text("model_name")
        own = names.by_role.get(called, called)
        if own != called:
            found = f"{ensemble.name} has a step that calls {called}, although the repository has {own}."
            yield Finding("sibling-of-another-model", found, f"model_name {own} in that step.", _FIX)
    if ensemble.steps():
        return
    for name in (names.preprocessing, names.engine):
        needed = f"models that are named as {ensemble.name} is, such as NAME_ensemble and NAME_{ENGINE}."
        if name in models and (key := _difference(ensemble, models[name])):
            found = f"{ensemble.name} would call {name}, which has another {key}."
            yield Finding("sibling-of-another-model", found, needed, _FIX)


def _difference(ensemble: ModelFolder, sibling: ModelFolder) -> str:
    for key in _IDENTITY:
        own, other = ensemble.config.parameter(key), sibling.config.parameter(key)
        # NVIDIA's backend has only some of these.
        is_comparable = sibling.is_ours or (own and other and not sibling.is_unfilled(key))
        if is_comparable and own != other:
            return key
    return ""
