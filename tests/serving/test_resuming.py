"""Several sequences, log-probabilities and the capture file, with a reasoning budget and an engine in this process."""

import asyncio
import json
import os

import pytest

from tests.support.formats import QUESTION, chat_template, own_checkpoint
from tritok import Processor, TritokError
from tritok.contract.messages import Notices
from tritok.errors import EngineError
from tritok.postprocessing.tokens import Score
from tritok.serving import capture
from tritok.serving.engine_client.engine import Step
from tritok.serving.events import Tally
from tritok.serving.service import Service
from tritok.serving.sharing import Admission


@pytest.fixture(scope="module")
def processor():
    template = chat_template("", "<think>{{ m.reasoning_content }}</think>")
    return Processor.from_pretrained(own_checkpoint(template), backend="transformers")


class Generation:
    def __init__(self, prompt, steps, cached_tokens):
        self.prompt, self.cached_tokens, self.is_closed = prompt, cached_tokens, False
        self._steps = list(steps)

    async def next_step(self):
        if not self._steps:
            raise EngineError("It broke.")
        sequence, text = self._steps.pop(0)
        ids = list(text.encode())
        return Step({sequence: ids}, last=not self._steps, scores=[Score(-1.0)] * len(ids) * self.prompt.reply.logprobs)

    def close(self, is_ending):
        self.is_closed = True


class Engine:
    """Each request gets the next list of steps, and each step is a sequence's number and its text."""

    def __init__(self, *requests):
        self._requests, self.generations = list(requests), []

    async def generation(self, prompt, passed):
        self.generations.append(Generation(prompt, self._requests.pop(0), cached_tokens=3 + len(self.generations)))
        return self.generations[-1]


def serve(processor, engine, capture_path="", **fields):
    settings = processor.preprocessor.settings
    halves = processor.postprocessor, processor.preprocessor
    service = Service(settings, engine, Admission(8), *halves, Notices(), str(capture_path))
    try:
        return asyncio.run(service.serve([{"messages": QUESTION, "thinking_token_budget": 2, **fields}], None))
    finally:
        assert all(generation.is_closed for generation in engine.generations)
        if service.capture:
            service.capture.close()


def test_each_sequence_has_its_own_budget_and_the_prompt_counts_once(processor, tmp_path):
    first = [(0, "<think>abcd"), (1, "<think>e</think>Early."), (2, "<think>fghi"), (0, "ignored")]
    engine = Engine(first, [(0, "One.")], [(0, "Three.")])
    events = serve(processor, engine, tmp_path / "capture", num_return_sequences=3, temperature=1)
    replies = [(event.delta.reasoning, event.delta.text) for event in events]
    assert replies == [("ab", "One."), ("e", "Early."), ("fg", "Three.")]
    lines = [json.loads(line) for line in (tmp_path / "capture").read_text().splitlines()]
    assert [(line["index"], line["raw_reply"]) for line in lines] == [
        (number, f"<think>{thought}</think>{text}") for number, (thought, text) in enumerate(replies)
    ]
    tally = Tally()
    for event in events:
        tally.add(event)
    assert (tally.input_tokens, tally.cached_tokens) == (len(engine.generations[0].prompt.ids), 3)
    assert (tally.reasoning_tokens, tally.output_tokens) == (5, sum(len(line["raw_reply"]) for line in lines))
    assert [generation.prompt.sequences for generation in engine.generations] == [3, 1, 1]


def test_logprobs_list_every_counted_token_and_the_forced_ones_are_certain(processor):
    [event] = serve(processor, Engine([(0, "<think>abcd")], [(0, "Hi")]), logprobs=True)
    tokens = event.delta.logprobs
    assert "".join(token["token"] for token in tokens) == "<think>ab</think>Hi"
    assert [token["logprob"] for token in tokens] == [-1.0] * 9 + [0.0] * 8 + [-1.0] * 2
    assert [token["offset"] for token in tokens] == list(range(event.output_tokens))


def test_a_failure_of_the_second_request_is_no_reply_and_is_captured(processor, tmp_path):
    with pytest.raises(EngineError, match="It broke"):
        serve(processor, Engine([(0, "<think>abcd")], []), tmp_path / "capture")
    line = json.loads((tmp_path / "capture").read_text())
    assert (line["raw_reply"], line["finish_reason"]) == ("<think>ab</think>", None)


def test_a_capture_that_cannot_be_written_fails_no_request(processor, tmp_path, caplog):
    [event] = serve(processor, Engine([(0, "Hi")]), tmp_path / "gone" / "capture")
    assert event.delta.text == "Hi" and "is missing some requests" in caplog.text


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to(path.with_name("other"))])
def test_only_a_plain_file_is_captured_to(tmp_path, monkeypatch, make):
    monkeypatch.setenv(capture.VARIABLE, "")
    make(tmp_path / "capture")
    with pytest.raises(TritokError, match="Cannot capture to"):
        capture.turn_on(tmp_path / "capture")
    assert not (tmp_path / "other").exists()
