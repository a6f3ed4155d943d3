"""Stands in for NVIDIA's C++ backend: as strict, and with its habits.

It "generates" the prompt without its first token. Beam or sequence n starts n tokens further on.
Each request's inputs are appended to `seen.jsonl`, beside the engine's config. Some seeds are orders:

- SLOW: the request takes a minute for each step after its first.
- HANG: the loop that steps every request stops for good.

While a file `broken` lies beside the config, every request fails with its text.
"""

import json
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
STEP_SECONDS = 0.05
SLOW, HANG = 1001, 1004


def require(condition, message):
    if not condition:
        raise ValueError(message)


def words_of(tensor):
    ids, ends = tensor.tolist()
    ends, rest = (ends[: ends.index(-1)], ends[ends.index(-1) :]) if -1 in ends else (ends, [])
    starts = [0, *ends]
    require(set(rest) <= {-1} and all(a < b <= len(ids) for a, b in zip(starts, ends, strict=False)), "bad offsets")
    return [ids[a:b] for a, b in zip(starts, ends, strict=False)]


def response(outputs):
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array[None]) for name, array in outputs.items()])


def failure(message):
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message))


def guide_error(given):
    """It compiles a guide only in the step, and throws there too once a finished guide has allowed no end."""
    if "guided_decoding_guide_type" not in given:
        return ""
    if given.get("end_id", -1) == -1:
        return "GrammarMatcher has terminated after accepting the stop token"
    kind, guide = given["guided_decoding_guide_type"][0].decode(), given.get("guided_decoding_guide", [b""])[0].decode()
    # Importing xgrammar takes seconds, so this knows just one of the constructs on which that throws.
    if kind in ("regex", "json_schema") and "\\p{" in guide:
        return "Regex parsing error: Unicode character class escape sequence is not supported yet"
    return ""


@dataclass
class Running:
    id: str
    sender: Any
    answers: list
    given: dict
    due: float = 0


class Gauges:
    """The families that the backend adds to Triton's metrics."""

    FAMILIES = (
        ("request_metrics", "request_type", ("active", "waiting", "max")),
        ("kv_cache_block_metrics", "kv_cache_block_type", ("fraction",)),
        ("general_metrics", "general_type", ("iteration_counter",)),
    )

    def __init__(self):
        self.families, self.series = [], {}
        for name, label, values in self.FAMILIES:
            self.families.append(pb_utils.MetricFamily(f"nv_trt_llm_{name}", name, pb_utils.MetricFamily.GAUGE))
            for value in values:
                self.series[value] = self.families[-1].Metric({"model": "tensorrt_llm", "version": "1", label: value})

    def set(self, **values):
        for name, value in values.items():
            self.series[name].set(value)


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.decoupled = config["model_transaction_policy"]["decoupled"]
        self.parameters = given = {key: value["string_value"] for key, value in config["parameters"].items()}
        self.folder = Path(given["gpt_model_path"])
        engine = json.loads((self.folder / "config.json").read_text())
        self.build, self.vocab_size = engine["build_config"], engine["pretrained_config"]["vocab_size"]
        require(given["gpt_model_type"] == "inflight_fused_batching", "Invalid gpt_model_type")
        self.beams = int(given.get("max_beam_width", 1))
        require(self.beams <= self.build["max_beam_width"], "max_beam_width is over the engine's")
        require(config["max_batch_size"] <= self.build["max_batch_size"], "max_batch_size is over the engine's")
        if any(entry["name"] == "guided_decoding_guide" for entry in config["input"]):
            for name in ("tokenizer_dir", "guided_decoding_backend", "xgrammar_tokenizer_info_path"):
                require(name in given, f"Cannot find parameter with name: {name}")
            if given["guided_decoding_backend"] == "xgrammar":
                info = json.loads(Path(given["xgrammar_tokenizer_info_path"]).read_text())
                require(info.keys() == {"encoded_vocab", "tokenizer_str", "stop_token_ids"}, "bad tokenizer info")
        self.window = self.build["max_seq_len"]
        if int(given.get("max_tokens_in_paged_kv_cache", self.window)) < self.window:
            self.window = int(given["max_tokens_in_paged_kv_cache"])
            print(f"[TensorRT-LLM][WARNING] maxSequenceLen is reduced to maxAttentionWindow: {self.window}", flush=True)
        # Its cache holds one adapter.
        self.adapter = None
        self.running, self.lock, self.woken = [], threading.Lock(), threading.Event()
        self.has_leaked = self.is_closing = False
        self.loop = threading.Thread(target=self.run, daemon=True)
        self.loop.start()

    def finalize(self):
        # The response factory of a stopped or refused request is never deleted, and holds the model.
        if self.has_leaked:
            threading.Event().wait()
        self.is_closing = True
        self.woken.set()
        self.loop.join(5)

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            with (self.folder / "seen.jsonl").open("a") as seen:
                seen.write(json.dumps({k: v.tolist() for k, v in inputs.items()}, default=bytes.decode) + "\n")
            if "stop" in inputs and inputs["stop"].any():
                self.stop(request.request_id())
                sender.send(response({}), flags=FINAL)
                continue
            try:
                require({"output_ids", "sequence_length"} <= set(request.requested_output_names()), "outputs missing")
                rows = len(inputs["input_ids"])
                answers = [answer for row in range(rows) for answer in self.answers(inputs, row, rows)]
                require(self.decoupled or len(answers) == 1, "several responses need decoupled mode")
            except ValueError as error:
                sender.send(failure(str(error)), flags=FINAL)
                continue
            given = {name: tensor[0] for name, tensor in inputs.items()}
            with self.lock:
                self.running.append(Running(request.request_id(), sender, answers, given))
            self.woken.set()

    def stop(self, request_id):
        self.has_leaked = True
        with self.lock:
            for request in self.running:
                if request.id == request_id:
                    request.answers, request.due = [self.outputs({}, [], [[]])], 0

    def run(self):
        gauges, steps = Gauges(), 0
        while not self.is_closing:
            self.woken.clear()
            with self.lock:
                running = list(self.running)
            gauges.set(active=len(running), max=8, waiting=0, fraction=len(running) / 8, iteration_counter=steps)
            if any(request.given.get("seed") == HANG for request in running):
                threading.Event().wait()
            with self.lock:
                self.step()
            steps += bool(running)
            # A step takes time. Triton 2.51 can crash when a stream is cancelled while responses queue up.
            self.woken.wait(STEP_SECONDS if running else None)
        gauges.series.clear()

    def step(self):
        """An exception in a step ends every active request."""
        errors = [guide_error(request.given) for request in self.running]
        if (self.folder / "broken").exists():
            errors.append((self.folder / "broken").read_text())
        for request in list(self.running):
            if any(errors):
                request.answers = []
                request.sender.send(failure(f"Encountered an error in forwardAsync function: {max(errors)}"), FINAL)
            elif request.due <= time.monotonic():
                request.due = time.monotonic() + (60 if request.given.get("seed") == SLOW else STEP_SECONDS)
                answer = request.answers.pop(0)
                request.sender.send(response(answer), flags=FINAL * (not request.answers))
            if not request.answers:
                self.running.remove(request)

    def answers(self, inputs, row, rows):
        given = {name: tensor[row] for name, tensor in inputs.items()}
        prompt = given["input_ids"][: given["input_lengths"] if rows > 1 else None].tolist()
        self.check(given, prompt)
        streaming, beams = given.get("streaming", False), int(given.get("beam_width", 1))
        sequences = int(given.get("num_return_sequences", beams))
        excluded = given.get("exclude_input_in_output", self.parameters.get("exclude_input_in_output") == "true")
        replies = [self.generate(given, prompt, n) for n in range(sequences)]
        for n, group in enumerate([replies] if beams > 1 else [[reply] for reply in replies]):
            tags = {"batch_index": row} if rows > 1 else {}
            tags |= {"sequence_index": n} if sequences > 1 and beams == 1 else {}
            if streaming and beams == 1:
                chunks = [[group[0][start : start + 2]] for start in range(0, len(group[0]), 2)] + [[[]]]
            else:
                chunks = [[([] if excluded or streaming else prompt) + reply for reply in group]]
            earlier = 0
            for chunk in chunks:
                outputs = self.outputs(given, prompt, chunk, earlier)
                yield outputs | {name: np.array([value], np.int32) for name, value in tags.items()}
                earlier += len(chunk[0])

    def check(self, given, prompt):
        longest = self.window - 1
        if self.parameters.get("enable_chunked_context") != "true":
            longest = min(longest, self.build["max_num_tokens"])
        require(len(prompt) <= longest, f"Prompt length ({len(prompt)}) exceeds maximum input length ({longest}).")
        rows = len(given.get("prompt_embedding_table", ()))
        require(0 <= min(prompt) <= max(prompt) < self.vocab_size + rows, "an id is outside the vocabulary")
        require(len(given.get("embedding_bias", ())) in (0, self.vocab_size), "embedding_bias has the wrong size")
        require(-1 <= given.get("end_id", -1) < self.vocab_size, "end_id is outside the vocabulary")
        require(given.get("beam_width", 1) <= self.beams, "beam_width is over max_beam_width")
        require(self.decoupled or not given.get("streaming"), "Streaming is only supported if model is deployed using")
        require(len(given.get("prompt_table_extra_ids", prompt)) == len(prompt), "extra ids have the wrong length")
        if "guided_decoding_guide_type" in given:
            require(self.parameters["guided_decoding_backend"] == "xgrammar", "guided decoding is not enabled")
        if "bad_words_list" in given:
            words_of(given["bad_words_list"])
        if "lora_task_id" in given:
            self.load_adapter(given)

    def load_adapter(self, given):
        task = int(given["lora_task_id"])
        if "lora_weights" in given:
            require(len(given["lora_weights"]) == len(given["lora_config"]), "lora_config has the wrong size")
            self.adapter = task
        require(self.adapter == task, f"LoRA task {task} not found in cache. Please send LoRA weights with request")

    def generate(self, given, prompt, skip):
        stops = words_of(given["stop_words_list"]) if "stop_words_list" in given else []
        limit = min(given["request_output_len"], self.window - len(prompt))
        reply = []
        for token in [token for token in prompt if token < self.vocab_size][1 + skip :][:limit]:
            if token == given.get("end_id"):
                break
            reply.append(token)
            if any(reply[-len(word) :] == word for word in stops):
                break
        return reply

    def outputs(self, given, prompt, beams, earlier=0):
        width = max(map(len, beams))
        outputs = {
            "output_ids": np.array([beam + [-1] * (width - len(beam)) for beam in beams], np.int32),
            "sequence_length": np.array(list(map(len, beams)), np.int32),
        }
        if given.get("return_log_probs"):
            # Each response repeats the earlier values. By default they are relative to the top_k likeliest tokens.
            values = -0.5 * np.arange(1, earlier + width + 1, dtype=np.float32)
            if given.get("runtime_top_k") == 1 and self.parameters.get("normalize_log_probs") != "false":
                values *= 0
            outputs["output_log_probs"] = np.tile(values, (len(beams), 1))
            outputs["cum_log_probs"] = np.array([values[: earlier + len(beam)].sum() for beam in beams], np.float32)
        if given.get("return_context_logits"):
            outputs["context_logits"] = np.full((len(prompt), self.vocab_size), 1, np.float32)
        if given.get("return_generation_logits"):
            outputs["generation_logits"] = np.full((len(beams), width, self.vocab_size), 2, np.float32)
        return outputs
