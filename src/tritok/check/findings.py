"""What can be wrong between an engine, a runtime and a tokenizer."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from tritok.contract import abilities, releases
from tritok.contract.releases import NEWEST_IMAGE, Runtime, Version, image_with
from tritok.repository.engine import Engine

REBUILD = "build the engine again in the image that serves it (scripts/build_engine)"


@dataclass(frozen=True)
class Finding:
    code: str
    found: str
    needed: str
    fix: str
    level: str = "error"
    # The evidence, where there is some: a request to a running server, and its answer or a line of a log.
    sent: str = ""
    received: str = ""

    def as_json(self) -> dict[str, str]:
        return {key: value for key, value in asdict(self).items() if value}

    def __str__(self) -> str:
        return f"{self.found} Needed: {self.needed} Fix: {self.fix}"


def warning(code: str, found: str, needed: str, fix: str) -> Finding:
    return Finding(code, found, needed, fix, "warning")


def no_engine(reason: str) -> Finding:
    return Finding(
        "not-an-engine",
        reason,
        "a folder with an engine's config.json and rank0.engine.",
        "Give the folder that trtllm-build wrote, or build one with scripts/build_engine.",
    )


def _serve_or_rebuild(engine: Engine) -> str:
    image = image_with(engine.version)
    if image and image.version.release >= abilities.OLDEST:
        return f"Serve it in {image.name}, or {REBUILD}."
    if image:
        return f"Its own image, {image.name}, is too old for tritok, so {REBUILD}."
    return f"No NVIDIA image is known to hold {engine.version or 'its version'}, so {REBUILD}."


def unsupported_release(version: Version, engine: Engine) -> Finding | None:
    """Why the `tensorrtllm` backend cannot be used on this version."""
    if version.release < abilities.OLDEST:
        return Finding(
            "release-too-old",
            f"TensorRT-LLM {version} is older than tritok supports.",
            "0.12 to 1.2.1.",
            f"Move to {NEWEST_IMAGE.name}, and {REBUILD}.",
        )
    if version.release > abilities.LAST_WITH_ENGINES:
        fix = f"Build and serve one in {NEWEST_IMAGE.name}."
        if image := image_with(engine.version):
            fix = f"Serve this one in {image.name}."
        return Finding(
            "engines-removed",
            f"TensorRT-LLM {version} runs no engines: 1.3 removed them. {engine.path} is an engine of "
            f"{engine.version or 'an unknown version'}.",
            "TensorRT-LLM 1.2.1 or older for an engine.",
            f"{fix} That image also serves the checkpoint itself, with --backend llmapi and no --engine.",
        )
    return None


def check_runtime(runtime: Runtime) -> Iterator[Finding]:
    image = runtime.image
    if not image or not runtime.version:
        return
    other = releases.DISPUTED.get(image.tag)
    if runtime.installed and runtime.version not in (image.version, Version.parse(other)):
        yield warning(
            "wheel-differs-from-image",
            f"TensorRT-LLM {runtime.version} is installed, but the image {image.tag} came with {image.version}.",
            "the image's own package, since pip does not replace Triton's tensorrtllm backend.",
            "For engines, use an image that comes with the version you want.",
        )
    elif other and not runtime.installed:
        yield warning(
            "image-disputed",
            f"NVIDIA lists {image.version} for the image {image.tag}, but its Dockerfile installs {other}.",
            "the version that is really there.",
            "Run the check inside the image.",
        )


def check_version(engine: Engine, runtime: Runtime, required: bool) -> Iterator[Finding]:
    """Without `required`, a missing runtime only warns: something else stands in for the engine."""
    if not engine.version:
        yield Finding(
            "engine-version-unknown",
            f"{engine.path} is a legacy engine: its config.json has no version, so its TensorRT-LLM is unknown.",
            f"an engine built by the runtime's own version ({runtime.version or '0.12 to 1.2.1'}).",
            f"{REBUILD.capitalize()}.",
        )
    elif not runtime.version:
        image = image_with(engine.version)
        yield Finding(
            "no-runtime",
            "No TensorRT-LLM was found here, so the engine's version was not checked.",
            f"TensorRT-LLM {engine.version}, which built {engine.path}.",
            f"Run this in {image.name if image else 'the image that serves the engine'}, "
            "or name the runtime with --image or --runtime-version.",
            "error" if required else "warning",
        )
    elif engine.version != runtime.version and runtime.version.release <= abilities.LAST_WITH_ENGINES:
        yield Finding(
            "version-mismatch",
            f"{engine.path} was built with TensorRT-LLM {engine.version}, but the runtime is {runtime.version} "
            f"(from {runtime.source}).",
            "the same version on both sides; dev, rc and post builds all differ.",
            _serve_or_rebuild(engine),
        )
    if (version := runtime.version or engine.version) and (finding := unsupported_release(version, engine)):
        yield finding


def check_batching(engine: Engine) -> Iterator[Finding]:
    for has, name, flag in (
        (engine.packed_input, "remove_input_padding", "--remove_input_padding enable"),
        (engine.attention_plugin, "the attention plugin (gpt_attention_plugin)", "--gpt_attention_plugin auto"),
        (engine.paged_kv_cache, "a paged KV cache (paged_kv_cache)", "--kv_cache_type paged"),
    ):
        if not has:
            yield Finding(
                "no-inflight-batching",
                f"{engine.path} was built without {name}.",
                f"{name}, for in-flight batching.",
                f"Build it again with scripts/build_engine, or with `trtllm-build {flag}`.",
            )


def check_rank_files(engine: Engine, runtime: Runtime) -> Iterator[Finding]:
    missing = [name for name in engine.rank_files if not (engine.path / name).is_file()]
    empty = [name for name in engine.rank_files if name not in missing and not (engine.path / name).stat().st_size]
    for state, names in (("missing", missing), ("empty", empty)):
        if names:
            yield Finding(
                f"rank-file-{state}",
                f"In {engine.path}, {', '.join(names[:8])}{' and more' * (len(names) > 8)} "
                f"{'is' if len(names) == 1 else 'are'} {state}.",
                f"one engine file for each rank, {engine.ranks} in all.",
                f"Copy the whole folder again, or {REBUILD}.",
            )
    expected = runtime.expected_tensorrt
    if not expected:
        return
    for name in engine.rank_files:
        if (built := engine.tensorrt_of(name)) and built[: len(expected)] != expected:
            same_version = engine.version == runtime.version
            yield Finding(
                "tensorrt-mismatch",
                f"{engine.path / name} was written by TensorRT {'.'.join(map(str, built))}.",
                f"TensorRT {'.'.join(map(str, expected))}, which the runtime has.",
                f"{REBUILD.capitalize()}." if same_version else _serve_or_rebuild(engine),
            )
            break


def check_gpus(ranks: int, whose: object, gpus: int, otherwise: str) -> Iterator[Finding]:
    """`otherwise` says how to get by with fewer."""
    needed = f"{ranks} GPU{'s' * (ranks > 1)}, one for each rank of {whose}."
    if not gpus:
        fix = "If this is where it will serve, start the container with `--gpus all`. Otherwise pass --gpus N."
        yield warning("gpus-unknown", "No GPU is visible here, so their number was not checked.", needed, fix)
    elif gpus < ranks:
        fix = f"Give it more (`docker run --gpus`, CUDA_VISIBLE_DEVICES), or {otherwise}."
        yield Finding("too-few-gpus", f"Only {gpus} GPU{'s are' if gpus > 1 else ' is'} visible.", needed, fix)


def check_llm_api(runtime: Runtime) -> Iterator[Finding]:
    needed, fix = "TensorRT-LLM 1.0 or later.", f"Serve in {NEWEST_IMAGE.name}, or install tritok's `llmapi` extra."
    if not runtime.version:
        yield warning("no-runtime", "The backend is llmapi, and no TensorRT-LLM version was found here.", needed, fix)
    elif runtime.version.release < abilities.FIRST_WITH_LLM_API:
        yield Finding("release-too-old", f"The backend is llmapi, and the runtime is {runtime.version}.", needed, fix)
    elif runtime.version.release > releases.RELEASE_VERSION.release:
        yield warning(
            "release-untried",
            f"The runtime is TensorRT-LLM {runtime.version}, which is newer than any image that tritok knows.",
            f"a release up to {releases.RELEASE_VERSION}.",
            f"If it fails, build the Dockerfile's target {releases.RELEASE_TARGET} on {releases.RELEASE_IMAGE}.",
        )
