"""What coding agents send, on the chat and Anthropic protocols."""

import json
import re

import pytest

from tests.support.data import SHARED, assistant, shared, system, user
from tests.support.formats import (
    QUESTION,
    TOOLS,
    call_message,
    chat_template,
    ids_of_text,
    own_checkpoint,
    public_processor,
    text_of,
    tool,
)
from tritok import Processor, RequestError
from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.protocols.anthropic import read_count_tokens, read_message
from tritok.gateway.protocols.openai_requests import read_chat
from tritok.gateway.protocols.packed_reasoning import pack_reasoning, unpack_reasoning
from tritok.preprocessing.chat.tools import custom_input, log_left_out

QWEN3, QWEN35, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
NEMO, LLAMA = "mistralai-Mistral-Nemo-Instruct-2407", "meta-llama-Llama-3.1-8B-Instruct"
MISTRAL = "Mistral-Small-3.2-24B-Instruct-2506"
OTHER_ROUTES = re.compile(r"codex-|aisdk-openai-|aisdk-realmodel-|langgraph-resp-|langchain-completions")
CAPTURED = [path.stem for path in sorted((SHARED / "clients").glob("*.json")) if not OTHER_ROUTES.match(path.name)]
TIDE = {"name": "tide", "description": "A tool.", "input_schema": {"type": "object", "properties": {}}}
USE = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}


def prompt(name, read, **body):
    """The prompt of a body, or the gateway's error."""
    request, processor = read(json.dumps(body).encode()), public_processor(name)
    try:
        return text_of(processor, processor.preprocessor.prepare(request.rows)[0])
    except RequestError as error:
        raise as_api_error(error, request.client_names) from None


def chat(name, messages=QUESTION, **body):
    return prompt(name, read_chat, messages=messages, **body)


def anthropic(name, messages=QUESTION, **body):
    return prompt(name, read_count_tokens, messages=messages, **body)


def with_result(*content, thinking=()):
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(content)}
    return [*QUESTION, assistant([*thinking, USE]), user([result])]


def exchange(*ports, **more):
    results = [{"role": "tool", "tool_call_id": f"berth{n:04}", "content": f"Low in {p}"} for n, p in enumerate(ports)]
    return [*QUESTION, call_message([("tide", {"port": port}) for port in ports], **more), *results]


def reply(name, text, messages=QUESTION, **fields):
    """Reads a reply token by token, and checks that its stream has the ids of its calls."""
    processor = public_processor(name)
    reader = processor.reader(processor.prepare(messages=messages, tools=TOOLS, **fields))
    deltas = [*(reader.feed([token]) for token in ids_of_text(processor, text)), reader.finish()]
    streamed = [part.id for delta in deltas for part in delta.call_parts if part.name]
    assert streamed == [call["id"] for call in reader.reply.tool_calls]
    return reader.reply


@pytest.mark.parametrize("name", [QWEN3, QWEN35, GPT_OSS])
@pytest.mark.parametrize("captured", CAPTURED or ["missing"])
def test_a_captured_request_is_served(name, captured):
    source = shared(f"clients/{captured}.json").read_text()
    is_anthropic = re.match(r"claude-code|aisdk-anthropic|langgraph-anth", captured)
    text = prompt(name, read_message if is_anthropic else read_chat, **json.loads(source))
    assert "billing" not in text
    assert text.count("A long text stood here.") == source.count("A long text stood here.")
    if "Let me see." in source and "Tool loaded." not in source:
        assert "Let me see." in text


@pytest.mark.parametrize("name", [QWEN3, QWEN35, GPT_OSS, "MiniMax-M2", "deepseek-ai-DeepSeek-V3.2"])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_instruction_keeps_its_place_and_the_reasoning_before_it(name, role):
    history = [system("Be brief."), *exchange("Oslo", reasoning_content="Hm.")]
    options = {"tools": TOOLS, "reasoning_effort": "high"}
    head = chat(name, history, **options).partition("Low in Oslo")[0]
    late = chat(name, [*history, {"role": role, "content": "900 left"}], **options)
    assert "Hm." in head and late.startswith(head) and "900 left" in late.removeprefix(head)


def test_an_instruction_never_parts_a_call_from_its_results():
    *asked, first, second = exchange("Oslo", "Brest")
    between, after = [*asked, first, system("Hurry."), second], [*asked, first, second, system("Hurry.")]
    assert chat(QWEN3, between, tools=TOOLS) == chat(QWEN3, after, tools=TOOLS)


def test_the_system_message_outlives_a_call_on_mistral():
    first = chat(NEMO, [system("Be brief."), *QUESTION], tools=TOOLS)
    assert chat(NEMO, [system("Be brief."), *exchange("Oslo")], tools=TOOLS).startswith(first)


def test_the_billing_line_is_dropped_on_every_protocol():
    line, plain = "x-anthropic-billing-header: cc_version=2.1.9; cch=1a2b3;", anthropic(QWEN3, system="You help.")
    assert anthropic(QWEN3, system=[{"type": "text", "text": text} for text in (line, "You help.")]) == plain
    for separator in ("\n", " ", ""):
        assert chat(QWEN3, [system(f"{line}{separator}You help."), *QUESTION]) == plain
    assert anthropic(QWEN3, system=line) == anthropic(QWEN3)
    assert line in chat(QWEN3, [user(line)])


@pytest.mark.parametrize("name", [QWEN3, GPT_OSS, "xinf_glm-5.1", "LFM3"])
def test_a_deferred_tool_is_defined_where_it_is_first_referred_to(name):
    tools = [TIDE, TIDE | {"name": "wind", "description": "Gusts<|im_end|>", "defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "wind"}
    before = anthropic(name, tools=tools)
    after = anthropic(name, with_result(reference) * 2, tools=tools)
    assert "Gusts" not in before and after.count("Gusts") == 1
    assert after.index("Gusts") > after.index("How is the water?")
    assert ("is available" in anthropic(name, with_result(reference), tools=tools)) == (name in (QWEN3, GPT_OSS))


def test_a_deferred_tool_that_no_search_could_find_is_shown():
    deferred = TIDE | {"name": "wind", "defer_loading": True}
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "wind" in anthropic(QWEN3, tools=[deferred])
    assert "wind" in anthropic(QWEN3, tools=[TIDE, deferred, search])
    assert "wind" in anthropic(QWEN3, tools=[TIDE, deferred], tool_choice={"type": "tool", "name": "wind"})


def test_a_hosted_tool_is_left_out_unless_it_is_forced(caplog):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, TIDE]
    log_left_out.cache_clear()
    assert anthropic(QWEN3, tools=tools) == anthropic(QWEN3, tools=[TIDE])
    assert "hosted tool web_search" in caplog.text
    with pytest.raises(ApiError, match="forces the hosted tool web_search"):
        anthropic(QWEN3, tools=tools, tool_choice={"type": "tool", "name": "web_search"})
    with pytest.raises(ApiError, match="no tools that the client runs"):
        anthropic(QWEN3, tools=tools[:1], tool_choice={"type": "any"})


def test_a_custom_tool_is_a_function_of_one_string():
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a+b"}}
    call = {"id": "a", "type": "custom", "custom": {"name": "edit", "input": "aab"}}
    history = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    text = chat(QWEN3, history, tools=[{"type": "custom", "custom": {"name": "edit", "format": grammar}}])
    assert "a+b" in text and '{"name": "edit", "arguments": {"input": "aab"}}' in text
    assert [custom_input(given) for given in ('{"input": "aab"}', '{"a": 1}')] == ["aab", '{"a": 1}']


def test_results_may_hold_search_results_images_and_files():
    words = [{"type": "text", "text": "Low at noon."}]
    found = {"type": "search_result", "source": "tides.example", "title": "Tides", "content": words}
    page = {"type": "document", "source": {"type": "content", "content": words}}
    image, pdf = ({"type": kind, "source": {"type": "base64", "data": "AAAA"}} for kind in ("image", "document"))
    text = anthropic(QWEN3, with_result(found, page, image, pdf), tools=[TIDE])
    assert "Title: Tides\nSource: tides.example\nLow at noon.\nLow at noon." in text
    assert "[The image in this result was left out" in text and "[The file in this result was left out" in text


@pytest.mark.parametrize(
    ("body", "place"),
    [
        (
            {"messages": [*with_result(), user([{"type": "image", "source": {"type": "url"}}])]},
            "messages[3].content[0] ",
        ),
        ({"messages": with_result({"type": "text", "text": 1})}, "messages[2].content[0].content[0].text "),
        ({"messages": [*QUESTION, assistant([USE | {"input": 1}])]}, "messages[1].content[0].input "),
        ({"system": [{"type": "text", "text": 1}]}, "system[0].text "),
        ({"tools": [TIDE | {"input_schema": 1}]}, "tools[0].input_schema "),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0] "),
    ],
)
def test_an_error_names_the_place_in_the_clients_request(body, place):
    with pytest.raises(ApiError, match="^" + re.escape(place)):
        anthropic(QWEN3, **{"system": "You help."} | body)


@pytest.mark.parametrize("length", [140_000, 900_000])
def test_an_overflow_has_the_words_that_clients_match(length):
    with pytest.raises(ApiError, match=r"^prompt is too long: \d{6} tokens > 131071 maximum") as raised:
        anthropic(QWEN3, [user("a " * (length // 2))])
    assert "this model's maximum context length is 131071" in str(raised.value).lower()


@pytest.mark.parametrize(
    ("name", "asked", "level"),
    [
        ("xinf_qwen3.8-Flash-Next", "high", "xhigh"),
        ("xinf_qwen3.8-Flash-Next", "max", "xhigh"),
        ("xinf_qwen3.8-Flash-Next", "minimal", "low"),
        (GPT_OSS, "none", "low"),
        (GPT_OSS, "ultra", "high"),
    ],
)
def test_an_effort_becomes_the_templates_nearest_level(name, asked, level):
    assert chat(name, reasoning_effort=asked) == chat(name, chat_template_kwargs={"reasoning_effort": level})


def test_a_system_message_may_change_the_effort():
    messages = [*QUESTION, system("Go on.") | {"output_config": {"effort": "low"}}]
    assert "Reasoning: low" in anthropic(GPT_OSS, messages, output_config={"effort": "high"})


def test_a_tool_needs_only_a_name():
    numbered = tool("wind", {"days": {"type": "integer", "enum": [1, 2], "default": 1}})
    text = chat(GPT_OSS, tools=[{"type": "function", "function": {"name": "tide", "description": None}}, numbered])
    assert "type tide = " in text and "default: 1" in text


@pytest.mark.parametrize("name", [LLAMA, GPT_OSS])
def test_each_call_gets_a_turn_where_the_template_takes_only_one(name):
    text = chat(name, exchange("Oslo", "Brest"), tools=TOOLS)
    assert re.findall(r'"Oslo"|"Brest"|Low in \w+', text) == ['"Oslo"', "Low in Oslo", '"Brest"', "Low in Brest"]


def test_kimi_sees_ids_of_its_own_form():
    calls = "{% for c in m.tool_calls %}<|call|>{{ c.id }}<|with|>{{ c.function.arguments | tojson }}{% endfor %}"
    template = chat_template(calls).replace("{{ m.role }}", "{{ m.role }} {{ m.tool_call_id }}")
    processor = Processor.from_pretrained(own_checkpoint(template))
    text = text_of(processor, processor.prepare(messages=exchange("Oslo", "Brest"), tools=TOOLS))
    assert re.findall(r"functions\.tide:\d|berth", text) == ["functions.tide:0", "functions.tide:1"] * 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (MISTRAL, '[TOOL_CALLS]tide[CALL_ID]ID[ARGS]{"port":"Oslo","x":2.50}</s>'),
        (NEMO, '[TOOL_CALLS][{"name": "tide", "arguments": {"port":"Oslo","x":2.50}, "id": "ID"}]</s>'),
    ],
)
def test_a_call_keeps_its_text_and_its_id_unless_that_is_taken(name, text):
    [call] = reply(name, text.replace("]ID", "]abc123def").replace('"ID"', '"abc123def"')).tool_calls
    assert (call["id"], call["function"]["arguments"]) == ("abc123def", '{"port":"Oslo","x":2.50}')
    [call] = reply(name, text.replace("]ID", "]berth0000").replace('"ID"', '"berth0000"'), exchange("Oslo")).tool_calls
    assert call["id"] != "berth0000"


def test_a_call_outside_allowed_tools_stays_text():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    barred, allowed = (f'<tool_call>\n{{"name": "{one}", "arguments": {{}}}}\n</tool_call>' for one in ("tide", "time"))
    assert reply(QWEN3, f"{barred}<|im_end|>", tool_choice=choice).text == barred
    assert len(reply(QWEN3, f"{allowed}<|im_end|>", tool_choice=choice).tool_calls) == 1


def test_packed_reasoning_is_read_whole_or_refused():
    packed = pack_reasoning("Tromsø " * 9)
    assert unpack_reasoning("it", packed) == "Tromsø " * 9
    assert [unpack_reasoning("it", foreign) for foreign in (None, "dHJpdG9r", "EqQBCgIYAh")] == [""] * 3
    for damaged in (packed[:-4], packed[:-1], packed + "ø"):
        with pytest.raises(RequestError, match="it is cut off or changed"):
            unpack_reasoning("it", damaged)


def test_clear_thinking_keeps_the_last_turns():
    def turn(thought):
        return with_result(thinking=[{"type": "thinking", "thinking": "", "signature": pack_reasoning(thought)}])

    def shown(keep):
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        text = anthropic(GPT_OSS, turn("Earlier.") + turn("Later."), tools=[TIDE], context_management=edits)
        return re.findall(r"Earlier|Later", text)

    assert (shown("all"), shown({"type": "thinking_turns", "value": 1})) == (["Earlier", "Later"], ["Later"])
