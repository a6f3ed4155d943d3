"""Media through a real Triton."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.utils
from PIL import Image

import tritok
from tests.media.families import SMOLVLM
from tests.media.samples import asking, image_file, image_url, noise, text, tone
from tests.media.site import Site
from tests.support.data import assistant, user
from tests.support.gateway import Gateway
from tests.support.server import Served, as_body
from tritok.contract import media_tensor

QUESTION = "What colour is this image? Answer in one word."
WHOLE = {"do_image_splitting": False}


def test_smolvlm_names_a_colour():
    with Served(SMOLVLM, "--dtype", "float32", openai=True) as server:
        body = {"messages": asking(Image.new("RGB", (200, 200), "red"), QUESTION), "mm_processor_kwargs": WHOLE}
        curl = ["curl", "-sS", "--noproxy", "*", f"{server.url}/v2/models/ensemble/generate", "-d", "@-"]
        sent = json.dumps(as_body(body | {"max_tokens": 8, "temperature": 0}))
        reply = json.loads(subprocess.run(curl, input=sent, capture_output=True, text=True, check=True).stdout)
        assert "red" in reply["text_output"].lower() and reply["finish_reason"] == "stop"

        messages = asking(Image.new("RGB", (200, 200), "blue"), QUESTION)
        options = {"max_tokens": 8, "temperature": 0, "extra_body": {"mm_processor_kwargs": WHOLE}}
        completion = Gateway(server.openai_port).chat(messages, **options)
        assert "blue" in completion.choices[0].message.content.lower()
        assert completion.usage.prompt_tokens == reply["num_input_tokens"] > 64


class TestQwen2VL:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(family):
        with Served(family("qwen2_vl").folder, "--allowed-media-hosts=127.0.0.1", "--max-fetch-seconds=120") as server:
            yield server

    def test_text_loads_no_torch(self, server):
        server.generate(messages=[user('Describe an "image" of audio.')], max_tokens=1)
        assert not [area for area in server.stub("preprocessing").memory_maps() if "libtorch" in area.path]

    def test_concurrent_streams_equal_their_solo_replies(self, server, family):
        model = family("qwen2_vl")
        prompts = [(noise(280, 280), "What is this?"), ("Describe", noise(56, 140, 1)), ("Only text",)]
        options = {"max_tokens": 48, "temperature": 0, "ignore_eos": True, "skip_special_tokens": False}
        solo = [server.generate(messages=asking(*items), **options)["text_output"] for items in prompts]
        assert solo[0] == model.processor.tokenizer.decode(model.reply(model.reference(*prompts[0]), 48))

        # A long stream keeps the model busy, so that the others must take turns.
        neighbour = server.events(messages=asking(noise(112, 56), "Hi"), **options | {"max_tokens": 20_000})
        next(neighbour)
        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(lambda items: server.stream(messages=asking(*items), **options), prompts))
        neighbour.close()
        assert [reply["text_output"] for reply in together] == solo

    def test_evaluation_ids_are_what_the_engine_gets(self, server, family):
        prompts = [asking("One", noise(100, 70), "two", noise(60, 60)), asking("Only text")]
        collator = tritok.Collator.from_pretrained(family("qwen2_vl").folder, mode="eval", return_tensors="np")
        batch = collator([{"messages": [*messages, assistant("Red.")]} for messages in prompts])
        outputs = ["INPUT_ID", "REQUEST_INPUT_LEN"]
        sent = server.infer("preprocessing", outputs, MESSAGES=[[json.dumps(messages)] for messages in prompts])
        for row, (length,) in enumerate(sent["REQUEST_INPUT_LEN"]):
            assert sent["INPUT_ID"][row, :length].tolist() == batch["input_ids"][row, -length:].tolist()
            assert batch["attention_mask"][row].sum() == length

    def test_a_slow_url_holds_up_no_other_request(self, server):
        asked, release, picture = threading.Semaphore(0), threading.Event(), image_file(noise(56, 56))

        def slow(handler):
            asked.release()
            release.wait(60)
            handler.answer(picture)

        def ask(*parts):
            return server.generate(messages=[user([*parts])], max_tokens=2, temperature=0)

        inline = ask(*asking(picture)[0]["content"])
        with Site(slow=slow, quick=picture) as site, ThreadPoolExecutor(4) as pool:
            waiting = [pool.submit(ask, image_url(site.url("slow"))) for _ in range(4)]
            assert all(asked.acquire(timeout=60) for _ in waiting)
            assert ask(text("Hi"))["num_output_tokens"]
            assert ask(*asking(picture)[0]["content"]) == ask(image_url(site.url("quick"))) == inline
            assert not any(request.done() for request in waiting)
            release.set()
            assert [request.result() for request in waiting] == [inline] * 4

    def test_the_workers_run_side_by_side(self, server):
        prompts = [asking(noise(56, 28 * n), "Hi") for n in (2, 3, 4)] + [asking("Hi")]

        def ask(messages):
            return server.generate(messages=messages, max_tokens=1, temperature=0)

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(ask, prompts * 20)) == list(map(ask, prompts)) * 20

    def test_refusals(self, server):
        assert "cannot be decoded" in server.refusal(messages=asking(b"not an image"))
        assert "only text and image" in server.refusal(messages=asking(tone(1)))

    @pytest.mark.parametrize(
        "data", [b"\x09" * 40, media_tensor.pack({"max_new_tokens": np.ones(1)})], ids=["noise", "name"]
    )
    def test_the_engine_takes_only_media_as_media(self, server, data):
        tensors = {"input_ids": [[1]], "input_lengths": [[1]], "request_output_len": [[1]]}
        with pytest.raises(tritonclient.utils.InferenceServerException, match="multimodal_data is not"):
            list(server.infer_stream("tensorrt_llm", **tensors, multimodal_data=np.frombuffer(data, np.uint8)[None]))


def test_a_true_ensemble_takes_a_batch_with_and_without_media(family):
    model = family("qwen2_audio")
    with Served(model.folder, "--backend", "echo", "--no-streaming") as server:
        prompts = [(tone(1), "What is this?"), ("Only text",)]
        messages = [[json.dumps(asking(*items))] for items in prompts]
        reply = server.infer("ensemble", messages=messages, ignore_eos=[[True]] * 2)
    assert reply["num_input_tokens"].ravel().tolist() == [model.reference(*p)["input_ids"].shape[1] for p in prompts]
    assert b"Audio 1: \nWhat is this?" in reply["text_output"].ravel()[0]
