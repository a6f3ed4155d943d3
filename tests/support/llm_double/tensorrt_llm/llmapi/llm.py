import asyncio
import json
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

from .. import _families
from .._double import SLOW_TO_SUBMIT, record, say, since
from ..executor import RequestError
from ..executor.proxy import TOKENS_A_BLOCK, Executor, Request

_DEFAULTS = {
    "skip_tokenizer_init": False,
    "trust_remote_code": False,
    "tensor_parallel_size": 1,
    "guided_decoding_backend": None,
    "max_seq_len": None,
    "max_num_tokens": 8192,
    "max_beam_width": 1,
    "max_batch_size": 2048,
    "attn_backend": "TRTLLM",
    "enable_chunked_prefill": False,
    "enable_iter_perf_stats": False,
    "disable_overlap_scheduler": False,
    "kv_cache_config": None,
    "cuda_graph_config": {},
    "speculative_config": None,
    "lora_config": None,
    "sampler_type": "auto",
    "enable_trtllm_sampler": False,
    "enable_mixed_sampler": False,
}


def _check_arguments(given):
    known = set(_DEFAULTS)
    if since("1.1.0rc0"):
        known -= {"enable_trtllm_sampler", "enable_mixed_sampler"}
    else:
        known -= {"sampler_type"}
    for name in given.keys() - known:
        raise ValueError(f"LLM got invalid argument: {name}")
    if given.get("sampler_type") == "TRTLLMSampler" and since("1.3.0rc26"):
        raise ValueError("TRTLLMSampler has been removed")
    if isinstance(given.get("speculative_config"), dict) and not since("1.3.0rc0"):
        raise ValueError("speculative_config.decoding_type: Extra inputs are not permitted")
    assert not (given.get("guided_decoding_backend") and given.get("skip_tokenizer_init")), "guides need a tokenizer"


class LLM:
    def __init__(self, model, **given):
        _check_arguments(given)
        assert Path(model).is_dir()
        self._folder = Path(model)
        self._arguments = arguments = SimpleNamespace(**_DEFAULTS | given)
        config = self._folder / "config.json"
        self._config = json.loads(config.read_text()) if config.exists() else {}
        self._family = self._config.get("model_type")
        _families.load(self._family, arguments)
        self._earlier = None
        # Only the first block of each prompt is used again.
        self._blocks = set()
        record("start", model=model, **vars(arguments))
        window = arguments.max_seq_len or 1 << 20
        cache_tokens = (arguments.kv_cache_config or {}).get("max_tokens", 1 << 24)
        # It first measures its memory, with a cache that is as small as can be.
        self._fit_window(window, 8)
        say("I", "Estimated max memory in KV cache : 1.00 GiB")
        self._executor = Executor(arguments, self._fit_window(window, cache_tokens), cache_tokens)

    def _fit_window(self, window, cache_tokens):
        if cache_tokens < window and since("1.3.0rc0"):
            start = f"max_seq_len {window} is greater than max_num_tokens {cache_tokens}"
            say("W", f"{start} that can be allocated in kv cache manager, setting max_seq_len to {cache_tokens}")
        elif cache_tokens < window:
            say("W", f"Adjusted max_seq_len to {cache_tokens}")
        return min(window, cache_tokens)

    def generate_async(self, inputs, *, sampling_params=None, lora_request=None, streaming=False, cache_salt=None):
        arguments, params = self._arguments, sampling_params
        if cache_salt and not since("1.1.0"):
            raise TypeError("generate_async() got an unexpected keyword argument 'cache_salt'")
        prompt = self._ids(inputs, params)
        if params.end_id is None and arguments.skip_tokenizer_init:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if params.end_id is not None and (params.stop or params.bad):
            raise RuntimeError("stop and bad are not processed by tokenizer")
        if len(prompt) > arguments.max_num_tokens and not arguments.enable_chunked_prefill:
            raise RequestError(f"The prompt length ({len(prompt)}) should not exceed max_num_tokens")
        if params.guided_decoding and not arguments.guided_decoding_backend:
            raise ValueError("guided decoding is not enabled")
        if lora_request and not arguments.lora_config:
            raise RequestError("LoRA is not enabled")
        fields = asdict(params)
        if (bias := params.embedding_bias) is not None:
            assert str(bias.dtype) == "torch.float32"
            fields["embedding_bias"] = {"size": len(bias), **{n: v for n, v in enumerate(bias.tolist()) if v}}
        if "multi_modal_data" in inputs:
            assert not arguments.skip_tokenizer_init, "media needs a tokenizer"
            fields["images"] = [[*image.size, *image.getpixel((0, 0))] for image in inputs["multi_modal_data"]["image"]]
            if self._family == "gemma3":
                # Its processor is given the decoded prompt, and ignores add_special_tokens.
                added = json.loads((self._folder / "tokenizer.json").read_bytes())["added_tokens"]
                prompt = [*(token["id"] for token in added if token["content"] == "<bos>"), *prompt]
            fields["mm_processor_kwargs"] = inputs.get("mm_processor_kwargs")
        record(
            "generate", prompt=prompt, streaming=streaming, lora_request=lora_request, cache_salt=cache_salt, **fields
        )
        breaks = bool(lora_request) and _families.adapter_breaks_forward(self._family)
        request = Request(prompt, params, self._executor.sampler, self._gets_positions(inputs), streaming, breaks)
        if since("1.2.0rc0"):
            block = (cache_salt, *prompt[:TOKENS_A_BLOCK])
            request.result.cached_tokens = TOKENS_A_BLOCK * (block in self._blocks and len(prompt) > TOKENS_A_BLOCK)
            self._blocks.add(block)
        if params.seed == SLOW_TO_SUBMIT:
            self._wait_for_earlier(request)
        self._executor.submit(request)
        return request.result

    async def _records(self, timeout):
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            while self._executor.records:
                yield self._executor.records.popleft()
            await asyncio.sleep(0.02)

    def get_stats_async(self, timeout=2):
        return self._records(timeout)

    def shutdown(self):
        self._executor.shutdown()
        record("shutdown")

    def _ids(self, inputs, params):
        if "prompt" in inputs:
            import transformers

            assert not self._arguments.skip_tokenizer_init, "text needs a tokenizer"
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder)
            return tokenizer.encode(inputs["prompt"], add_special_tokens=params.add_special_tokens)
        prompt = inputs["prompt_token_ids"]
        if type(prompt) is not list or {type(token) for token in prompt} != {int}:
            raise TypeError("The inputs must be type str or list of int")
        return prompt

    def _gets_positions(self, inputs):
        """mRoPE positions come from the input processor, which bare ids skip."""
        if "mrope_section" not in json.dumps(self._config):
            return False
        return since("1.3.0") or "prompt" in inputs or "multi_modal_data" in inputs

    def _wait_for_earlier(self, request):
        deadline = time.monotonic() + 10
        while self._earlier and not (self._earlier.result.outputs and self._earlier.result.outputs[0].finish_reason):
            if time.monotonic() > deadline:
                raise RuntimeError("running requests stood still during generate_async")
            time.sleep(0.01)
        self._earlier = request
