"""Spellings that stray from a format but have one plain meaning, and turns of several blocks."""

import json
from dataclasses import replace

import pytest

from tests.support.formats import QUESTION, TOOLS, ids_of_text, public_checkpoint, public_processor, read, tool
from tests.support.guides import ENGINES, followed, processor_for
from tritok.formats.cursor import End
from tritok.formats.parser import ReplyParser

LLAMA, QWEN, GEMMA = "meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen3-0.6B", "google-gemma-4-31B-it"
DEEPSEEK, LFM, XLAM = "deepseek-ai-DeepSeek-V4-Flash-0731", "LFM2.5-Instruct", "vllm_xlam_qwen"
INKLING, MUSE, GIGA = "thinkingmachines-Inkling", "muse-glimmer", "GigaChat3-10B-A1.8B"
COMMAND = "CohereForAI-c4ai-command-r-plus-tool_use"
OSLO, DAYS, TIME = ("tide", {"port": "Oslo"}), ("tide", {"days": 7}), ("time", {})
JSON = '{"name": "tide", "arguments": {"port": "Oslo"}}'
INKLING_CALL = '<|content_invoke_tool_json|>{"name":"tide","args":{"port":"Oslo"}}<|end_message|>'
GIGA_CALL = "<|message_sep|>\n\nfunction call<|role_sep|>\n"


def deepseek(body, name="tide"):
    return f'<｜DSML｜tool_calls>\n<｜DSML｜invoke name="{name}">\n{body}\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'


def parameter(key, value, attribute=' string="false"'):
    return f'<｜DSML｜parameter name="{key}"{attribute}>{value}</｜DSML｜parameter>'


def lfm(calls):
    return f"<|tool_call_start|>{calls}<|tool_call_end|>"


def muse(name):
    invoke = f'<atem:invoke name="{name}">\n<atem:parameter name="port">Oslo</atem:parameter>\n</atem:invoke>'
    return f" to={name}<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>"


def prepared(name, text, tools=TOOLS, **fields):
    processor = public_processor(name)
    prompt = processor.prepare(messages=QUESTION, tools=tools, **fields)
    return processor, prompt, [*ids_of_text(processor, text), prompt.end_id]


def reading(name, text, tools=TOOLS, **fields):
    processor, prompt, ids = prepared(name, text, tools, **fields)
    whole = read(processor, prompt, ids)
    assert whole == read(processor, prompt, ids, 1) == read(processor, prompt, ids, 5)
    return whole


def parsed(name, text, end=End.DONE):
    parser = ReplyParser(prepared(name, "")[1].reply)
    pieces = [piece for char in text for piece in parser.feed(char).call_pieces]
    return parser, pieces + parser.finish(end).call_pieces


CALLS = [
    (LLAMA, f'{JSON} ; {{"name": "time", "parameters": {{}}}}', [OSLO, TIME]),
    (LLAMA, '{"name": "tide", "parameters": {"port": "a}; b"}}', [("tide", {"port": "a}; b"})]),
    (
        "Kimi-K2-Thinking",
        '<|tool_calls_section_begin|> <|tool_call_begin|> tide:0 <|tool_call_argument_begin|> {"days": 7} '
        "<|tool_call_end|> <|tool_calls_section_end|>",
        [DAYS],
    ),
    ("Mistral-Small-3.2-24B-Instruct-2506", '[TOOL_CALLS] tide [ARGS] {"days": 7}', [DAYS]),
    (INKLING, INKLING_CALL, [OSLO]),
    (INKLING, "time" + INKLING_CALL, [OSLO]),
    (INKLING, 'tide<|content_invoke_tool_json|>{"args":{"days":7},"name":"tide"}<|end_message|>', [DAYS]),
    (DEEPSEEK, '<｜DSML｜tool_calls><｜DSML｜invoke name="time"/></｜DSML｜tool_calls>', [TIME]),
    (DEEPSEEK, deepseek('{"port": "Oslo"}'), [OSLO]),
    (DEEPSEEK, deepseek('{"arguments": {"port": "Oslo"}}'), [OSLO]),
    (DEEPSEEK, deepseek(parameter("days", 7, attribute="")), [DAYS]),
    (DEEPSEEK, deepseek(parameter("arguments", '{"port": "Oslo"}')), [OSLO]),
    (DEEPSEEK, deepseek(parameter("input", '{"port": "Oslo"}', ' string="true"')), [OSLO]),
    (DEEPSEEK, deepseek(parameter("input", '{"other": 1}')), [("tide", {"input": {"other": 1}})]),
    (GEMMA, "<|tool_call>call:tide{port:Oslo}<tool_call|><|tool_call>:tide{days:7}<tool_call|>", [OSLO, DAYS]),
    (GEMMA, '<|tool_call>call:tide(days=7)<tool_call|><|tool_call>call:tide(port="Oslo")<tool_call|>', [DAYS, OSLO]),
    (LFM, lfm(f"[{JSON}, {JSON}]") + lfm(JSON), [OSLO] * 3),
    (LFM, lfm("[tide(days=07, code=007)]"), [("tide", {"days": 7, "code": "007"})]),
    (LFM, lfm("[tide(port='a\nb', code=\"it's\")]"), [("tide", {"port": "a\nb", "code": "it's"})]),
    (LFM, lfm("[tide(port='sed -n '1,2p' f', days=7)]"), [("tide", {"port": "sed -n '1,2p' f", "days": 7})]),
    (LFM, lfm("[tide(port='f('a', days=1)')]"), [("tide", {"port": "f('a', days=1)"})]),
    (LFM, lfm("[tide(port='Ann's', code='''a 'b'\n''')]"), [("tide", {"port": "Ann's", "code": "a 'b'\n"})]),
    ("vllm_llama4_pythonic", '<|python_start|>[tide(port="Oslo")]<|python_end|>', [OSLO]),
    (XLAM, f"```json\n[{JSON}]\n```", [OSLO]),
    ("vllm_granite", f"<tool_call>[{JSON}]", [OSLO]),
    (MUSE, muse("tide.tide"), [OSLO]),
    (MUSE, muse("tide").replace("</atem:invoke>", '</atem:invoke><atem:invoke name="time"/>'), [OSLO, TIME]),
    (GIGA, GIGA_CALL + JSON + "<|message_sep|>", [OSLO]),
    (
        COMMAND,
        'Action:\n```json\n[{"tool_name": "tide", "parameters": {"days": 7}}]\n```',
        [DAYS],
    ),
]


@pytest.mark.parametrize(("name", "text", "calls"), CALLS)
def test_another_spelling_is_read_and_a_cut_invents_no_call(name, text, calls):
    flat = [tool("tide", {"port": {"type": "string"}, "days": {"type": "integer"}, "code": {"type": "string"}})]
    tools = [*flat, TOOLS[1]]
    assert reading(name, text, tools) == ("", "", calls)
    processor, prompt, ids = prepared(name, text, tools)
    for length in range(1, len(ids)):
        for plan in (prompt, replace(prompt, reply=replace(prompt.reply, max_tokens=length))):
            found = read(processor, plan, ids[:length])[2]
            assert found == calls[: len(found)], length


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (LLAMA, f"Like this:\n```json\n{JSON}\n```"),
        (XLAM, f"Like this:\n```json\n[{JSON}]\n```\nShall I?"),
        (XLAM, '```json\n[{"name": "Ann", "arguments": {}}]\n```'),
        ("vllm_llama4_pythonic", "[tide{days: 7}]"),
        (LFM, lfm("[tide(port='a' + 'b')]")),
        (LFM, lfm("[tide(port='a', 'b')]")),
        (GEMMA, "<|tool_call>call:tide{port:Oslo days:7}<tool_call|>"),
        (GEMMA, "Hm.<channel|>Nine."),
        (QWEN, "Write <think>and</think> so."),
        ("ibm-granite-granite-3.3-2B-Instruct", "<response>XML</response>"),
    ],
)
def test_what_only_looks_like_markup_stays_text(name, text):
    assert reading(name, text) == (text, "", [])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "call"),
    [
        (GIGA, GIGA_CALL + JSON),
        (COMMAND, 'Action:\n```json\n[\n    {"tool_name": "tide", "parameters": {"port": "Oslo"}}\n]```'),
    ],
)
def test_a_forced_call_fits_a_format_that_starts_with_a_stop_token_or_a_fence(name, call, engine):
    processor = processor_for(public_checkpoint(name), engine)
    tools = [tool("tide", {"port": {"type": "string"}}, ["port"])]
    prompt = processor.prepare(messages=QUESTION, tools=tools, tool_choice="required")
    ids = followed(processor, prompt, call.removeprefix(prompt.reply.opening))
    assert ids[-1] == prompt.end_id and read(processor, prompt, ids, 1) == ("", "", [OSLO])


def test_an_argument_that_the_tool_has_is_no_wrapper():
    tools = [tool("tide", {"input": {"type": "object"}, "port": {"type": "string"}})]
    text = deepseek(parameter("input", '{"port": "Oslo"}'))
    assert reading(DEEPSEEK, text, tools)[2] == [("tide", {"input": {"port": "Oslo"}})]


@pytest.mark.parametrize(
    ("name", "text", "right"),
    [
        (
            "llm-jp-llm-jp-4.1-8b-thinking",
            "<|channel|> analysis<|message|> Hm.<|end|><|start|> assistant<|channel|> final<|message|> Nine.",
            ("Nine.", "Hm.", []),
        ),
        (MUSE, " to=user<|message|>Wait.<|eom|><|start|>assistant" + muse("tide"), ("Wait.", "", [OSLO])),
        (
            INKLING,
            INKLING_CALL + "<|message_model|><|content_thinking|>Hm.<|end_message|><|message_model|>"
            "<|content_text|>Done.<|end_message|><|message_model|><|content_thinking|>So.<|end_message|>",
            ("Done.", "Hm.So.", [OSLO]),
        ),
        (GEMMA, "<|channel>thought\n<channel|>Nine.<channel|>", ("Nine.", "", [])),
        (GEMMA, "<|channel><|channel>thought\nHm.<channel|>Nine.", ("Nine.", "Hm.", [])),
        (GEMMA, "Nine.<|channel>thought\nHm.<channel|>", ("Nine.", "Hm.", [])),
        (QWEN, "<think><think>Hm.</think>Nine.", ("Nine.", "Hm.", [])),
        ("openai-gpt-oss-120b", "<|channel|>commentary to=assistant<|channel|>final<|message|>9", ("9", "", [])),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>Hm.</think><response>Nine.</response>", ("Nine.", "Hm.", [])),
        (GIGA, "Wait." + GIGA_CALL + JSON, ("Wait.", "", [OSLO])),
    ],
)
def test_blocks_come_in_any_order(name, text, right):
    assert reading(name, text) == right


def test_an_empty_block_is_dropped_although_the_prompt_closed_one():
    off = {"enable_thinking": False}
    assert reading(QWEN, "<think>\n\n</think>\n\nNine.", chat_template_kwargs=off) == ("Nine.", "", [])


def test_a_token_before_calls_ends_the_turn_unless_a_call_follows():
    processor, prompt, ids = prepared(GIGA, "Nine.<|message_sep|>\n\nuser<|role_sep|>\nThanks")
    [separator] = ids_of_text(processor, "<|message_sep|>")
    assert separator not in prompt.stop_ids and prompt.end_id != separator
    assert separator in processor.prepare(messages=QUESTION).stop_ids
    reader = processor.reader(prompt)
    reader.feed(ids[:-1])
    assert reader.ended and reader.finish().finish_reason == "stop" and reader.reply.text == "Nine."


def test_json_arguments_are_kept_as_written_and_only_the_rest_is_repaired():
    written = '{ "port":"\\u00d8\\/\\ud83e\\udda9" ,"x":[2.50,1e2, -0],\n"z":0.12345678901234567890}'
    for arguments, right in ((written, written), ("{'a':True,\"b\":[1,],}", '{"a":true,"b":[1]}')):
        parser, pieces = parsed(QWEN, f'<tool_call>{{"name": "tide", "arguments": {arguments}}}</tool_call>')
        assert [call.arguments for call in parser.calls] == ["".join(piece.arguments for piece in pieces)] == [right]
        json.loads(right)


@pytest.mark.parametrize(
    ("name", "text", "call_id", "follows"),
    [
        ("Mistral-Small-3.2-24B-Instruct-2506", "[TOOL_CALLS]time[CALL_ID]abc123def[ARGS]{}", "abc123def", False),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            '[TOOL_CALLS][{"name": "time", "arguments": {}, "id": "abc123def"}]',
            "abc123def",
            True,
        ),
        ("openai-gpt-oss-120b", "<|channel|>analysis to=functions.time<|message|>{}", "", False),
    ],
)
def test_the_id_that_the_model_wrote_is_kept(name, text, call_id, follows):
    parser, pieces = parsed(name, text)
    assert ([call.id for call in parser.calls], pieces[0].id_follows) == ([call_id], follows)


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        (QWEN, f"<tool_call>{JSON}</tool_call>", 0),
        (QWEN, "<think><tool_call>{broken</think>No.", 0),
        (QWEN, "Well. <tool_call>tide(days=7)</tool_call>", 1),
        (QWEN, '<tool_call>{"name": "tide", "arguments": {7}}</tool_call>\n' * 2, 2),
        ("Qwen3-Coder", "<tool_call>\n<function=tide>\nOslo\n</function>\n</tool_call>", 1),
        (LLAMA, '{"name": "tide", "parameters": {7}}', 1),
        (LLAMA, '{"name": "Ann"}', 0),
        (INKLING, "<|content_text|>A<|end_message|><|message_model|><|content_text|>B<|end_message|>", 0),
        (GIGA, "Nine.<|message_sep|>", 0),
        (GIGA, GIGA_CALL + "{broken", 1),
    ],
)
def test_calls_that_cannot_be_read_are_counted(name, text, count):
    assert parsed(name, text)[0].unread_calls == count


def test_a_call_that_the_token_limit_cuts_is_not_counted():
    assert parsed(QWEN, '<tool_call>{"name": "tide", "argu', End.CUT)[0].unread_calls == 0
