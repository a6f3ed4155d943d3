"""A double of `trtllm-serve`, around the double of `LLM`: python -m tensorrt_llm.serve MODEL --port PORT [OPTION...].

Beside those of `LLM`, two seeds are orders: DROPPED closes the connection after one event, and SILENT sends `[DONE]`
there. It enforces only a guide that is a regex without special characters.
"""

import argparse
import asyncio
import json
from pathlib import Path
from typing import Any, Literal

import tokenizers
from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ._double import VERSION, record, since
from .executor.request import LoRARequest
from .llmapi.llm import LLM
from .sampling_params import SamplingParams

DROPPED, SILENT = 1005, 1006


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StreamOptions(Strict):
    include_usage: bool = True
    continuous_usage_stats: bool = False


class ResponseFormat(Strict):
    type: Literal["text", "json", "json_schema", "json_object", "regex", "ebnf", "structural_tag"]
    schema_: dict | None = Field(None, alias="schema")
    json_schema: dict | None = None
    regex: str | None = None
    ebnf: str | None = None
    format: dict | None = None


class Sampling(Strict):
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    length_penalty: float = 1.0
    prompt_ignore_length: int = 0
    logprobs: int | None = None
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True


class CompletionRequest(Sampling):
    model: str
    prompt: list[int] | list[list[int]] | str | list[str]
    stream: bool = False
    stream_options: StreamOptions | None = None
    logit_bias: dict[str, float] | None = None
    response_format: ResponseFormat | None = None
    lora_request: LoRARequest | None = None


def refusal(message):
    return web.json_response(
        {"object": "error", "message": message, "type": "BadRequestError", "code": 400}, status=400
    )


class Server:
    def __init__(self, options):
        self._options, folder = options, Path(options.model)
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._end_id = self._tokenizer.token_to_id(
            json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
        )
        generation = folder / "generation_config.json"
        self._stop_ids = json.loads(generation.read_text()).get("eos_token_id", []) if generation.exists() else []
        cache = {"max_tokens": options.cache_tokens}
        self._llm = LLM(options.model, enable_iter_perf_stats=True, lora_config=True, kv_cache_config=cache)

    def routes(self):
        routes = [web.get("/health", self.health), web.get("/version", self.version)]
        if not self._options.router:
            routes += [web.get("/v1/models", self.models), web.get("/metrics", self.metrics)]
        return [*routes, web.post("/v1/completions", self.completions)]

    async def health(self, _):
        return web.Response()

    async def version(self, _):
        return web.json_response({"version": str(VERSION)})

    async def models(self, _):
        return web.json_response({"object": "list", "data": [{"id": Path(self._options.model).name}]})

    async def metrics(self, _):
        return web.json_response([entry async for entry in self._llm.get_stats_async(0.05)])

    async def completions(self, http):
        body = await http.json()
        record("completion", body=body)
        try:
            request = CompletionRequest(**body)
            if request.logprobs and not since("1.3.0rc0"):
                raise ValueError("logprobs is not supported")
            if request.stream_options and not request.stream:
                raise ValueError("Stream options can only be defined when stream is true.")
            prompt = self._prompt(request)
        except ValidationError as error:
            return web.json_response({"error": str(error)}, status=400)
        except ValueError as error:
            return refusal(str(error))
        if isinstance(prompt, int):
            return web.json_response({"detail": "Internal server error 'int' object is not iterable"}, status=500)
        result = self._generate(request, prompt)
        try:
            if request.stream:
                return await self._stream(http, request, result, len(prompt))
            await result.aresult()
            return web.json_response(self._event(request, result, 0, len(prompt)))
        finally:
            if not result.outputs or not result.outputs[0].finish_reason:
                result.abort()

    def _prompt(self, request) -> Any:
        prompt = request.prompt
        if isinstance(prompt, str):
            if self._options.no_tokenizer:
                raise ValueError("tokenizer is required to tokenize string prompt")
            return self._tokenizer.encode(prompt, add_special_tokens=request.add_special_tokens).ids
        if isinstance(prompt[0], list) or (self._options.router and len(prompt) == 1):
            [prompt] = prompt
        if isinstance(prompt, list) and max(prompt) >= (self._options.vocab_size or self._tokenizer.get_vocab_size()):
            raise ValueError("Token ID out of range")
        return prompt

    def _generate(self, request, prompt):
        fields = request.model_dump(include=set(Sampling.model_fields))
        fields["stop_token_ids"] += self._stop_ids
        guide = request.response_format
        # Without a backend for guides, the server drops them.
        if self._options.guided_decoding_backend and guide and (guide.regex or "").isalnum():
            prompt = [0, *self._tokenizer.encode(guide.regex).ids]
        params = SamplingParams(**fields, end_id=self._end_id)
        inputs = {"prompt_token_ids": prompt}
        return self._llm.generate_async(
            inputs, sampling_params=params, lora_request=request.lora_request, streaming=True
        )

    async def _stream(self, http, request, result, prompt_tokens):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        sent = 0
        try:
            async for _ in result:
                output = result.outputs[0]
                # The context server has ended it, so the router asks no generation server.
                if self._options.router and output.finish_reason == "stop" and len(output.token_ids) == 1:
                    break
                await response.write(
                    f"data: {json.dumps(self._event(request, result, sent, prompt_tokens))}\n\n".encode()
                )
                sent = len(output.token_ids)
                if request.seed == DROPPED:
                    http.transport.close()
                if request.seed in (DROPPED, SILENT):
                    break
        except RuntimeError as error:
            failure = {"error": {"message": str(error), "type": "server_error", "code": None, "param": None}}
            await response.write(f"data: {json.dumps(failure)}\n\n".encode())
        if request.seed != DROPPED:
            await response.write(b"data: [DONE]\n\n")
        return response

    def _event(self, request, result, start, prompt_tokens):
        output = result.outputs[0]
        ids = output.token_ids[start:]
        choice = {"index": 0, "text": "", "token_ids": ids, "logprobs": None, "finish_reason": output.finish_reason}
        if request.detokenize:
            choice |= {"text": self._tokenizer.decode(ids), "token_ids": None}
        if request.logprobs:
            entries = zip(ids, output.logprobs[start:], strict=True)
            choice["logprobs"] = {"token_logprobs": [entry[token].logprob for token, entry in entries]}
        usage = None
        if not request.stream or (request.stream_options and request.stream_options.continuous_usage_stats):
            usage = {"prompt_tokens": prompt_tokens, "prompt_tokens_details": {"cached_tokens": result.cached_tokens}}
        return {"object": "text_completion", "choices": [choice], "usage": usage}


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    for switch in ("--router", "--no-tokenizer", "--guided-decoding-backend"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--vocab-size", type=int)
    parser.add_argument("--cache-tokens", type=int, default=1 << 24)
    options, _ = parser.parse_known_args()
    app = web.Application()
    app.add_routes(Server(options).routes())
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", options.port).start()
    print("listening", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
