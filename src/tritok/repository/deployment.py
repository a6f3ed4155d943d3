"""Joins settings, checkpoint and engine into the repository that `init` and `serve` write."""

import json
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tritok.check import findings
from tritok.check.files.family import check_family, transformers_loads, where_to_get
from tritok.check.files.guard import Guard, skipped_by_environment
from tritok.check.files.parameters import read_engine_parameters, unknown_parameters
from tritok.checkpoint.adapters import read_adapters
from tritok.checkpoint.files import Folder, check_weights, locate
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes, byte_level_bytes
from tritok.contract import abilities
from tritok.contract.backends import LLMAPI, REMOTE, TENSORRTLLM, TRANSFORMERS, Backend, Release, tensorrt_llm_folder
from tritok.contract.llm_families import llm_family
from tritok.contract.releases import DISPUTED_NAMES, NEWEST_IMAGE, VERSION_VARIABLE, Runtime, Version, find_runtime
from tritok.contract.tensors import NATIVE_INPUTS, NATIVE_OUTPUTS, OLD_NAMES, Tensor
from tritok.engines.llmapi.arguments import contradicted_arguments, llm_arguments, with_limits
from tritok.engines.remote import engine_address
from tritok.errors import TritokError
from tritok.plugins import load_plugins
from tritok.preprocessing.engine import engine_capacity
from tritok.preprocessing.length import Capacity
from tritok.preprocessing.pipeline import Preprocessor
from tritok.repository.engine import Engine, read_engine
from tritok.repository.read import USUAL, ModelSet, stages_with
from tritok.repository.writer import TOKENIZER_INFO, EngineModel, repository_files
from tritok.serving.offload.preparer import warn_if_media_is_refused
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Triton fails by itself on a config that it cannot parse, and may not have been asked to load that model.
_NOT_AT_LOAD = ("unfilled-variable", "config-unreadable", "not-a-repository")

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}


def check_at_load(settings: Settings, repository: Path, model: str, checkpoint: Checkpoint) -> None:
    """What each model checks when Triton loads it. Raises `TritokError`.

    `settings.runtime_version` says only what the repository was written for, so it is no evidence here.
    """
    runtime = find_runtime(os.environ.get(VERSION_VARIABLE, ""))
    guard = Guard(runtime, sizes={settings.model: checkpoint.tokenizer.size})
    stages = stages_with(repository, settings.model, settings.engine)
    guard.check_repository(repository, {model, *(stage.name for stage in stages)})
    if settings.engine and not guard.engines:
        guard.check_engine(settings.engine, [settings.model], runs=False)
    for finding in guard.findings:
        if finding.code == "unfilled-optional" and finding.found.startswith(f"{repository / model}/"):
            log.warning("warning: %s", finding)
    guard.findings = [finding for finding in guard.findings if finding.code not in _NOT_AT_LOAD]
    guard.enforce(settings.skip_version_check, warnings=False)


def resolve(settings: Settings, serving: bool) -> Settings:
    """Settles `auto`, and makes paths absolute. For `serving`, it also downloads and checks what will run."""
    backend = _backend_for(settings)
    settings = replace(settings, backend=backend.name)
    _check_backend(settings, serving)
    # Before any download.
    plugins = load_plugins(settings.plugin)
    read_engine_parameters(settings.engine_param)
    read_adapters(settings.lora)
    if settings.engine:
        engine_capacity(settings)
        settings = replace(settings, engine=str(read_engine(Path(settings.engine)).path))
        if serving and not settings.skip_version_check:
            # The whole guard follows, on the repository.
            guard = Guard(find_runtime(settings.runtime_version))
            guard.check_engine(settings.engine, runs=backend.is_native)
            guard.enforce(skip=False, warnings=False)
    if backend.uses_llm_api:
        _check_family(settings, serving)
    folder = locate(settings.model, weights=serving and backend.needs_weights, progress=True)
    if serving or Path(settings.model).expanduser().is_dir():
        settings = replace(settings, model=str(folder))
    checkpoint = Checkpoint.load(replace(settings, model=str(folder)))
    if backend.uses_llm_api:
        settings = with_limits(settings, checkpoint)
        llm_arguments(settings, checkpoint)
        if needed := contradicted_arguments(settings, checkpoint):
            log.warning("warning: This model may not load, since --llm-args overrides its %s.", json.dumps(needed))
    Capacity.resolve(checkpoint, settings, engine_capacity(settings))
    if settings.request_defaults:
        # It checks them against the checkpoint and the engine.
        Preprocessor(replace(settings, model=str(folder)), plugins)
    # LLM reads more formats of weights than tritok knows.
    if serving and backend.needs_weights and not backend.uses_llm_api:
        check_weights(folder)
    warn_if_media_is_refused(checkpoint, replace(settings, model=str(folder)))
    return settings


def _backend_for(settings: Settings) -> Backend:
    """`auto` passes over LLM for a family that only transformers can load here, unless an option asks for LLM."""
    backend = settings.backend_row
    if settings.backend == "auto" and settings.engine_url:
        return REMOTE
    if settings.backend != "auto" or not backend.uses_llm_api or settings.llm_args:
        return backend
    folder = Folder(locate(settings.model, progress=True))
    finding = next(check_family(folder, find_runtime(settings.runtime_version)), None)
    if not finding or not transformers_loads(folder, settings.trust_remote_code):
        return backend
    line = f"{finding.found} So the slower {TRANSFORMERS.name} backend runs it."
    if (first := llm_family(folder.config).loads) != abilities.NEVER:
        line += f" For TensorRT-LLM, serve it {where_to_get(first)}."
    log.warning("warning: %s", line)
    return TRANSFORMERS


def _check_family(settings: Settings, serving: bool) -> None:
    """`init` may be writing for another machine, so it only warns."""
    locate(settings.model, progress=True)
    guard = Guard(find_runtime(settings.runtime_version))
    guard.check_family(settings.model, settings.lora)
    if serving and not settings.skip_version_check:
        guard.enforce(skip=False, warnings=False)
    # The guard of the written repository reports on a checkpoint that is a folder.
    elif not serving and not Path(settings.model).expanduser().is_dir():
        for finding in guard.findings:
            log.warning("warning: %s", finding)


def _check_backend(settings: Settings, serving: bool) -> None:
    backend = settings.backend_row
    find_runtime(settings.runtime_version)
    if backend.is_native and not settings.engine:
        raise TritokError(f"The {backend.name} backend needs --engine DIR. Build an engine with scripts/build_engine.")
    if backend.uses_llm_api and settings.engine:
        raise TritokError(
            f"The {backend.name} backend loads the checkpoint, not an engine. Leave out --engine or --backend."
        )
    if backend.is_remote:
        engine_address(settings.engine_url)
        if settings.engine:
            raise TritokError(f"The {backend.name} backend loads no engine. Leave out --engine or --engine-url.")
    elif settings.engine_url:
        raise TritokError(f"--engine-url is for --backend {REMOTE.name}, and the backend is {backend.name}.")
    if settings.llm_args and not backend.uses_llm_api:
        raise TritokError(f"--llm-args is for --backend {LLMAPI.name}, and the backend is {backend.name}.")
    if settings.engine_param and not backend.is_native:
        raise TritokError(f"--engine-param is for --backend {TENSORRTLLM.name}, and the backend is {backend.name}.")
    if not serving:
        return
    if backend.uses_llm_api and not tensorrt_llm_folder():
        raise TritokError(
            f"The {backend.name} backend needs TensorRT-LLM (tensorrt_llm) 1.0 or later. Serve in {NEWEST_IMAGE.name}, "
            "or install tritok's `llmapi` extra."
        )
    if not all(map(find_spec, backend.needs_packages)):
        needed = " and ".join(backend.needs_packages)
        raise TritokError(f"The {backend.name} backend needs {needed}. Install tritok's `{backend.extra}` extra.")


def deployment_files(settings: Settings, target: Path, names: ModelSet = USUAL) -> dict[str, str]:
    """The repository for resolved settings, to be written to `target`."""
    if settings.backend_row.is_native:
        return native_files(settings, target, names)
    return repository_files(settings, names=names)


def version_to_write_for(settings: Settings, engine: Engine) -> Version:
    """The runtime that is named or installed; without one, the engine's own."""
    version = find_runtime(settings.runtime_version).version or engine.version
    if not version:
        raise TritokError(str(next(findings.check_version(engine, Runtime(), required=False))))
    # The first previews of 1.3 still ran engines.
    forced = (settings.skip_version_check or skipped_by_environment()) and version.release >= abilities.OLDEST
    if (finding := findings.unsupported_release(version, engine)) and not forced:
        raise TritokError(str(finding))
    return version


def native_files(settings: Settings, target: Path, names: ModelSet = USUAL) -> dict[str, str]:
    engine = read_engine(Path(settings.engine))
    release = version_to_write_for(settings, engine).release
    parameters = _parameters(engine) | _operators_parameters(settings, release)
    inputs = _tensors(NATIVE_INPUTS, engine, release)
    if find_runtime(settings.runtime_version).release == DISPUTED_NAMES:
        # The backend passes over the two names that it does not read.
        inputs += [tensor for tensor in NATIVE_INPUTS if tensor.name in OLD_NAMES]
    if settings.lora:
        _check_adapters(settings, engine)
    files = {}
    if release >= abilities.first_on_engines("guided_decoding_guide"):
        # The backend fails to load unless all three are there, be they empty.
        parameters |= {
            "tokenizer_dir": settings.model,
            "guided_decoding_backend": "",
            "xgrammar_tokenizer_info_path": "",
        }
        if info := _tokenizer_info(Checkpoint.load(settings), engine):
            path = f"{names.engine}/{TOKENIZER_INFO}"
            files[path] = info
            parameters["guided_decoding_backend"] = "xgrammar"
            parameters["xgrammar_tokenizer_info_path"] = str(target.absolute() / path)
        else:
            inputs = [tensor for tensor in inputs if not tensor.name.startswith("guided_")]
    outputs = _tensors(NATIVE_OUTPUTS, engine, release)
    engine_model = EngineModel(inputs, outputs, parameters, TENSORRTLLM.name, engine.max_batch_size)
    return repository_files(settings, engine_model, names) | files


def _parameters(engine: Engine) -> dict[str, str]:
    parameters = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": str(engine.path),
        "max_beam_width": str(engine.max_beam_width),
        # Before 0.14, a request cannot ask for this.
        "exclude_input_in_output": "true",
        "enable_chunked_context": "false",
        # By default they are relative to the top_k likeliest tokens, and so all 0 in a greedy reply.
        "normalize_log_probs": "false",
        # With reuse, the backend refuses a prompt table that comes without prompt_table_extra_id.
        "enable_kv_cache_reuse": str(engine.paged_context_fmha and not engine.prompt_table_rows).lower(),
        "FORCE_CPU_ONLY_INPUT_TENSORS": "no",
    }
    if engine.max_encoder_input_len:
        encoder = engine.path.parent / "encoder"
        if not (encoder / "config.json").exists():
            raise TritokError(f"{engine.path} is the decoder of an encoder-decoder. Put its encoder in {encoder}.")
        parameters |= {
            "encoder_model_path": str(encoder),
            "cross_kv_cache_fraction": "0.5",
            "enable_kv_cache_reuse": "false",
        }
    return parameters


def _operators_parameters(settings: Settings, release: Release) -> dict[str, str]:
    parameters = read_engine_parameters(settings.engine_param)
    for key in unknown_parameters(parameters, release):
        log.warning("warning: tritok does not know the --engine-param %s. If the backend does not, it is ignored.", key)
    return parameters


def _check_adapters(settings: Settings, engine: Engine) -> None:
    if not settings.streaming:
        raise TritokError(
            "--lora on an engine cannot be used with --no-streaming: a true ensemble cannot send an adapter again "
            "once the engine has dropped it. Leave one of the two out."
        )
    base = Folder(locate(settings.model))
    for adapter in read_adapters(settings.lora).values():
        modules = adapter.modules_for_tensorrt_llm(base)
        names, rank = {module.name for module in modules}, max(module.rank for module in modules)
        if not names <= set(engine.lora_modules) or rank > engine.max_lora_rank:
            targets = " ".join(sorted(names.union(engine.lora_modules)))
            raise TritokError(
                f"{engine.path} was not built for the adapter {adapter.name}. Build it with: trtllm-build "
                f"--lora_plugin auto --lora_target_modules {targets} "
                f"--max_lora_rank {max(rank, engine.max_lora_rank)}"
            )


def _tensors(table: Iterable[Tensor], engine: Engine, release: Release) -> list[Tensor]:
    """The release's tensors, in the types that it takes from the engine."""
    types = {}
    if release >= (0, 17):
        logits = _TYPES.get(engine.logits_dtype, "FP32")
        types = dict.fromkeys(("context_logits", "generation_logits", "draft_logits"), logits)
    if engine.lora_modules:
        # The engine takes them only in the model's own type.
        types["lora_weights"] = _TYPES.get(engine.dtype, "FP16")
    if release >= (1, 0) and engine.prompt_table_rows:
        types["prompt_embedding_table"] = _TYPES.get(engine.dtype, "FP16")
    return [
        replace(t, type=types.get(t.name, t.type), required=t.required and (t.name != "input_ids" or release < (0, 15)))
        for t in table
        if t.since <= release <= t.until
    ]


def _tokenizer_info(checkpoint: Checkpoint, engine: Engine) -> str:
    """The vocabulary for xgrammar; empty if its tokens are not plain bytes.

    Any vocabulary is written as a byte-level one. xgrammar reads nothing else from `tokenizer_str`, and never
    lets a guide choose an empty token.
    """
    table = checkpoint.tokenizer.detokenizer
    if not isinstance(table, TokenBytes):
        return ""
    letters = {ord(byte): code for code in range(0x21, 0x144) if len(byte := byte_level_bytes(chr(code))) == 1}
    tokens = [
        "" if token in table.special else table[token].decode("latin-1").translate(letters)
        for token in range(min(checkpoint.tokenizer.size, engine.vocab_size))
    ]
    info = {
        "encoded_vocab": tokens,
        "tokenizer_str": json.dumps({"decoder": {"type": "ByteLevel"}}),
        "stop_token_ids": checkpoint.stop_ids,
    }
    return json.dumps(info)
