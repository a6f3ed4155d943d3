"""Stands in for NVIDIA's C++ backend: as strict, and with its habits.

It "generates" the prompt without its first token. Beam or sequence n starts n tokens further on.
Each request's inputs are appended to `seen.jsonl`, beside the engine's config.
"""

import json
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
STEP_SECONDS = 0.05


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

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            with (self.folder / "seen.jsonl").open("a") as seen:
                seen.write(json.dumps({k: v.tolist() for k, v in inputs.items()}, default=bytes.decode) + "\n")
            try:
                require({"output_ids", "sequence_length"} <= set(request.requested_output_names()), "outputs missing")
                rows = len(inputs["input_ids"])
                answers = [answer for row in range(rows) for answer in self.answers(inputs, row, rows)]
                require(self.decoupled or len(answers) == 1, "several responses need decoupled mode")
            except ValueError as error:
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error))), flags=FINAL)
                continue
            for n, answer in enumerate(answers, 1):
                # A step takes time. Triton 2.51 can crash when a stream is cancelled while responses queue up.
                time.sleep(STEP_SECONDS * (n > 1))
                sender.send(response(answer), flags=FINAL * (n == len(answers)))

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
            for chunk in chunks:
                yield self.outputs(given, prompt, chunk) | {k: np.array([v], np.int32) for k, v in tags.items()}

    def check(self, given, prompt):
        longest = self.build["max_seq_len"] - 1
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

    def generate(self, given, prompt, skip):
        stops = words_of(given["stop_words_list"]) if "stop_words_list" in given else []
        limit = min(given["request_output_len"], self.build["max_seq_len"] - len(prompt))
        reply = []
        for token in [token for token in prompt if token < self.vocab_size][1 + skip :][:limit]:
            if token == given.get("end_id"):
                break
            reply.append(token)
            if any(reply[-len(word) :] == word for word in stops):
                break
        return reply

    def outputs(self, given, prompt, beams):
        width = max(map(len, beams))
        outputs = {
            "output_ids": np.array([beam + [-1] * (width - len(beam)) for beam in beams], np.int32),
            "sequence_length": np.array(list(map(len, beams)), np.int32),
        }
        if given.get("return_log_probs"):
            outputs["output_log_probs"] = np.full((len(beams), width), -0.5, np.float32)
            outputs["cum_log_probs"] = -0.5 * outputs["sequence_length"].astype(np.float32)
        if given.get("return_context_logits"):
            outputs["context_logits"] = np.full((len(prompt), self.vocab_size), 1, np.float32)
        if given.get("return_generation_logits"):
            outputs["generation_logits"] = np.full((len(beams), width, self.vocab_size), 2, np.float32)
        return outputs
