"""The table of known errors, each with its cause and fix. Standard library only.

`serve`, `health`, `check --log`, `check --url` and the replies of `ensemble` all read it.
"""

import re
from dataclasses import dataclass
from functools import cached_property

INTO = "`tritok init MODEL --into REPOSITORY` cures this."
WHOLE = "Serve tritok's whole repository: `tritok serve MODEL --engine DIR`."
_REBUILD = "Run `tritok check --engine DIR`, and build the engine in the image that serves it (scripts/build_engine)."
_CHECK = "`tritok check --model-repository DIR` names the place."
_ONE_BUILD = "an engine built by the TensorRT-LLM and TensorRT that serve it."
_OWN_TOKENIZER = "a tokenizer that is read from the checkpoint's files, without its code."
_INT = r"invalid literal for int\(\) with base \d+: "
_WITHOUT_A_GPU = re.compile(
    r"(?:pool will not be available|unable to create stream for \S+): CUDA driver|CudaDriverHelper has not been"
)


@dataclass(frozen=True)
class KnownError:
    code: str
    pattern: str
    cause: str
    needed: str
    fix: str
    # "warning" for what is logged by a server that goes on working.
    level: str = "error"

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """A space may be missing or doubled, as where a terminal has wrapped the line."""
        return re.compile(self.pattern.replace(" ", r"\s*"))


_OF_ENGINES = (
    KnownError(
        "engine-rank-mismatch",
        r"expected \d+ dims, provided \d+ dims",
        "The engine and the backend come from different TensorRT-LLM releases, or the engine was built without "
        "remove_input_padding. No change to the request cures this.",
        "an engine of the runtime's own version, built with remove_input_padding.",
        _REBUILD,
    ),
    KnownError(
        "tensorrt-mismatch",
        r"Version tag does not match|plan file is not compatible with this version of TensorRT",
        "The engine was built with another TensorRT.",
        _ONE_BUILD,
        _REBUILD,
    ),
    KnownError(
        "engine-unreadable",
        r"Failed to deserialize cuda engine",
        "The engine file is damaged, or was built with another TensorRT or for another GPU.",
        _ONE_BUILD,
        _REBUILD,
    ),
    KnownError(
        "not-an-engine",
        r"key 'builder_config' not found",
        "The folder's config.json is no engine's, or the runtime is older than the engine.",
        _ONE_BUILD,
        _REBUILD,
    ),
    KnownError(
        "version-mismatch",
        r"json\.exception\.out_of_range\.403\] key '(?!builder_config)\w+' not found",
        "The engine's config.json lacks a key that the runtime reads, so their versions differ.",
        _ONE_BUILD,
        _REBUILD,
    ),
    KnownError(
        "engine-older",
        r"Missing kv_cache_type field",
        "The engine is older than the runtime.",
        _ONE_BUILD,
        _REBUILD,
        "warning",
    ),
    KnownError(
        "engine-type-mismatch",
        r"expected type \w+, provided type",
        "The engine and the runtime disagree on a type.",
        _ONE_BUILD,
        _REBUILD,
    ),
    KnownError(
        "plugin-mismatch",
        r"Assertion failed: d == a \+ length|Expected length \(\d+\) != real length",
        "The engine and TensorRT-LLM's plugins come from different builds.",
        _ONE_BUILD,
        _REBUILD,
    ),
    KnownError(
        "no-inflight-batching",
        r"TrtGptModelInflightBatching requires GPT attention",
        "The engine was built without what in-flight batching needs.",
        "the attention plugin, remove_input_padding and a paged KV cache.",
        _REBUILD,
    ),
    KnownError(
        "ranks-mismatch",
        r"mpiSize == tp \* pp|participants is expected to be equal to|Engine world size \(\d+\) != Runtime world size",
        "Triton was started with another number of ranks than the engine was built for.",
        "one process for each rank of the engine.",
        "Start it with `tritok serve --model-repository DIR`, which counts them, or correct --world_size.",
    ),
    KnownError(
        "backend-missing",
        r"unable to find backend library for backend 'tensorrtllm'|unable to find 'libtriton_tensorrtllm",
        "This Triton has no tensorrtllm backend.",
        "a Triton with TensorRT-LLM.",
        "Serve in NVIDIA's image whose tag ends in -trtllm-python-py3.",
    ),
    KnownError(
        "out-of-memory",
        r"CUDA out of memory|OutOfMemoryError|CUDA runtime error.{0,200}?out of memory",
        "The GPU's memory is full.",
        "room for the weights, the activations and the KV cache.",
        "Lower the KV cache's share of it (--engine-param kv_cache_free_gpu_mem_fraction, or "
        "kv_cache_config.free_gpu_memory_fraction in --llm-args), or serve on more GPUs.",
    ),
    KnownError(
        "driver-too-old",
        r"CUDA driver version is insufficient|NVIDIA driver on your system is too old"
        r"|forward compatibility was attempted on non supported HW",
        "The host's NVIDIA driver is too old for this image.",
        "a driver for the image's CUDA.",
        "Upgrade the driver, or serve in an older image.",
    ),
    KnownError(
        "parameter-invalid",
        r"Invalid gpt_model_type",
        "The backend does not know this gpt_model_type.",
        "inflight_fused_batching.",
        "Set gpt_model_type to that in the engine's config.pbtxt.",
    ),
    KnownError(
        "parameter-out-of-range",
        r"Assertion failed: (?:freeGpuMemoryFraction|crossKvCacheFraction)",
        "The KV cache's fraction of memory is out of range.",
        "a number between 0 and 1, such as 0.9.",
        "Correct kv_cache_free_gpu_mem_fraction or cross_kv_cache_fraction in the engine's config.pbtxt.",
    ),
    KnownError(
        "parameter-missing",
        # A sound backend logs the bare sentence for an optional parameter.
        r"modelInstanceState: Cannot find parameter with name"
        r"|Cannot find parameter with name: (?:gpt_model_type|tokenizer_dir|xgrammar_\w+|guided_decoding_backend)",
        "The engine's config.pbtxt lacks a parameter that the backend demands, be it empty.",
        "the config of the release that runs.",
        f"Add the parameter. {_CHECK}",
    ),
    KnownError(
        "tensor-missing",
        r"request_output_len is not present in the request",
        "No limit on the reply's length reaches the engine.",
        "request_output_len in every request.",
        f"Declare that input in the engine's config.pbtxt, and map it in the ensemble. {_CHECK}",
    ),
    KnownError(
        "llm-argument-unknown",
        r"LLM got invalid argument",
        "This release of TensorRT-LLM has no such argument.",
        "only arguments of tensorrt_llm.LLM.",
        f"Correct it in --llm-args, or in model.yaml. {_CHECK}",
    ),
)

_OF_TOKENIZERS = (
    KnownError(
        "token-text-as-id",
        _INT + r"""(?:np\.str_\(|b)?['"](?:<[^'"]{1,60}>|\[[^'"]{1,60}\])['"]""",
        "Preprocessing uses a token's text where its id belongs, most often as the pad or end id.",
        "an integer; `tritok inspect MODEL` shows the right ones.",
        INTO,
    ),
    KnownError(
        "no-end-token",
        r"Input None is not valid|TextEncodeInput must be Union",
        "The tokenizer was given None: it names no eos or pad token, as Qwen 1's does, or no chat template was found.",
        "the end and pad ids from the checkpoint's other files; `tritok inspect MODEL` shows them.",
        INTO,
    ),
    KnownError(
        "pad-id",
        r"tokenizer does not have a padding token|TypeError.{0,80}?pad_token|pad_token_id.{0,80}?\blist\b",
        "The checkpoint has no pad token, or a list of end ids was taken for one.",
        "one integer as the pad id.",
        INTO,
    ),
    KnownError(
        "tokenizer-code-outdated",
        r"_pad\(\) got an unexpected keyword argument|Tokenizer' object has no attribute '(?:sp_model|tokenizer)'",
        "The checkpoint's own tokenizer code was written for an older transformers.",
        _OWN_TOKENIZER,
        INTO,
    ),
    KnownError(
        "tokenizer-needs-code",
        r"Tokenizer class \w+ does not exist or is not currently imported|contains custom code which must be executed",
        "The tokenizer's class is in the checkpoint's own code, or in a newer transformers.",
        _OWN_TOKENIZER,
        INTO,
    ),
    KnownError(
        "pad-token-read-only",
        r"can't set attribute '(?:pad|eos)_token'|property '(?:pad|eos)_token' of '\w+' object has no setter",
        "The stage sets a special token that this tokenizer keeps read-only, as ChatGLM's does.",
        _OWN_TOKENIZER,
        INTO,
    ),
    KnownError(
        "id-outside-vocabulary",
        r"out of range integral type conversion attempted|piece id is out of range|no entry found for key",
        "The tokenizer was asked to decode an id that it lacks: -1, or one of the engine's padding rows.",
        "a decoder that passes over such ids.",
        INTO,
    ),
)

_OF_REQUESTS = (
    KnownError(
        "prompt-too-long",
        r"exceeds maximum input length|should not exceed max_num_tokens",
        "The prompt is longer than the engine takes.",
        "a prompt within the engine's max_num_tokens, and shorter than its max_seq_len.",
        "Shorten it, or set --max-input-tokens to that limit.",
    ),
    KnownError(
        "not-decoupled",
        r"Streaming is only supported if model is deployed using decoupled mode",
        "The tensorrt_llm model is not decoupled.",
        "a decoupled engine, for streams.",
        "Write the repository again without --no-streaming. In NVIDIA's, set decoupled to true.",
    ),
    KnownError(
        "batch-refused",
        r"Expected batch dimension to be 1 for each request|Batch size > 1 requires the tensorrt_llm backend",
        "This engine takes one prompt in each request.",
        "a request for each prompt. The engine batches them itself.",
        f"Send them separately. Or: {WHOLE}",
    ),
    KnownError(
        "wrong-route",
        r"generate expects model to produce exactly 1 response|doesn't support models with decoupled transaction",
        "A model that streams was called on a route that carries one response.",
        "/generate_stream, or a gRPC stream.",
        "Use one of those, or /generate without `stream`.",
    ),
    KnownError(
        "nested-json",
        r"attempt to access JSON non-string as string",
        "A text field was given an object, a number or null. Triton has no type for a list of messages.",
        "a string.",
        "Send nested JSON as a string. tritok's `ensemble` takes `messages` so, and its gateway takes OpenAI's form.",
    ),
    KnownError(
        "no-chat-template",
        r"chat_template is not set|default chat template is no longer allowed|[Tt]emplate error: template not found",
        "No chat template was found. Newer checkpoints keep it in chat_template.jinja, which older readers miss.",
        "the checkpoint's template.",
        "tritok reads that file. If the checkpoint has none, give one with --chat-template.",
    ),
    KnownError(
        "roles-refused",
        r"roles must alternate|System role not supported|System message must be at the beginning",
        "The model's chat template refuses these roles, or their order.",
        "only the roles that the template knows, with user and assistant in turn.",
        "Merge neighbouring messages of one role, and move a system or tool message into a user's.",
    ),
    KnownError(
        "message-shape",
        r"""can only concatenate str \(not "(?:list|NoneType)"\) to str|Can only get item pairs from a mapping""",
        "If this came from a chat template: it got content as a list or null, or a call's arguments as a string.",
        "content as a string, and arguments in the form that the template reads.",
        "Convert them first. tritok's `ensemble` and gateway take such messages as they are.",
    ),
    KnownError(
        "media-count",
        r"features and (?:image|video|audio) tokens do not match|Multimodal token count mismatch"
        r"|multimodal tokens to \d+ placeholders",
        "The prompt's placeholders do not match its media: one is missing or spare, or truncation, chunked prefill "
        "or KV cache reuse cut through them.",
        "one whole run of placeholders for each image.",
        "Send one marker for each image, and raise the length limit. If both are right, turn those two off.",
    ),
)

_OF_REPOSITORIES = (
    KnownError(
        "unfilled-variable",
        r"""Expected \w+, got: \$|(?:Error|Exception|UNAVAILABLE):[^$]{0,400}?['"]\$\{\w+\}""",
        "A config.pbtxt still holds a ${...} of NVIDIA's template, which fill_template.py leaves without a word.",
        "a value in its place.",
        f"Fill it in. {_CHECK}",
    ),
    KnownError(
        "text-as-number",
        _INT + r"""(?!\s|(?:np\.str_\(|b)?['"](?:[<\[$]))""",
        "A Python model was given text where a whole number belongs, in a parameter or as an end or pad id.",
        "an integer.",
        "Correct the value. `tritok inspect MODEL` shows the right ids.",
    ),
    KnownError(
        "config-invalid",
        r"Error parsing text-format inference\.ModelConfig(?!.{0,60}got: \$)",
        "A config.pbtxt has a slip of syntax, or a field that this Triton does not know.",
        "only Triton's own fields. A backend's settings go under `parameters`.",
        f"Correct it. {_CHECK}",
    ),
    KnownError(
        "not-a-model",
        r"failed to open text file for read \S{1,400}config\.pbtxt|Could not determine backend for model",
        "Triton takes every folder in the repository for a model, and this one is none.",
        "only models in the repository.",
        "Move the folder out, or give it a config.pbtxt.",
    ),
    KnownError(
        "name-mismatch",
        r"directory name must equal model name",
        "A model's folder and the name in its config.pbtxt differ.",
        "the same name for both.",
        "Rename one of them.",
    ),
    KnownError(
        "no-version",
        r"at least one version must be available under the version policy",
        "A model has no version folder. Git and Docker drop an empty one.",
        "a folder `1` in every model, ensembles too.",
        "Create it, with any file inside.",
    ),
    KnownError(
        "model-file-missing",
        r"model\.py does not exist in the model repository path|Failed to preinitialize Python stub: "
        r"Python model file not found",
        "A Python model has no model.py.",
        "model.py in its version folder.",
        f"Put it back. {_CHECK}",
    ),
    KnownError(
        "step-without-model",
        r"contains models that are not available",
        "A step of the ensemble names a model that is not in the repository.",
        "a model for every step.",
        f"Put it back, or correct model_name. {_CHECK}",
    ),
    KnownError(
        "ensemble-mismatch",
        r"inconsistent (?:data type|shape): |is mapp(?:ing to|ed from) non-existing|is not mapped to any ensemble"
        r"|which only allows maximum batch size",
        "The ensemble and one of its steps disagree on a tensor, or on max_batch_size.",
        "configs of one release for all models.",
        f"Make them agree. {_CHECK}",
    ),
    KnownError(
        "decoupled-join",
        r"receives inputs originated from different decoupled models",
        "A step after a streaming engine also takes a tensor from before it, which Triton cannot do.",
        "only the engine's outputs after the engine.",
        f"Remove that mapping; exclude_input_in_output leaves the prompt out. Or: {WHOLE}",
    ),
    KnownError(
        "tensor-type",
        r"data-type is '\w+', but (?:model )?(?:'[^']{1,200}' )?expects|unexpected datatype TYPE_\w+ for",
        "A tensor has another type than the model declares. Ids were UINT32 before 0.7, and are INT32 since.",
        "the type in the model's config.pbtxt.",
        f"Use a client and configs of one release. If preprocessing made the tensor, {INTO}",
    ),
    KnownError(
        "tensor-shape",
        r"unexpected shape for input|batch size does not match other inputs",
        "A tensor has another shape than the model declares.",
        "a batch axis first: [1, length] for ids, and [1, 1] for one value.",
        f"Correct the request. If preprocessing made the tensor, {INTO}",
    ),
    KnownError(
        "package-missing",
        r"ModuleNotFoundError: No module named",
        "A Python model imports a package that Triton's Python lacks.",
        "the package in the environment of the first python3 on Triton's PATH.",
        "Install it there.",
    ),
    KnownError(
        "shared-memory",
        r"Failed to increase the shared memory pool|Unable to initialize shared memory key",
        "Triton's Python models have run out of shared memory.",
        "more room in /dev/shm.",
        "Start the container with --shm-size=2g.",
    ),
    KnownError(
        "model-dead",
        r"Stub process (?:'[^']{1,200}' )?is (?:not healthy|unhealthy)",
        "The process of a Python model has died, though Triton may still call it ready.",
        "a running process.",
        "Restart Triton, and look in its log and in `dmesg` for the cause, which is often a lack of memory.",
    ),
)

KNOWN_ERRORS = (*_OF_ENGINES, *_OF_TOKENIZERS, *_OF_REQUESTS, *_OF_REPOSITORIES)


def is_harmless(line: str) -> bool:
    """Whether a sound Triton logs this on a machine without a GPU."""
    return bool(_WITHOUT_A_GPU.search(line))


def recognise(message: str) -> KnownError | None:
    if is_harmless(message):
        return None
    return next((known for known in KNOWN_ERRORS if known.regex.search(message)), None)


def explain(message: str) -> str:
    """The cause and the fix of an error, or "" if it is not a known one."""
    known = recognise(message)
    if known is None:
        return ""
    return f"{known.cause} {known.fix}"
