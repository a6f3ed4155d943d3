"""The `model.py` of stand-ins for NVIDIA's three stages, with their habits. Its tensors say which stage it is.

The parameter `patch` names a change that a user has made to the stage, or a fault of its engine.
"""

import json
import random
import threading
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def response(**outputs):
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])


def ints(value):
    return np.array(value, np.int32)


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
        self.patch = self.parameters.get("patch", "")
        self.inputs = {entry["name"] for entry in config["input"]}
        self.decoupled = config.get("model_transaction_policy", {}).get("decoupled")
        if self.patch == "no eos":
            raise ValueError("Input None is not valid. Should be a string, a list/tuple of strings")
        if "input_ids" not in self.inputs:
            from tokenizers import Tokenizer

            folder = Path(self.parameters["tokenizer_dir"])
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            self.eos = json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]

    def execute(self, requests):
        if self.patch == "hangs":
            threading.Event().wait()
        responses = []
        for request in requests:
            given = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
            if "QUERY" in given:
                responses.append(self.preprocess(given))
            elif "TOKENS_BATCH" in given:
                ids = given["TOKENS_BATCH"][0][: given["SEQUENCE_LENGTH"][0]].tolist()
                responses.append(response(OUTPUT=np.array([self.tokenizer.decode(ids).encode()], object)))
            elif self.decoupled:
                *steps, last = self.generate(given)
                for step in steps:
                    request.get_response_sender().send(step)
                request.get_response_sender().send(last, FINAL)
            else:
                responses += self.generate(given)
        return responses or None

    def preprocess(self, given):
        text = given["QUERY"][0].decode()
        if self.patch == "lower case":
            text = text.lower()
        ids = self.tokenizer.encode(text, add_special_tokens=self.parameters["add_special_tokens"] != "false").ids
        if self.patch == "adds bos":
            ids = ids[:1] + ids
        end_id = self.tokenizer.token_to_id(self.eos)
        if self.patch == "pads with text":
            np.pad(np.array(ids), (0, 0), "constant", constant_values=(0, "<|im_end|>"))
        words = [word.decode() for word in given.get("STOP_WORDS_DICT", ())]
        encoded = [self.tokenizer.encode(word, add_special_tokens=self.patch == "bos in words").ids for word in words]
        flat = [token for word in encoded for token in word] or [0]
        ends = np.cumsum([len(word) for word in encoded if word]).tolist()
        outputs = {
            "INPUT_ID": ints([ids]),
            "REQUEST_INPUT_LEN": ints([[len(ids)]]),
            "REQUEST_OUTPUT_LEN": given["REQUEST_OUTPUT_LEN"][None],
            "STOP_WORDS_IDS": ints([[flat, ends + [-1] * (len(flat) - len(ends))]]),
            "OUT_END_ID": ints([given.get("END_ID", [end_id])]),
            "OUT_PAD_ID": ints([[end_id]]),
        }
        changes = {
            "float ids": {"INPUT_ID": np.array([ids], np.float32)},
            "flat ids": {"INPUT_ID": ints(ids)},
            "end as text": {"OUT_END_ID": np.array([[self.eos.encode()]], object)},
        }
        return response(**outputs | changes.get(self.patch, {}))

    def generate(self, given):
        """It writes its prompt again, and then what `then` lists. When it samples, it shuffles that."""
        broken = Path(self.parameters["gpt_model_path"]) / "broken"
        if broken.exists():
            error = f"Encountered an error in forward function: {broken.read_text()}"
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError(error))]
        prompt = given["input_ids"].tolist()
        script = prompt[1:] + json.loads(self.parameters.get("then", "[]"))
        if given.get("runtime_top_k", 1) > 1 and self.patch != "greedy":
            seed = int(given.get(self.parameters.get("reads", "seed"), 0))
            if self.patch == "one generator":
                seed = None
            random.Random(seed).shuffle(script)
        stops = []
        if "stop_words_list" in given and self.patch != "no stop words":
            ids, ends = given["stop_words_list"].tolist()
            stops = [ids[start:end] for start, end in zip([0, *ends], ends, strict=False) if end > 0]
        reply = []
        for token in script[: int(given["request_output_len"])]:
            if token == given.get("end_id"):
                break
            reply.append(token)
            if any(reply[-len(word) :] == word for word in stops):
                break
        if given.get("streaming"):
            chunks = [[token] for token in reply] or [[]]
        elif given.get("exclude_input_in_output"):
            chunks = [reply]
        else:
            chunks = [prompt + reply]
        return [response(output_ids=ints([[chunk]]), sequence_length=ints([[len(chunk)]])) for chunk in chunks]
