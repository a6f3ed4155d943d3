"""Errors with which a running server refuses one request."""

from tritok.check.known_errors.entry import WHOLE, KnownError

ERRORS = (
    KnownError(
        "prompt-too-long",
        r"exceeds maximum input length|should not exceed max_num_tokens",
        "The prompt is longer than the engine takes.",
        "a prompt within the engine's max_num_tokens, and shorter than its max_seq_len.",
        "Shorten it, or set --max-input-tokens to that limit.",
    ),
    KnownError(
        "sequence-too-long",
        r"exceeds the KV cache manager's maximum supported length"
        r"|default_max_tokens`? \(-?\d{1,12}\) must be greater than 0",
        "The prompt is longer than max_seq_len allows. TensorRT-LLM lowers that limit at the start if the KV cache "
        "is too small for it.",
        "a prompt that is shorter than max_seq_len.",
        "Shorten it, or raise max_seq_len and the KV cache's share of memory.",
    ),
    KnownError(
        "beam-width",
        r"beam width \d{1,12} (?:differs from the max beam width|is larger than configured max beam width)"
        r"|(?:is not equal to|exceeds) max_beam_width|Assertion failed: samplingConfig\.beamWidth <= maxBeamWidth",
        "The request's beam width is not the server's max_beam_width.",
        "the two to be equal. Only some releases take a smaller width, and none a larger.",
        "Send a width equal to it, or start the server with the width that you send.",
    ),
    KnownError(
        "beams-with-logprobs",
        r"Beam search is not supported for multiple prompts and logprobs",
        "This sampler gives beams their log-probabilities only while one request runs alone. The error also ends "
        "the engine's loop.",
        "beams or log-probabilities, not both.",
        "Restart the server, and leave one of them out, or set max_batch_size to 1.",
    ),
    KnownError(
        "lora-not-cached",
        r"LoRA task \d{1,20} not found in cache",
        "The request names an adapter that is not in the engine's cache: it was never sent, or has been evicted.",
        "the adapter's weights in such a request.",
        "Send lora_weights and lora_config with lora_task_id. For an adapter of --lora, tritok does so by itself.",
    ),
    KnownError(
        "lora-cache-full",
        r"PEFT cache.{0,12}?is full|There are no done tasks to evict",
        "The engine's cache of adapters is too small for those in use.",
        "room for all adapters of running requests.",
        "Raise lora_cache_host_memory_bytes and lora_cache_gpu_memory_fraction (--engine-param), or the sizes under "
        "peft_cache_config in --llm-args.",
    ),
    KnownError(
        "no-guided-decoder",
        r"GuidedDecoder is not setup",
        "The request asks for structured output, and the engine was started without guided decoding.",
        "a guided decoding backend.",
        "Start it with guided_decoding_backend set to xgrammar.",
    ),
    KnownError(
        "id-outside-model",
        r"Token ID out of range|EndId \(-?\d{1,12}\) is not within acceptable range",
        "The request holds a token id that the model's vocabulary lacks.",
        "ids from the model's own tokenizer.",
        "Correct the ids or the tokenizer. `tritok inspect MODEL` shows the right end ids.",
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
        "modality-unknown",
        r"Unknown modality: (?:image|video|audio)",
        "trtllm-serve has no placeholder for such media in this type of model. The model takes none, or this release "
        "or backend lacks its support.",
        "a model and a release that take this kind of media.",
        "Send text alone, or look the model up in TensorRT-LLM's table of multimodal models.",
    ),
    KnownError(
        "media-count",
        r"features and (?:image|video|audio) tokens do not match|Multimodal token count mismatch"
        r"|multimodal tokens to \d{1,12} placeholders",
        "The prompt's placeholders do not match its media: one is missing or spare, or truncation, chunked prefill "
        "or KV cache reuse cut through them.",
        "one whole run of placeholders for each image.",
        "Send one marker for each image, and raise the length limit. If both are right, turn those two off.",
    ),
)
