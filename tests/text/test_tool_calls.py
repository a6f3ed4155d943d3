"""Tool calls and reasoning, out of a reply's ids."""

import json
import re
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tritok.checkpoint.tokenizer.token_bytes import TokenBytes
from tritok.contract.prompt import ReplyPlan
from tritok.formats.cursor import End
from tritok.formats.parser import ReplyParser
from tritok.formats.spec import CALL_FORMATS, PLAIN_JSON, REASONING_FORMATS, ReplyFormat
from tritok.postprocessing.reader import Reader

TOKEN = re.compile(r"(</?(?:think|tool_call|arg_key|arg_value)>|<\|\w+\|>|\[[A-Z_]+\])")
FORMATS = {name: known.format for name, known in CALL_FORMATS.items()} | {"required": ReplyFormat(calls=(PLAIN_JSON,))}
FORMATS = {name: REASONING_FORMATS["think"].joined(own).with_tokens(TOKEN) for name, own in FORMATS.items()}
MARKERS = sorted({token for written in FORMATS.values() for token in written.tokens})
# A token for each byte, so that a reply can be cut anywhere, and a special token for each marker.
TABLE = TokenBytes([*(bytes([n]) for n in range(256)), *map(str.encode, MARKERS)], range(256, 256 + len(MARKERS)))
TYPES = {"tide": {"port": ["string"], "code": ["string"], "days": ["integer"], "unit": ["null", "string"]}}


def encode(text, special=None):
    """With a parser's name in `special`, its markers are special tokens, and so are reasoning's."""
    tokens = FORMATS[special].tokens if special else ()
    return [n for part in TOKEN.split(text) for n in ([256 + MARKERS.index(part)] if part in tokens else part.encode())]


def plan_for(parser, reasoning="", **changes):
    written = FORMATS[parser].as_json()
    plan = ReplyPlan(format=written, reasoning_start=reasoning, tool_names=["tide", "time"], argument_types=TYPES)
    return replace(plan, **changes)


def read(plan, ids, cuts=()):
    """The content, reasoning, calls and finish reason."""
    reply = Reader(TABLE, plan)
    deltas = [*(reply.feed(ids[a:b]) for a, b in pairwise([0, *cuts, len(ids)])), reply.finish(cut=False)]
    assert not any(delta.tool_calls or delta.finish_reason for delta in deltas[:-1])
    found = [call["function"] for call in deltas[-1].tool_calls]
    calls = [(call["name"], json.loads(call["arguments"])) for call in found]
    return "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas), calls, deltas[-1].finish_reason


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def qwen3_xml(name, arguments):
    inner = "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def glm45(name, arguments):
    inner = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{bare(v)}</arg_value>\n" for k, v in arguments.items())
    return f"<tool_call>{name}\n{inner}</tool_call>"


def listed(calls):
    return json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls], ensure_ascii=False)


def each(write, between="\n", before=""):
    return lambda calls: before + between.join(write(*call) for call in calls)


def llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


def glm4(name, arguments):
    return f"{name}\n{json.dumps(arguments)}"


# Each way to write calls: the parser, the writer, and whether text may come first.
STYLES = {
    "hermes": ("hermes", each(hermes), True),
    "qwen3_xml": ("qwen3_xml", each(qwen3_xml), True),
    "glm45": ("glm45", each(glm45), True),
    "mistral list": ("mistral", lambda calls: "[TOOL_CALLS] " + listed(calls), True),
    "mistral args": ("mistral", each(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{json.dumps(a)}", ""), True),
    "mistral ids": ("mistral", each(lambda n, a: f"[TOOL_CALLS]{n}[CALL_ID]a1b2c3d4e[ARGS]{json.dumps(a)}", ""), True),
    "llama bare": ("llama3_json", each(llama, "; "), False),
    "llama tagged": ("llama3_json", each(llama, "\n", "<|python_tag|>"), True),
    "glm4 bare": ("glm4", each(glm4, "<|assistant|>"), False),
    "glm4 after text": ("glm4", each(glm4, "<|assistant|>", "<|assistant|>"), True),
    "required": ("required", listed, False),
}
HARD = 'Tromsø 🦩 "}]\\\n <tool_call></tool_call> [TOOL_CALLS] </parameter> </arg_value> </think>.'
CALLS = [("tide", {"port": HARD, "code": "12", "days": -3, "more": [1.5e-9, True, None, {}]}), ("time", {})]
every_style = pytest.mark.parametrize("style", STYLES)


def sample(style):
    parser, write, text_first = STYLES[style]
    content = "I'll look <up> [it]." if text_first else ""
    return plan_for(parser, reasoning="possible"), f"<think>\n潮 < x\n</think>\n\n{content}\n{write(CALLS)}", content


@every_style
@pytest.mark.parametrize("special", [False, True])
def test_a_cut_at_any_position_changes_nothing(style, special):
    plan, text, content = sample(style)
    ids = encode(text, special and STYLES[style][0])
    for cuts in [(), range(len(ids)), *([n] for n in range(len(ids)))]:
        assert read(plan, ids, cuts) == (content, "潮 < x", CALLS, "tool_calls")


@every_style
@pytest.mark.parametrize("special", [False, True])
def test_the_token_limit_leaves_only_finished_calls_and_no_markup(style, special):
    plan, text, content = sample(style)
    parser, write, _ = STYLES[style]
    special = special and parser
    ids, start = encode(text, special), len(encode(text.removesuffix(write(CALLS)), special))
    # In a list, a call is finished before the bracket.
    ends = [start + len(encode(write(CALLS[:count]).removesuffix("]"), special)) for count in (1, 2)]
    for limit in range(start + 1, len(ids) + 1):
        finished = CALLS[: sum(limit >= end for end in ends)]
        cut = replace(plan, max_tokens=limit)
        assert read(cut, ids) == read(cut, ids, range(0, limit, 5)) == (content, "潮 < x", finished, "length"), limit


def test_a_call_that_the_prompt_began_is_read_from_its_middle():
    ids = encode(json.dumps(CALLS[0][1]))
    plan = plan_for("mistral", opening="[TOOL_CALLS]tide[ARGS]")
    assert read(plan, ids, range(len(ids))) == ("", "", CALLS[:1], "tool_calls")
    for limit in range(1, len(ids)):
        assert read(replace(plan, max_tokens=limit), ids) == ("", "", [], "length")


def test_the_parser_gives_a_calls_name_and_arguments_as_they_come():
    parser = ReplyParser(plan_for("qwen3_xml"))
    parts = ("<tool_call>\n<function=tide>\n", "<parameter=port>\nTrom", "sø\n</parameter>\n</function>\n</tool_call>")
    given = [parser.feed(part).call_pieces for part in parts] + [parser.finish(End.DONE).call_pieces]
    assert [piece.name for piece in given[0] if piece.name] == ["tide"]
    so_far = "".join(piece.arguments for piece in given[0] + given[1])
    assert so_far.startswith('{"port": "Tro')
    assert "".join(piece.arguments for pieces in given for piece in pieces) == '{"port": "Tromsø"}'


@every_style
def test_without_parallel_calls_only_the_first_counts(style):
    plan, text, _ = sample(style)
    assert read(replace(plan, parallel_tool_calls=False), encode(text))[2] == CALLS[:1]


TIME = hermes("time", {})


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"name":"tide","arguments":{}}</tool_call>', "", [("tide", {})]),
        ("hermes", f"One.\n{TIME}\nTwo.\n{TIME}\nThree.\n", "One.\nTwo.\nThree.", [("time", {})] * 2),
        ("hermes", f"One.{TIME} Two.", "One. Two.", [("time", {})]),
        ("hermes", f"\n{TIME}\nDone.", "Done.", [("time", {})]),
        ("hermes", f"The tag <tool_call> opens:\n{TIME}", "The tag <tool_call> opens:", [("time", {})]),
        ("hermes", '<tool_call>{"name": "time"}<tool_call>{"name": "tide"}', "", [("time", {}), ("tide", {})]),
        ("hermes", '<tool_call>{"name": "tide", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("tide", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"a": "\n"}}</tool_call>', "", [("tide", {"a": "\n"})]),
        ("hermes", "<tool_call>{'name': 'tide', 'arguments': {'a': True,}}</tool_call>", "", [("tide", {"a": True})]),
        ("llama3_json", '{\n  "type": "function", "name": "time", "parameters": {}}', "", [("time", {})]),
        ("llama3_json", '{"name": "time"} {"name": "Ada"}', '{"name": "Ada"}', [("time", {})]),
        ("llama3_json", "<|python_tag|>print(1)", "print(1)", []),
        ("glm4", "\nHello", "Hello", []),
        ("glm4", "\nOne.<|assistant|>\nTwo.", "One.\nTwo.", []),
        ("glm45", "<tool_call>tide<arg_key>days</arg_key><arg_value>2</arg_value>", "", [("tide", {"days": 2})]),
        (
            "qwen3_xml",
            qwen3_xml("tide", {"port": " a\n\n", "code": '"7"', "unit": "None", "days": "soon", "x": "True"}),
            "",
            [("tide", {"port": " a\n\n", "code": '"7"', "unit": None, "days": "soon", "x": True})],
        ),
        ("qwen3_xml", qwen3_xml("tide", {"port": "", "unit": "5"}), "", [("tide", {"port": "", "unit": "5"})]),
    ],
)
def test_what_models_write(parser, text, content, calls):
    ids = encode(text, parser)
    expected = content, "", calls, "tool_calls" if calls else "stop"
    assert read(plan_for(parser), ids) == read(plan_for(parser), ids, range(len(ids))) == expected


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", " Write <tool_call> before a call. \n"),
        ("hermes", '<tool_call>{"name": tide}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"a": 1e999}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": [1]}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 5000 + "</tool_call>"),
        ("qwen3_xml", "Write <tool_call> before a call."),
        ("glm45", "Write <tool_call> before a call."),
        ("llama3_json", '{"name": "Ada", "born": 1815} is the record.'),
        ("llama3_json", '{"name": "Ada", "born": 18'),
        ("glm4", "tide\nis a noun."),
    ],
    ids=lambda value: value[:60],
)
def test_what_is_no_call_stays_text_even_at_the_token_limit(parser, text):
    ids = encode(text)
    assert read(plan_for(parser), ids) == (text, "", [], "stop")
    assert read(plan_for(parser, max_tokens=len(ids)), ids) == (text, "", [], "length")


def test_half_a_call_is_text_when_the_model_ended_it():
    for parser, text in (("hermes", '<tool_call>{"name": "ti'), ("hermes", "a <tool_"), ("glm45", "<tool_call>tide")):
        assert read(plan_for(parser), encode(text)) == (text, "", [], "stop")


def test_a_continued_glm_reply_keeps_its_first_space():
    assert read(plan_for("glm4", continues_text=True), encode(" is low"))[0] == " is low"


def test_text_is_not_held_back_for_a_call_that_may_come():
    reply = Reader(TABLE, plan_for("hermes", reasoning="possible"))
    given_out = [reply.feed(encode(text)).text for text in ("Low", " tide <", "b> ", "<tool_call>{")]
    assert given_out == ["Low", " tide", " <b>", ""]


@pytest.mark.parametrize(
    ("start", "text", "reasoning", "content"),
    [
        ("open", "add them</think>7", "add them", "7"),
        ("open", "\n<think>\nadd them\n</think>\n\n7\n", "add them", "7\n"),
        ("open", "add th", "add th", ""),
        ("midway", " them\n</think>7", " them", "7"),
        ("possible", "<think>\n\n</think>\n\n7", "", "7"),
        ("possible", " 7 <think>a</think>", "", " 7 <think>a</think>"),
        ("possible", "<think>a</think>b</think>", "a", "b</think>"),
        ("possible", "<thin", "", "<thin"),
        ("possible", f"<think>{TIME}</think>7", TIME, "7"),
        ("", "7", "", "7"),
    ],
)
def test_reasoning(start, text, reasoning, content):
    for special in (None, "hermes"):
        ids = encode(text, special)
        for cuts in [range(len(ids)), *([n] for n in range(len(ids)))]:
            assert read(plan_for("hermes", reasoning=start), ids, cuts) == (content, reasoning, [], "stop")


SCRAPS = [*MARKERS, *'{}[]";\\< \n', "tide", "tide\n", '{"name": "tide"}', "{}", "<function=tide>", "</function>"]
SCRAPS += ["<parameter=a>", "</parameter>", "潮", "END"]


@pytest.mark.parametrize("parser", FORMATS)
@settings(max_examples=60)
@given(st.lists(st.sampled_from(SCRAPS), max_size=14), st.integers(1, 120), st.sampled_from(["", "possible", "open"]))
def test_chunking_never_matters_for_any_text(parser, scraps, limit, reasoning):
    plan = plan_for(parser, max_tokens=limit, reasoning=reasoning, stop_strings=["END"])
    ids = encode("".join(scraps))
    assert read(plan, ids) == read(plan, ids, range(len(ids))) == read(plan, ids, range(0, len(ids), 7))


def work(plan, text, parser):
    """Calls of functions, and steps of generators."""
    count = 0

    def on_event(*_):
        nonlocal count
        count += 1

    ids = encode(text, parser)
    sys.setprofile(on_event)
    try:
        read(plan, ids, range(len(ids)))
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("style", [style for style in STYLES if style != "required"])
def test_work_grows_with_the_length_and_no_faster(style):
    parser, write, _ = STYLES[style]
    plan, opener = plan_for(parser, reasoning="possible"), FORMATS[parser].calls[0].opening
    for make in (
        lambda n: write([("tide", {"port": "a" * n})]),
        lambda n: write([("time", {})] * n),
        lambda n: (opener + '{"a') * n,
        lambda n: "<think>" + " <" * n + "</think>" + " " * n + "a" + " \n" * n,
    ):
        assert work(plan, make(80), parser) < 4.4 * work(plan, make(20), parser)
