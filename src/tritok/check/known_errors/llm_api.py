"""Errors of checkpoints and arguments under TensorRT-LLM's `LLM`, which trtllm-serve also uses."""

from tritok.check.known_errors.entry import CHECK, KnownError

_WHICH_RELEASE = "`tritok check --model MODEL` names the release and the image that a model needs."
_IN_ARGUMENTS = "in --llm-args or in the YAML file of trtllm-serve."

ERRORS = (
    KnownError(
        "llm-argument-unknown",
        r"LLM got invalid argument|LlmArgs\.__init__\(\) got an unexpected keyword argument|for (?:\w{0,8}LlmArgs"
        r"|KvCacheConfig|CudaGraphConfig|MoeConfig).{0,200}?Extra inputs are not permitted",
        "This release of TensorRT-LLM has no such argument.",
        "only arguments of tensorrt_llm.LLM.",
        f"Correct it in --llm-args, in model.yaml, or in the YAML file of trtllm-serve. {CHECK}",
    ),
    KnownError(
        "architecture-unknown",
        r"Unknown architecture for AutoModelForCausalLM",
        "This release of TensorRT-LLM cannot run the model's architecture.",
        "a release that has it.",
        f"{_WHICH_RELEASE} If none has it, try `--backend transformers`.",
    ),
    KnownError(
        "architecture-not-for-engines",
        r"architecture \w{1,80} is not supported in TRT-LLM",
        "TensorRT-LLM cannot build an engine for the model's architecture. Its PyTorch backend has many more.",
        "the PyTorch backend, which is the default from 1.0.",
        f"Use tritok's `--backend llmapi`, or trtllm-serve's `--backend pytorch`. {_WHICH_RELEASE}",
    ),
    KnownError(
        "model-type-unknown",
        r"Transformers does not recognize this architecture",
        "transformers does not know the model's type. It is older than the model, or the folder is no plain Hugging "
        "Face checkpoint: it needs its maker's code, or was converted for trtllm-build.",
        "a Hugging Face checkpoint, and a transformers that has its type.",
        f"For a new model, move to a newer TensorRT-LLM, since each pins its transformers. {_WHICH_RELEASE}",
    ),
    KnownError(
        "checkpoint-not-converted",
        r"KeyError: 'architecture'",
        "A Hugging Face checkpoint was given where one in TensorRT-LLM's own format belongs.",
        "a converted checkpoint for trtllm-build.",
        "Build with scripts/build_engine, or serve the checkpoint as it is with `--backend llmapi`.",
    ),
    KnownError(
        "quantization-unsupported",
        r"Unsupported quantization_config: ",
        "This release of TensorRT-LLM cannot read the checkpoint's quantization.",
        "a quantization that it reads.",
        "Serve the unquantized checkpoint, or one that NVIDIA's Model Optimizer exported.",
    ),
    KnownError(
        "checkpoint-not-found",
        r"Repo id must be in the form|Incorrect path_or_model_id"
        r"|is not a local folder and is not a valid model identifier",
        "The path of a checkpoint or tokenizer is no folder here, and no Hugging Face id that can be read.",
        "the folder as the container sees it, or an id.",
        "Correct the path, or mount the folder. For a private id, set HF_TOKEN.",
        follows=("unfilled-variable",),
    ),
    KnownError(
        "checkpoint-gated",
        r"trying to access a gated repo|Cannot access gated repo",
        "Hugging Face gives this checkpoint only to accounts that have accepted its licence.",
        "the token of such an account.",
        "Accept the licence on the model's page, and set HF_TOKEN for the server.",
    ),
    KnownError(
        "block-reuse-unsupported",
        r"mamba hybrid cache requires block reuse to be disabled",
        "This release cannot reuse the KV cache of a model with Mamba or linear attention layers.",
        "no block reuse.",
        f"Set kv_cache_config.enable_block_reuse to false, {_IN_ARGUMENTS}",
    ),
    KnownError(
        "attention-backend",
        r"Only FlashInfer backend supports custom attention mask",
        "The model's images need an attention mask that the default attention backend lacks, as Gemma 3's do.",
        "FlashInfer's attention.",
        f"Set attn_backend to FLASHINFER, and turn block reuse and chunked prefill off, {_IN_ARGUMENTS}",
    ),
    KnownError(
        "moe-backend",
        r"TRTLLMGenFusedMoE does not support (?:SM|sm)\d",
        "The MoE backend TRTLLM does not run on this GPU.",
        "another MoE backend.",
        f"Set moe_config.backend to CUTLASS, {_IN_ARGUMENTS}",
    ),
    KnownError(
        "lora-unsupported",
        r"layer_idx is required for lora",
        "This release cannot apply adapters to this family of models. The request also ends the engine's loop.",
        "a release that can, or no adapter.",
        "Merge the adapter into the weights, and restart the server. Qwen3 takes adapters from TensorRT-LLM 1.3.",
    ),
    KnownError(
        "no-cache-transceiver",
        r"kv_cache_transceiver is disabled|Disaggregated serving is not enabled",
        "A server got a disaggregated request, and was started without a way to transfer its KV cache.",
        "cache_transceiver_config on context and generation servers alike.",
        "Set cache_transceiver_config.backend, for example to DEFAULT, in the YAML file of each.",
    ),
    KnownError(
        "no-harmony-vocabulary",
        r"error downloading or loading vocab file",
        "The harmony library, which formats chats for gpt-oss, could not download its vocabulary.",
        "o200k_base.tiktoken on this machine.",
        "Set TIKTOKEN_ENCODINGS_BASE to a folder that holds that file.",
    ),
)
