"""The public Python API."""

import doctest
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import tritok
from tests.support.data import ROOT, assistant, make_folder, user
from tritok import Collator, Processor, RequestError, TritokError

START, END = 256, 257
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Tromsø"}}</tool_call>'


def text_of(prompt):
    return bytes(token for token in prompt.input_ids[0].tolist() if token < START).decode()


@pytest.mark.parametrize("name", ["Processor", "Collator", "RequestError"])
def test_the_examples_in_the_docstrings_run(smollm, name):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(getattr(tritok, name)):
        runner.run(example)
    assert (runner.failures, runner.tries > 0) == (0, True)


@pytest.mark.parametrize(("page", "printed"), [("README.md", "The Nile."), ("docs/python.md", "is Paris.")])
def test_the_examples_in_the_docs_run(smollm, page, printed):
    code, *_ = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert printed in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


def test_it_imports_neither_triton_nor_torch(byte_model):
    code = (
        f"import sys, tritok; p = tritok.Processor.from_pretrained({str(byte_model)!r});"
        "p.reader(p.prepare(messages=[{'role': 'user', 'content': 'Hi'}])).finish();"
        "print([m for m in ('torch', 'transformers', 'tritonclient', 'grpc', 'pytriton') if m in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_a_prompt_is_plain_integers(byte_model):
    processor, messages = Processor.from_pretrained(byte_model), [user("Hi")]
    prompt = processor.prepare(messages=messages, tools=None, end_id=np.array([33]), max_tokens=np.int64(5))
    assert (prompt.input_ids.dtype, prompt.input_ids.shape, prompt.input_ids[0, 0]) == (np.int32, (1, 21), START)
    assert json.dumps([prompt.end_id, prompt.pad_id, prompt.stop_ids]) == "[257, 257, [257, 33]]"
    assert processor.prepare(messages=json.dumps(messages)).input_ids.tolist() == prompt.input_ids.tolist()
    assert processor.prepare(prompt_ids=prompt.input_ids[0]).input_ids.tolist() == prompt.input_ids.tolist()
    for fields, words in (({"text_input": ["a", "b"]}, "must be a string"), ({"prompt": "a"}, "Did you mean text_in")):
        with pytest.raises(RequestError, match=words):
            processor.prepare(**fields)


def test_a_reader_gives_deltas_and_then_the_whole_reply(byte_model):
    processor = Processor.from_pretrained(byte_model, reasoning_parser="think")
    reader = processor.reader(processor.prepare(messages=[user("Hi")], tools=TOOLS))
    ids = list(f"<think>潮</think>Well.{CALL}".encode())
    deltas = [reader.feed(ids[:8]), reader.feed(np.array([ids[8:]]))]
    assert not reader.ended
    deltas += [reader.feed([END, 65]), reader.finish(), reader.feed([66]), reader.finish()]
    reply = reader.reply
    assert (reader.ended, reply.reasoning, reply.text, reply.finish_reason) == (True, "潮", "Well.", "tool_calls")
    assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)) == ("潮", "Well.")
    [call] = reply.tool_calls
    assert (call["type"], call["function"]) == ("function", {"name": "tide", "arguments": '{"port": "Tromsø"}'})
    with pytest.raises(ValueError, match="one row"):
        reader.feed(np.zeros((2, 3), np.int32))


def test_flags_are_those_of_serve(byte_model, tmp_path):
    template = make_folder(tmp_path, {"t.jinja": "{{ messages[0].content }}!"}) / "t.jinja"
    for given in (template, str(template), template.read_text()):
        assert (
            text_of(Processor.from_pretrained(byte_model, chat_template=given).prepare(messages=[user("Hi")])) == "Hi!"
        )
    for flags, words in (({"max_word": 1}, "Did you mean max_words"), ({"device": "cpu"}, "no flag")):
        with pytest.raises(TritokError, match=words):
            Processor.from_pretrained(byte_model, **flags)


class TestRequestDefaults:
    def test_they_fill_in_only_what_a_request_leaves_out(self, byte_model):
        defaults = {"max_tokens": 7, "random_seed": 1, "temperature": 0.5, "stop_words": ["x"]}
        processor = Processor.from_pretrained(byte_model, request_defaults=defaults)
        plain = processor.prepare(text_input="Hi", stop_words=[])
        assert (plain.reply.max_tokens, plain.options["seed"], plain.reply.stop_strings) == (7, 1, ["x"])
        own = processor.prepare(text_input="Hi", max_tokens=9, seed=2, stop_words="y")
        assert (own.reply.max_tokens, own.options["seed"], own.reply.stop_strings) == (9, 2, ["y"])
        assert "temperature" not in processor.prepare(text_input="Hi", temperature=0).options

    def test_a_templates_variables_are_merged_and_do_not_refuse_a_text(self, byte_model):
        defaults = '{"chat_template_kwargs": {"opening": "a", "ending": "b"}, "tool_choice": "required"}'
        processor = Processor.from_pretrained(byte_model, request_defaults=defaults)
        assert text_of(processor.prepare(messages=[user("Hi")], chat_template_kwargs={"ending": "c"})).endswith("\nac")
        assert text_of(processor.prepare(messages=[user("Hi")])).endswith("\nab")
        assert text_of(processor.prepare(text_input="Hi")) == "Hi"
        assert processor.prepare(messages=[user("Hi")], tools=TOOLS).options["guided_decoding_guide"]

    def test_a_requests_own_guide_replaces_the_whole_default_one(self, byte_model):
        defaults = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a+"}
        processor = Processor.from_pretrained(byte_model, request_defaults=defaults)
        assert processor.prepare(text_input="Hi").options.items() >= defaults.items()
        assert (
            "guided_decoding_guide" not in processor.prepare(text_input="Hi", guided_decoding_guide_type="json").options
        )

    @pytest.mark.parametrize(
        ("defaults", "words"),
        [
            ("{max_tokens: 5}", "not valid JSON"),
            ("[5]", "a JSON object"),
            ({"max_token": 5}, "Did you mean max_tokens"),
            ({"colour": 5}, "no field"),
            ({"max_tokens": 0}, "max_tokens is 0"),
            ({"stream": True}, "each request's own"),
            ({"messages": [user("Hi")]}, "each request's own"),
            ({"end_id": [999]}, "in the vocabulary"),
            ({"min_tokens": 9, "max_tokens": 5}, "at most max_tokens"),
            ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "not a valid regex"),
            ({"chat_template_kwargs": {"messages": 1}}, "cannot set messages"),
        ],
    )
    def test_bad_ones_stop_the_start(self, byte_model, defaults, words):
        with pytest.raises(TritokError, match=f"--request-defaults cannot be used: .*{words}"):
            Processor.from_pretrained(byte_model, request_defaults=defaults)


def test_the_collator_trains_on_what_a_plugin_makes_and_leaves_the_data_alone(byte_model):
    example = {"messages": [user("Hi ada@example.org"), assistant("Yes")]}
    plugins = [ROOT / "examples/house_prompt.py", ROOT / "examples/redact.py"]
    [ids] = Collator.from_pretrained(byte_model, return_tensors="np", plugin=plugins)([example])["input_ids"].tolist()
    assert example == {"messages": [user("Hi ada@example.org"), assistant("Yes")]}
    [served] = Processor.from_pretrained(byte_model, plugin=plugins).prepare(messages=example["messages"][:1]).input_ids
    assert ids[: len(served)] == served.tolist()
    assert b"Harbour Ferries" in bytes(token for token in ids if token < START)
