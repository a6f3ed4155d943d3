"""Errors of built engines, and of the C++ backend that loads them."""

from tritok.check.known_errors.entry import CHECK, KnownError

_REBUILD = "Run `tritok check --engine DIR`, and build the engine in the image that serves it (scripts/build_engine)."
_ONE_BUILD = "an engine built by the TensorRT-LLM and TensorRT that serve it."

ERRORS = (
    KnownError(
        "engine-rank-mismatch",
        r"expected \d{1,12} dims, provided \d{1,12} dims",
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
        "wrong-gpu",
        r"generated on an incompatible device",
        "The engine was built for another GPU.",
        "an engine built on the kind of GPU that serves it.",
        "Build it again on this GPU (scripts/build_engine). If the machine has several kinds, choose with "
        "CUDA_VISIBLE_DEVICES.",
    ),
    KnownError(
        "engine-unreadable",
        r"Failed to deserialize cuda engine",
        "TensorRT could not load the engine. It was built with another TensorRT or for another GPU, its file is "
        "damaged, or the GPU's memory is full. TensorRT logs which just before this.",
        _ONE_BUILD,
        f"See with nvidia-smi that the engine fits. {_REBUILD}",
        follows=("out-of-memory", "tensorrt-mismatch", "wrong-gpu", "plugin-mismatch"),
    ),
    KnownError(
        "no-engine-path",
        r"Both encoder and decoder model paths are empty",
        "No engine path is set.",
        "gpt_model_path in the engine's config.pbtxt.",
        "Set it to the engine's folder. NVIDIA's fill_template.py calls it engine_dir.",
    ),
    KnownError(
        "no-engine-config",
        r"modelInstanceState: \[json\.exception\.parse_error\.101\].{0,30}?line 1, column 1(?!\d)"
        r"|Assertion failed: File does not exist: \S{1,400}config\.json",
        "There is no config.json at the engine's path, or it is empty.",
        "the folder that trtllm-build wrote, as the container sees it.",
        f"Correct gpt_model_path in the engine's config.pbtxt, or mount that folder. {CHECK}",
        follows=("unfilled-variable",),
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
        r"json\.exception\.out_of_range\.403\] key '(?!builder_config)\w{1,80}' not found",
        "The engine's config.json lacks a key that the runtime reads. Their versions differ, or it is a kind of "
        "model that the backend cannot run, such as BERT.",
        "an engine of a model that generates text, built by the TensorRT-LLM that serves it.",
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
        r"expected type \w{1,80}, provided type",
        "The engine and the runtime disagree on a type.",
        _ONE_BUILD,
        _REBUILD,
    ),
    KnownError(
        "engine-inputs-mismatch",
        r"Input tensor 'host_\w{1,80}' not found|Tensor names in engine are not the same as expected",
        "The engine has other inputs than the runtime gives it, most often because their versions differ.",
        _ONE_BUILD,
        _REBUILD,
    ),
    KnownError(
        "plugin-mismatch",
        r"Assertion failed: d == a \+ length|Expected length \(\d{1,12}\) != real length",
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
        r"mpiSize == tp \* pp|participants is expected to be equal to"
        r"|Engine world size \(\d{1,12}\) != Runtime world size",
        "Triton was started with another number of ranks than the engine was built for.",
        "one process for each rank of the engine.",
        "Start it with `tritok serve --model-repository DIR`, which counts them, or correct --world_size.",
    ),
    KnownError(
        "backend-missing",
        r"unable to find (?:backend library for backend 'tensorrtllm'|'libtriton_tensorrtllm|'tensorrtllm/model\.py')",
        "This Triton has no tensorrtllm backend, so it is from another image.",
        "a Triton with TensorRT-LLM.",
        "Serve in NVIDIA's image whose tag ends in -trtllm-python-py3.",
    ),
    KnownError(
        "kv-cache-too-small",
        r"maxTokensInPagedKvCache (?:\(\d{1,12}\) )?must be large enough",
        "The KV cache cannot hold one sequence of the engine's full length.",
        "a cache of at least max_seq_len tokens for each beam.",
        "Raise kv_cache_free_gpu_mem_fraction, and max_tokens_in_paged_kv_cache if it is set. If the GPU has no "
        "more room, build the engine with a lower max_seq_len.",
    ),
    KnownError(
        "cross-cache-fraction",
        r"(?:Must|Do not) set crossKvCacheFraction for",
        "cross_kv_cache_fraction does not fit the kind of model.",
        "that parameter for a model with an encoder, and for no other.",
        "In the engine's config.pbtxt, set it to 0.5 for an encoder-decoder model, and leave it empty for any other.",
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
        r"|Cannot find parameter with name: (?:gpt_model_type|tokenizer_dir|xgrammar_\w{1,80}|guided_decoding_backend)",
        "The engine's config.pbtxt lacks a parameter that the backend demands, be it empty.",
        "the config of the release that runs.",
        f"Add the parameter. {CHECK}",
    ),
    KnownError(
        "tensor-missing",
        r"request_output_len is not present in the request|Failed to get value from tensor: request_output_len",
        "No limit on the reply's length reaches the engine.",
        "request_output_len in every request.",
        f"Declare that input in the engine's config.pbtxt, and map it in the ensemble. {CHECK}",
    ),
)
