"""Formats that someone wrote: --reply-format, and a checkpoint's `response_template`."""

import json

import pytest

from tests.support.formats import QUESTION, TOOLS, chat_template, ids_of_text, own_checkpoint, public_checkpoint, read
from tritok import Processor
from tritok.cli import main
from tritok.errors import TritokError

# It shows tools to the model, and cannot write a call.
NO_CALLS = chat_template("") + "{# <|do|> <|done|> #}"
REPLY = '<why>Hm.</why>I will look.<|do|>tide:{"port": "Oslo"}<|done|><|over|>'
READING = ("I will look.", "Hm.", [("tide", {"port": "Oslo"})])
FORMAT = {
    "reasoning_open": "<why>",
    "reasoning_close": "</why>",
    "calls": [{"open": "<|do|>{name}:", "close": "<|done|>"}],
}
AS_YAML = 'reasoning_open: <why>\nreasoning_close: </why>\ncalls:\n  - open: "<|do|>{name}:"\n    close: <|done|>\n'
RESPONSE_TEMPLATE = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "thinking": {"open": "<why>", "close": "</why>"},
        "content": {"close": "<|over|>"},
        "tool_calls": {
            "open_pattern": r"<\|do\|>(?P<name>\w+):",
            "close": "<|done|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def reading(processor, text=REPLY):
    return read(processor, processor.prepare(messages=QUESTION, tools=TOOLS), ids_of_text(processor, text), 1)


def saved(tmp_path, text, encoding="utf-8"):
    (tmp_path / "format").write_text(text, encoding=encoding)
    return tmp_path / "format"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", [json.dumps(FORMAT), AS_YAML, json.dumps(RESPONSE_TEMPLATE)], ids=["json", "yaml", "hf"]
)
def test_a_users_format_is_read(tmp_path, caplog, text, encoding):
    processor = Processor.from_pretrained(own_checkpoint(NO_CALLS), reply_format=saved(tmp_path, text, encoding))
    assert reading(processor) == READING
    assert not caplog.text


def test_a_checkpoints_response_template_is_used():
    assert reading(Processor.from_pretrained(own_checkpoint(NO_CALLS, response_template=RESPONSE_TEMPLATE))) == READING


def test_a_response_template_that_does_not_read_the_templates_calls_is_passed_over(caplog):
    template = chat_template("{% for c in calls %}<|run|>{{ c.name }}<|on|>{{ c.arguments | tojson }}{% endfor %}")
    processor = Processor.from_pretrained(own_checkpoint(template, response_template=RESPONSE_TEMPLATE))
    assert "response_template in tokenizer_config.json is not used" in caplog.text
    assert reading(processor, "<|run|>time<|on|>{}") == ("", "", [("time", {})])


def test_without_a_format_the_warning_names_the_flag(caplog):
    Processor.from_pretrained(own_checkpoint(NO_CALLS))
    assert "--reply-format" in caplog.text
    caplog.clear()
    Processor.from_pretrained(own_checkpoint(NO_CALLS), tool_parser="none")
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"calls": [', "not valid JSON .*line 1"),
        ('{"call": []}', "Did you mean calls"),
        ("{}", "no markers"),
        ('{"reasoning_open": "<a>"}', "Give both"),
        ('{"calls": [{"syntax": "xml"}]}', "one of json, python, gemma, tags"),
        ('{"calls": [{"syntax": "python", "open": "<a>"}]}', r"has no \{name\}"),
        ('{"calls": [{"open": "<a>{nmae}"}]}', r"\{nmae\}"),
        ('{"calls": [{"after_text": "no"}]}', "true or false"),
        ('{"fields": {"tool_calls": {"open": "<a>", "content": "kv-lines"}}}', "reads calls as kv-lines"),
    ],
)
def test_a_broken_format_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(TritokError, match=f"--reply-format cannot be used: .*({words})"):
        Processor.from_pretrained(own_checkpoint(NO_CALLS), reply_format=saved(tmp_path, text))


def test_inspect_shows_the_format_with_a_sample_and_its_output_is_a_format_file(tmp_path, capsys):
    folder = str(public_checkpoint("MiniMax-M2"))
    assert main(["inspect", folder]) == 0
    assert "<minimax:tool_call>" in capsys.readouterr().out
    assert main(["inspect", folder, "--json"]) == 0
    output = capsys.readouterr().out
    report = json.loads(output)
    assert report["tool_parser"] == "derived"
    sample = report["reply_sample"]
    assert sample["reasoning"] in sample["written"] and sample["calls"][0]["name"] in sample["written"]

    processor = Processor.from_pretrained(own_checkpoint(NO_CALLS), reply_format=saved(tmp_path, output))
    assert reading(processor, "<think>" + sample["written"])[2] == [tuple(call.values()) for call in sample["calls"]]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "Oslo"}}</tool_call>'),
        ("qwen3_xml", "<tool_call><function=tide><parameter=port>Oslo</parameter></function></tool_call>"),
        ("glm45", "<tool_call>tide<arg_key>port</arg_key><arg_value>Oslo</arg_value></tool_call>"),
        ("glm4", 'tide\n{"port": "Oslo"}'),
        ("llama3_json", '{"name": "tide", "parameters": {"port": "Oslo"}}'),
        ("mistral", '[TOOL_CALLS]tide[ARGS]{"port": "Oslo"}'),
    ],
)
def test_the_released_parser_names_override_the_template(parser, text):
    folder = public_checkpoint("meetkai-functionary-medium-v3.1")
    processor = Processor.from_pretrained(folder, tool_parser=parser, reasoning_parser="think")
    assert reading(processor, f"<think>Hm.</think>{text}") == ("", "Hm.", READING[2])
