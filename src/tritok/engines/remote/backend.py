"""Runs jobs on a `trtllm-serve`, by token ids over `/v1/completions`, and watches whether it is there."""

import asyncio
import contextlib
import logging
import math
import random
import time
import zlib

from tritok.check.files.guard import skipped_by_environment
from tritok.checkpoint.adapters import WEIGHTS, Adapter, read_adapters
from tritok.checkpoint.model import Checkpoint
from tritok.contract import abilities
from tritok.contract.abilities import Abilities
from tritok.contract.backends import REMOTE
from tritok.contract.fields import FIELDS, field_for_input
from tritok.contract.releases import RELEASE_VERSION
from tritok.engines.async_runner import AsyncRunner
from tritok.engines.job import SAMPLING_OPTIONS, Job, Sink, adapter_of
from tritok.engines.llmapi.request import PLAIN_FIELDS, Sequence
from tritok.engines.remote import engine_address
from tritok.engines.remote.client import Client, Json
from tritok.engines.remote.examine import Engine, MisfitError, examine, heeds_guides
from tritok.engines.remote.request import Result, completion_body
from tritok.errors import EngineError, NotReadyError, RequestError
from tritok.settings import Settings

log = logging.getLogger(__name__)

_HEALTH_SECONDS, _STATISTICS_SECONDS, _MISFIT_SECONDS = 0.5, 0.5, 5.0
# A machine that loses power closes no connection. Its requests fail once it has given no sign of life for so long.
_MOST_DOWN_SECONDS = 20.0


class RemoteBackend(AsyncRunner):
    name = REMOTE.name
    encoder_decoder = False
    honours = SAMPLING_OPTIONS.union(
        PLAIN_FIELDS, ["return_log_probs", "lora_name", "guided_decoding_guide_type", "guided_decoding_guide"]
    )

    def __init__(self, settings: Settings) -> None:
        self._settings, self._url = settings, engine_address(settings.engine_url)
        self._checkpoint = checkpoint = Checkpoint.load(settings)
        self.vocab_size, self.window = checkpoint.vocab_size, settings.max_sequence_tokens
        self._adapters = {name: _lora_request(adapter) for name, adapter in read_adapters(settings.lora).items()}
        self._is_waived = settings.skip_version_check or skipped_by_environment()
        # The server as it was last examined, or why it cannot serve.
        self._engine: Engine | None = None
        self._trouble = ""
        self._alive_at = time.monotonic()
        super().__init__()
        try:
            asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        except MisfitError:
            self.close()
            raise
        self._repeat(self._watch_health())
        self._repeat(self._follow_statistics())

    def check_ready(self) -> None:
        self._ready_engine()

    def submit(self, job: Job, sink: Sink) -> None:
        engine = self._ready_engine()
        self._fit_to_release(job, engine)
        common: Json = {"model": engine.model}
        if adapter := adapter_of(job, self._adapters):
            common["lora_request"] = self._adapters[adapter]
        bodies = [common | completion_body(job, number, engine.can) for number in range(job.separate_sequences)]
        for number, body in enumerate(bodies):
            sequence = Sequence(job, sink, number)
            work = self._generate(engine, body, Result(job, self._checkpoint.stop_ids), sequence)
            self._loop.call_soon_threadsafe(self._start_sequence, work, sequence)

    def close(self) -> None:
        self._end_tasks()
        asyncio.run_coroutine_threadsafe(self._client.close(), self._loop).result()
        self._stop_loop()

    def _ready_engine(self) -> Engine:
        engine = self._engine
        if engine is None:
            raise NotReadyError(self._trouble)
        return engine

    def _fit_to_release(self, job: Job, engine: Engine) -> None:
        """Raises `RequestError` for what this server would ignore."""
        if job.greedy:
            job.options.pop("seed", None)
        for name, default in self._unusable_defaults(engine).items():
            if math.isclose(job.options.get(name, math.inf), default, rel_tol=1e-6):
                del job.options[name]
        asked = list(job.options)
        if job.bad_words:
            asked.append("bad_words_list")
        if job.beam_width > 1:
            asked.append("beam_width")
        for name in asked:
            if not engine.can.has(name):
                field = next(iter(field_for_input(name)), name)
                raise RequestError(
                    f"trtllm-serve {engine.version} cannot honour {field}. Leave it out, or {engine.can.remedy(name)}.",
                    "unsupported",
                    fields=[field],
                )
        if not job.greedy:
            job.options.setdefault("seed", random.getrandbits(63))

    def _unusable_defaults(self, engine: Engine) -> dict[str, float]:
        """Those of the checkpoint's sampling defaults that preprocessing sends, and that this release lacks."""
        assumed = Abilities(abilities.REMOTE, RELEASE_VERSION.stage)
        defaults = {name: value for name, value in self._checkpoint.sampling.items() if value != FIELDS[name].off}
        return {name: value for name, value in defaults.items() if assumed.has(name) and not engine.can.has(name)}

    async def _generate(self, engine: Engine, body: Json, result: Result, sequence: Sequence) -> None:
        if "response_format" in body:
            await self._check_guides(engine)
        has_ended = await self._stream(body, result, sequence)
        while not has_ended and result.ended_early:
            result.ended_early = False
            has_ended = await self._stream(result.continuation(body), result, sequence)
        if not has_ended and not result.output.token_ids:
            # The router streams nothing but [DONE] for a reply that ends at its first token.
            result.add(await self._client.complete(body))
            has_ended = sequence.take(result)
        if not has_ended:
            raise EngineError("The engine's stream ended before its reply did.")

    async def _stream(self, body: Json, result: Result, sequence: Sequence) -> bool:
        """Whether the sequence has ended."""
        async with contextlib.aclosing(self._client.stream(body)) as events:
            async for event in events:
                result.add(event)
                self._note_progress()
                self._alive_at = time.monotonic()
                if sequence.take(result) or sequence.sink.cancelled():
                    return True
                sequence.send_new()
        return False

    async def _check_guides(self, engine: Engine) -> None:
        if engine.heeds_guides is None:
            engine.heeds_guides = self._is_waived or await heeds_guides(self._client, engine, self._checkpoint)
        if not engine.heeds_guides:
            raise RequestError(
                "This engine cannot honour a guide, or a forced or strict call: it ignored a trial one. Start "
                "trtllm-serve with `guided_decoding_backend: xgrammar` in its --extra_llm_api_options.",
                "unsupported",
                fields=["guided_decoding_guide"],
            )

    async def _start(self) -> None:
        self._client = Client(self._url)
        with contextlib.suppress(EngineError):
            await self._check_health()

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            try:
                await self._check_health()
            except MisfitError:
                await asyncio.sleep(_MISFIT_SECONDS)
            except Exception:
                if time.monotonic() - self._alive_at > _MOST_DOWN_SECONDS:
                    for sink in list(self._running.values()):
                        sink.fail(NotReadyError(self._trouble))

    async def _check_health(self) -> None:
        """A server that has been away is examined again, since it may be another. Raises while it cannot serve."""
        try:
            if self._engine:
                await self._client.get("/health")
            else:
                self._engine = engine = await examine(self._client, self._settings, self._checkpoint, self._is_waived)
                log.info("The engine at %s is TensorRT-LLM %s.", self._url, engine.version)
                for name in self._unusable_defaults(engine):
                    log.warning("warning: This engine has no %s, so that of generation_config.json is not used.", name)
            self._alive_at = time.monotonic()
        except Exception as error:
            trouble = str(error)
            if isinstance(error, MisfitError):
                trouble = "The engine does not fit this server. The server's log has the details."
            if self._engine or trouble != self._trouble:
                log.warning("warning: Requests get status 503 until %s can serve. %s", self._url, error)
            self._trouble, self._engine, self._record = trouble, None, {}
            raise

    async def _follow_statistics(self) -> None:
        """The router has none, and nor has a server without `enable_iter_perf_stats`."""
        while True:
            await asyncio.sleep(_STATISTICS_SECONDS)
            if not self._running:
                continue
            with contextlib.suppress(EngineError):
                match await self._client.get("/metrics"):
                    case [*_, dict(record)]:
                        self._note_record(record)


def _lora_request(adapter: Adapter) -> Json:
    """The server caches an adapter by its number, so replicas must agree on it, and new weights need a new one."""
    version = f"{adapter.path} {(adapter.path / WEIGHTS).stat().st_mtime_ns}"
    number = zlib.crc32(version.encode(errors="replace")) % (2**31 - 1) + 1
    return {"lora_name": adapter.name, "lora_int_id": number, "lora_path": str(adapter.path)}
