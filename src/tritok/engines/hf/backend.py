"""Runs a checkpoint's weights through transformers' own `generate`."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from tritok.checkpoint.adapters import Adapter, read_adapters
from tritok.checkpoint.files import Folder
from tritok.checkpoint.modality import find_modality
from tritok.contract.backends import TRANSFORMERS
from tritok.contract.media_tensor import model_inputs
from tritok.contract.tensors import SCORE_PROMPT, TOP_COUNT
from tritok.engines.hf.batching import CACHE, Batcher, Row, can_batch
from tritok.engines.hf.logits import Bias, Guides, MinTokens, Penalties, Scores
from tritok.engines.hf.round_robin import RoundRobin
from tritok.engines.job import SAMPLING_OPTIONS, Array, Chunk, Job, Sink, adapter_of
from tritok.errors import CheckpointError, RequestError, TritokError, one_line
from tritok.settings import MIB, Settings
from tritok.support.parsing import as_path

# Sequences that advance together. Each holds a KV cache; further ones wait.
_MOST_RUNNING = 32
# Of one job, so that its neighbours find room.
_MOST_RUNNING_OF_A_JOB = 4
_MOST_LOGITS_BYTES = 512 * MIB
# These never leave the process.
_MOST_SCORED_LOGITS_BYTES = 4096 * MIB
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Options that `generate` takes as they are when it samples: the engine's name, and that of `generate`.
_SAMPLING_ARGUMENTS = {
    "runtime_top_k": "top_k",
    "min_p": "min_p",
}


def choose_dtype(folder: Path, settings: Settings) -> str:
    """`auto` is float32 on a CPU without bfloat16 instructions, where that is faster, if the weights then fit."""
    if settings.dtype != "auto" or torch.cuda.is_available() or "bf16" in Path("/proc/cpuinfo").read_text():
        return settings.dtype
    files = list(folder.glob("*.safetensors")) or list(folder.glob("*.bin"))
    # The weights double, and as much again is left for the KV cache.
    fits = 4 * sum(file.stat().st_size for file in files) < _free_memory()
    if fits and "quantization_config" not in Folder(folder).config:
        return "float32"
    return "auto"


def _free_memory() -> int:
    """In bytes, within a container's limit."""
    free = psutil.virtual_memory().available
    for limit in map(Path, _MEMORY_LIMITS):
        if limit.exists() and limit.read_text().strip().isdecimal():
            free = min(free, int(limit.read_text()))
    return free


def load_model(folder: Path, settings: Settings) -> Any:
    config = Folder(folder).config
    named: Any = getattr(transformers, (config.get("architectures") or ["?"])[0], None)
    auto = transformers.AutoModelForSeq2SeqLM if config.get("is_encoder_decoder") else transformers.AutoModelForCausalLM
    own_code = settings.trust_remote_code and "auto_map" in config
    if "auto_map" in config and not own_code and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"The model in {folder} exists only as the checkpoint's own Python. To run that, pass --trust-remote-code."
        )
    try:
        loader = named if hasattr(named, "generate") and not own_code else auto
        model = loader.from_pretrained(folder, dtype=choose_dtype(folder, settings), trust_remote_code=own_code)
    except Exception as error:
        raise CheckpointError(f"transformers cannot load the model in {folder}: {one_line(str(error), 400)}") from None
    # The engine contract has no defaults: preprocessing has already applied generation_config.json.
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=model.generation_config.decoder_start_token_id
    )
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


class TransformersBackend:
    name = TRANSFORMERS.name

    def __init__(self, settings: Settings) -> None:
        folder = as_path(settings.model)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model = model = load_model(folder, settings)
        config = model.config.get_text_config()
        self.encoder_decoder = bool(model.config.is_encoder_decoder)
        self.vocab_size = int(config.vocab_size)
        # Learnt positions end for good. Rotary ones go on, and preprocessing sets their limit.
        self.window = int(getattr(config, "n_positions", 0) or 0)
        self.honours = SAMPLING_OPTIONS.union(
            _SAMPLING_ARGUMENTS,
            ["return_log_probs", "return_generation_logits", "guided_decoding_guide_type", "guided_decoding_guide"],
        )
        if self.encoder_decoder:
            self.honours |= {"decoder_input_ids"}
        else:
            self.honours |= {"return_context_logits", SCORE_PROMPT.name}
        if find_modality(Folder(folder)):
            self.honours |= {"multimodal_data"}
        self.adapters = Adapters(model, settings.lora)
        # No request reuses the cache of another, so a salt has nothing to keep apart.
        self.honours |= {"lora_name", "cache_salt", TOP_COUNT.name}
        self.round_robin = RoundRobin(model)
        self.guides = Guides(folder, self.vocab_size, settings.trust_remote_code)
        # The latest step's logits, before any processor. Whoever has the turn owns them.
        self.logits: Any = None
        self.batcher: Batcher | None = None
        # Its attribute `generation` is the one that this thread runs.
        self.thread = threading.local()
        if can_batch(model):
            self._batch_steps(model)
        model.register_forward_hook(self._keep_logits)
        self.most_running = _MOST_RUNNING
        self._pool = ThreadPoolExecutor(self.most_running, thread_name_prefix="generate")

    def _batch_steps(self, model: Any) -> None:
        alone = model.forward
        self.batcher = Batcher(alone)

        @functools.wraps(alone)
        def forward(**inputs: Any) -> Any:
            generation: _Generation = self.thread.generation
            if generation.is_batched:
                return generation.batched_step(inputs["input_ids"], inputs[CACHE])
            return alone(**inputs)

        model.forward = forward

    def _keep_logits(self, _module: Any, _inputs: Any, output: Any) -> None:
        self.logits = output.logits[:, -1].clone()

    def submit(self, job: Job, sink: Sink) -> None:
        for name, tokens in (
            ("return_context_logits", len(job.ids)),
            ("return_generation_logits", job.max_tokens),
        ):
            if name in job.options and (size := 4 * tokens * job.sequences * self.vocab_size) > _MOST_LOGITS_BYTES:
                raise RequestError(f"{name} would return {size} bytes, over the limit of {_MOST_LOGITS_BYTES}.")
        most = _MOST_SCORED_LOGITS_BYTES // (4 * self.vocab_size)
        if SCORE_PROMPT.name in job.options and len(job.ids) > most:
            raise RequestError(f"The prompt has {len(job.ids)} tokens, and logprobs can be given for {most}.", "limit")
        for name in ("return_generation_logits", TOP_COUNT.name):
            if job.beam_width > 1 and name in job.options:
                raise RequestError(f"The transformers backend cannot honour {name} with beam_width.")
        generations = [_Generation(self, job, sink, sequence) for sequence in range(job.separate_sequences)]
        for first in range(min(len(generations), _MOST_RUNNING_OF_A_JOB)):
            self._pool.submit(_run_in_turn, generations[first::_MOST_RUNNING_OF_A_JOB])

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _run_in_turn(generations: list[_Generation]) -> None:
    for generation in generations:
        generation.run()


class _Generation:
    """One `generate` call. It is that call's stopping criterion, which is where it streams and gives way."""

    def __init__(self, backend: TransformersBackend, job: Job, sink: Sink, sequence: int) -> None:
        self._backend, self._job, self._sink, self._sequence = backend, job, sink, sequence
        self._start = len(job.options.get("decoder_input_ids", [0])) if backend.encoder_decoder else len(job.ids)
        self._adapter = adapter_of(job, backend.adapters.names)
        self._output: list[int] = []
        self._top_count = job.options.get(TOP_COUNT.name, 0)
        self._scores = Scores(self._top_count)
        self._logits: list[Array] = []
        self._sent = 0
        self._ended = False
        self._extras: dict[str, Array] = {}
        self._row = Row(self._adapter)

    @property
    def is_batched(self) -> bool:
        """Whether its next step may share a batch. The first reads the prompt."""
        return bool(self._backend.batcher and self._output)

    def batched_step(self, token: Any, cache: Any) -> Any:
        batcher = self._backend.batcher
        assert batcher
        batcher.add(self._row, token, cache)
        self._give_way()
        return CausalLMOutputWithPast(logits=batcher.logits_of(self._row), **{CACHE: cache})

    def _give_way(self) -> None:
        self._backend.round_robin.give_way()
        self._backend.adapters.switch_to(self._adapter)

    def run(self) -> None:
        self._backend.thread.generation = self
        try:
            chunk = Chunk([[]], self._sequence)
            if not self._sink.cancelled():
                seed = (self._job.options.get("seed", 0) + self._sequence) % 2**64
                with self._backend.round_robin.take(id(self._job), seed), torch.inference_mode():
                    self._backend.adapters.switch_to(self._adapter)
                    chunk = self._generate()
            self._sink.send(chunk, last=True)
        except Exception as error:
            self._sink.fail(error)
        finally:
            # This frees its KV cache.
            self._row = Row()

    def _generate(self) -> Chunk:
        job, model = self._job, self._backend.model
        inputs = self._inputs()
        if "return_context_logits" in job.options:
            self._extras["context_logits"] = model(**inputs).logits[0].float().cpu().numpy()
        if SCORE_PROMPT.name in job.options:
            scores = Scores(self._top_count)
            scores.add(model(**inputs).logits[0, :-1], job.ids[1:].tolist())
            self._extras["prompt_log_probs"], top = scores.take("prompt_")
            self._extras |= top
        result = model.generate(
            **inputs,
            **self._arguments(),
            logits_processor=transformers.LogitsProcessorList(self._processors()),
            stopping_criteria=transformers.StoppingCriteriaList([self]),
        )
        return self._unsent() if job.beam_width == 1 else self._beams(result)

    def _inputs(self) -> dict[str, Any]:
        def batch(ids: Array) -> Any:
            return torch.tensor(ids[None], dtype=torch.long, device=self._backend.model.device)

        inputs = {"input_ids": batch(self._job.ids), "attention_mask": batch(np.ones_like(self._job.ids))}
        if "decoder_input_ids" in self._job.options:
            inputs["decoder_input_ids"] = batch(self._job.options["decoder_input_ids"])
        if "multimodal_data" in self._job.options:
            model = self._backend.model
            for name, array in model_inputs(self._job.options["multimodal_data"], len(self._job.ids)).items():
                inputs[name] = torch.from_numpy(array).to(
                    model.device, model.dtype if array.dtype.kind == "f" else None
                )
        return inputs

    def _arguments(self) -> dict[str, Any]:
        job, options = self._job, self._job.options
        arguments: dict[str, Any] = {
            "max_new_tokens": job.max_tokens,
            "eos_token_id": job.end_id if job.end_id >= 0 else None,
            "pad_token_id": max(job.end_id, 0),
            "bad_words_ids": job.bad_words or None,
            "repetition_penalty": options.get("repetition_penalty", 1.0),
            "do_sample": not job.greedy,
        }
        if not job.greedy:
            arguments["temperature"] = options.get("temperature") or 1.0
            arguments["top_p"] = options.get("runtime_top_p") or 1.0
            # Unless it is told otherwise, `generate` keeps only the 50 likeliest tokens.
            arguments["top_k"] = 0
            arguments |= {theirs: options[name] for name, theirs in _SAMPLING_ARGUMENTS.items() if name in options}
        if job.beam_width > 1:
            arguments.update(num_beams=job.beam_width, num_return_sequences=job.sequences)
            arguments.update(length_penalty=options.get("len_penalty", 1.0), return_dict_in_generate=True)
            arguments["output_scores"] = "return_log_probs" in options
        return arguments

    def _processors(self) -> list[Any]:
        job, options = self._job, self._job.options
        processors: list[Any] = []
        if job.min_tokens:
            stops = [token for token in (job.end_id, *job.stop_ids) if 0 <= token < self._backend.vocab_size]
            processors.append(MinTokens(self._start + job.min_tokens, stops))
        if "embedding_bias" in options:
            processors.append(Bias(options["embedding_bias"]))
        penalties = options.get("presence_penalty", 0.0), options.get("frequency_penalty", 0.0)
        if any(penalties):
            processors.append(Penalties(self._start, *penalties))
        if "guided_decoding_guide_type" in options:
            processors.append(self._backend.guides.processor(job, self._start))
        return processors

    def __call__(self, ids: Any, _scores: Any, **_: Any) -> Any:
        job = self._job
        if job.beam_width > 1:
            done = [job.hits_stop_word(beam) for beam in ids[:, self._start :].tolist()]
        else:
            # On a GPU, `generate` may run a step past the end before it looks.
            self._ended = self._ended or self._step(int(ids[0, -1]))
            done = [self._ended]
        if self._sink.cancelled():
            done = [True] * len(done)
        elif not all(done) and not self.is_batched:
            self._give_way()
        return torch.tensor(done, device=ids.device)

    def _step(self, token: int) -> bool:
        """Takes a token, and says whether the sequence has ended."""
        job = self._job
        if token == job.end_id:
            return True
        self._output.append(token)
        if "return_log_probs" in job.options:
            self._scores.add(self._backend.logits, [token])
        if "return_generation_logits" in job.options:
            self._logits.append(self._backend.logits[0].float().cpu().numpy())
        if len(self._output) >= job.max_tokens or job.hits_stop_word(self._output):
            return True
        if job.streaming:
            self._sink.send(self._unsent(), last=False)
        return False

    def _unsent(self) -> Chunk:
        chunk = Chunk([self._output[self._sent :]], self._sequence, self._extras)
        if "return_log_probs" in self._job.options:
            values, top = self._scores.take()
            total = np.array([self._scores.total], dtype=np.float32)
            chunk.extras.update(top, output_log_probs=values[None], cum_log_probs=total)
        if "return_generation_logits" in self._job.options:
            logits = np.array(self._logits, dtype=np.float32)
            chunk.extras["generation_logits"] = logits.reshape(1, len(self._logits), self._backend.vocab_size)
        self._sent, self._logits, self._extras = len(self._output), [], {}
        return chunk

    def _beams(self, result: Any) -> Chunk:
        job = self._job
        beams = []
        for padded, origins in zip(result.sequences[:, self._start :].tolist(), result.beam_indices, strict=True):
            beam = padded[: int((origins >= 0).sum())]
            beams.append(beam[: beam.index(job.end_id)] if job.end_id in beam else beam)
        chunk = Chunk(beams, extras=self._extras)
        if "return_log_probs" in job.options:
            scores = self._backend.model.compute_transition_scores(result.sequences, result.scores, result.beam_indices)
            log_probs = scores.float().cpu().numpy()[:, : max(map(len, beams))]
            for row, beam in zip(log_probs, beams, strict=True):
                row[len(beam) :] = 0
            chunk.extras.update(output_log_probs=log_probs, cum_log_probs=log_probs.sum(axis=1))
        return chunk


class Adapters:
    """PEFT changes the model in place, so the one adapter that is on applies to whoever runs the model."""

    def __init__(self, model: Any, entries: Iterable[str]) -> None:
        self._peft: Any = None
        # PEFT makes attributes of its names, so they cannot be the user's.
        self.names: dict[str, str] = {}
        for number, adapter in enumerate(read_adapters(entries).values()):
            self.names[adapter.name] = f"adapter{number}"
            self._load(model, adapter)
        self._current = ""
        if self._peft:
            self._peft.base_model.disable_adapter_layers()

    def switch_to(self, name: str) -> None:
        """An empty name is the base model."""
        if name == self._current:
            return
        self._current = name
        if name:
            self._peft.base_model.enable_adapter_layers()
            self._peft.base_model.set_adapter(self.names[name])
        else:
            self._peft.base_model.disable_adapter_layers()

    def _load(self, model: Any, adapter: Adapter) -> None:
        try:
            import peft
        except ImportError:
            raise TritokError(
                "--lora on the transformers backend needs peft. Install tritok's `local` extra."
            ) from None
        if adapter.config.get("bias", "none") != "none":
            raise CheckpointError(
                f"The adapter {adapter.name} has trained the model's own biases, which would change every other reply. "
                "Merge it into the model (PEFT's merge_and_unload), and serve that."
            )
        try:
            with warnings.catch_warnings():
                # PEFT would go on with random weights in their place.
                warnings.filterwarnings("error", "Found missing adapter keys")
                if self._peft is None:
                    self._peft = peft.PeftModel.from_pretrained(model, str(adapter.path), self.names[adapter.name])
                else:
                    self._peft.load_adapter(str(adapter.path), self.names[adapter.name])
        except Exception as error:
            raise CheckpointError(
                f"PEFT cannot put the adapter {adapter.name} on this model: {one_line(str(error), 400)} "
                "Serve it on the model that it was trained on."
            ) from None
