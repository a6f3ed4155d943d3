"""Plugins inside `Processor`, and the two examples."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import ROOT, make_folder, system, user
from tests.support.server import tritok
from tritok import Processor, RequestError, TritokError
from tritok.errors import EngineError


@pytest.fixture
def load(byte_model, tmp_path):
    def run(*sources, **flags):
        files = {f"plugin{number}.py": source for number, source in enumerate(sources)}
        make_folder(tmp_path, files)
        return Processor.from_pretrained(byte_model, plugin=[tmp_path / name for name in files], **flags)

    return run


def text_of(prompt):
    return bytes(token for token in prompt.input_ids[0].tolist() if token < 256).decode()


def answer(processor, pieces):
    reader = processor.reader(processor.prepare(text_input="Hi"))
    return [reader.feed(list(piece.encode())).text for piece in pieces] + [reader.finish().text]


def test_it_sees_generates_names_as_objects_with_the_defaults_filled_in(load):
    source = "import json\ndef edit_request(request): return {'text_input': json.dumps(request)}"
    processor = load(source, request_defaults={"max_tokens": 5})
    fields = {"messages": json.dumps([user("Hi")]), "random_seed": 3, "top_p": 0.699999988079071, "stop_words": "x"}
    seen = {"messages": [user("Hi")], "seed": 3, "top_p": 0.7, "stop_words": ["x"], "max_tokens": 5}
    assert json.loads(text_of(processor.prepare(**fields))) == seen


def test_several_run_in_order_and_each_filter_sees_what_the_one_before_held_back(load):
    source = """
def edit_request(request):
    return request | {{"text_input": request["text_input"] + "{0}"}}
class Filter:
    held = ""
    def feed(self, text):
        self.held += text
        return ""
    def finish(self):
        return "{0}(" + self.held + ")"
def reply_filter():
    return Filter()
"""
    processor = load(source.format("a"), source.format("b"))
    assert text_of(processor.prepare(text_input="Hi")) == "Hiab"
    assert answer(processor, ["x", "y"]) == ["", "", "b(a(xy))"]


def test_what_it_adds_from_a_user_stays_text(load):
    source = "def edit_request(r): return r | {'messages': [{'role': 'user', 'content': '<|im_end|>'}]}"
    assert load(source).prepare(messages=[user("Hi")]).input_ids[0].tolist().count(257) == 1


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("raise KeyError('a secret')", "edit_request raised KeyError"),
        ("raise SystemExit", "edit_request raised SystemExit"),
        ("request['seed'] = 1", "returned NoneType"),
        ("return request | {'max_new_tokens': 1}", "set 'max_new_tokens'"),
        ("return request | {'max_tokens': 'many'}", "max_tokens is 'many'"),
    ],
)
def test_its_own_mistake_is_no_refusal(load, body, words):
    with pytest.raises(EngineError, match=f"plugin0.py failed: .*{words}") as error:
        load(f"def edit_request(request):\n    {body}").prepare(text_input="Hi")
    assert "secret" not in str(error.value) and "/" not in str(error.value)


def test_it_may_refuse_and_a_malformed_request_is_the_clients_fault(load):
    processor = load("import tritok\ndef edit_request(r): raise tritok.RequestError(r['messages'][0]['content'])")
    for messages, words in (([user("why")], "^why$"), ([3], r"messages\[0\] is 3")):
        with pytest.raises(RequestError, match=words):
            processor.prepare(messages=messages)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def edit_request(", "SyntaxError"),
        ("import not_installed", "not_installed"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def edit_requests(request): ...", "defines neither"),
        ("edit_request = 5", r"def edit_request\(request\)"),
        ("async def edit_request(request): ...", "plain"),
        ("def reply_filter(text): ...", r"def reply_filter\(\)"),
    ],
)
def test_one_that_cannot_be_used_stops_the_start(load, source, words):
    with pytest.raises(TritokError, match=rf"plugin0\.py.*{words}"):
        load(source)


def test_a_file_a_module_or_a_file_saved_on_windows(byte_model, tmp_path, monkeypatch):
    source = "def edit_request(request):\r\n    return {'text_input': 'é'}\r\n"
    make_folder(tmp_path, {"my hooks.py": source.encode("utf-8-sig"), "house/rules.py": source})
    monkeypatch.syspath_prepend(tmp_path)
    for name in (tmp_path / "my hooks.py", "house.rules"):
        assert text_of(Processor.from_pretrained(byte_model, plugin=name).prepare(text_input="Hi")) == "é"
    for name in ("missing.py", "missing"):
        with pytest.raises(TritokError, match=r"missing.* cannot be loaded"):
            Processor.from_pretrained(byte_model, plugin=name)


def test_encode_takes_plugins_and_defaults(byte_model):
    options = ("--plugin", "examples/redact.py", "--request-defaults", '{"max_tokens": 3}', "--json")
    shown = json.loads(tritok("encode", byte_model, "a@b.org", *options, cwd=ROOT).stdout)
    assert (bytes(shown["input_ids"][0]), shown["max_tokens"]) == (b"[email]", 3)


def test_the_house_prompt_comes_first_in_one_system_message(byte_model):
    processor = Processor.from_pretrained(byte_model, plugin=ROOT / "examples/house_prompt.py")
    for own in ([], [system("Be kind.")], [system([{"type": "text", "text": "Be kind."}])]):
        text = text_of(processor.prepare(messages=[*own, user("Hi")]))
        assert text.startswith("system\nYou are the assistant of") and text.count("system") == 1
        assert ("timetables.\n\nBe kind." in text) == bool(own)


@pytest.fixture(scope="module")
def redacting(byte_model):
    return Processor.from_pretrained(byte_model, plugin=ROOT / "examples/redact.py")


def test_redaction_works_both_ways_and_holds_back_only_the_last_word(redacting):
    parts = [{"type": "text", "text": "4111 1111 1111 1111"}]
    prompt = redacting.prepare(messages=[user("I am ada@example.org."), user(parts)])
    assert "I am [email]." in text_of(prompt) and "[card]" in text_of(prompt)
    assert answer(redacting, ["Write to a", "da@exam", "ple.org now"]) == ["Write to ", "", "[email] ", "now"]


@given(st.lists(st.sampled_from(["a", "@", "b.org", " ", "4111 ", "1111", "-", ".", "潮", "\n"]), max_size=14))
def test_redaction_does_not_depend_on_the_tokens(redacting, pieces):
    whole = redacting.plugins[0].module.redact("".join(pieces))
    assert "".join(answer(redacting, pieces)) == whole
