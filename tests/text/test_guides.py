"""Guides in the model's own format, followed with llguidance and with xgrammar."""

import json

import jsonschema
import pytest

from tests.support.data import checkpoint, make_folder, shared
from tests.support.formats import (
    QUESTION,
    TOOLS,
    ids_of_text,
    public_checkpoint,
    read,
    text_of,
    tool,
)
from tests.support.guides import ENGINES, allows, followed, processor_for
from tritok import Processor
from tritok.errors import RequestError

every_engine = pytest.mark.parametrize("engine", ENGINES)
NAMED = {"type": "function", "function": {"name": "tide"}}
OSLO = ("tide", {"port": "Oslo", "days": 2})
HEIGHT = {"type": "object", "properties": {"metres": {"type": "number"}}, "required": ["metres"]}
ANSWER_GUIDE = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": HEIGHT}
QWEN, CODER, THINKER = "Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "Qwen3.5-4B"


def ask(name, engine, **fields):
    processor = processor_for(public_checkpoint(name), engine)
    return processor, processor.prepare(messages=QUESTION, **fields)


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def reply_to(processor, prompt, text):
    """How a reply is read, if the model writes `text`, less what the prompt has already written of it."""
    opening = prompt.reply.opening
    ids = followed(processor, prompt, text.partition(opening)[2] if opening else text)
    assert ids[-1] == prompt.end_id, processor.preprocessor.tokenizer.decode(ids)
    return read(processor, prompt, ids, 1)


JSON = '{"port": "Oslo", "days": 2}'
OWN_CALLS = {
    QWEN: hermes(*OSLO),
    CODER: xml(*OSLO),
    "meta-llama-Llama-3.1-8B-Instruct": f'{{"name": "tide", "parameters": {JSON}}}',
    "unsloth-mistral-Devstral-Small-2507": f"[TOOL_CALLS]tide[ARGS]{JSON}",
    "vllm_llama4_pythonic": '[tide(port="Oslo", days=2)]',
    "openai-gpt-oss-120b": f" to=functions.tide<|channel|>commentary json<|message|>{JSON}",
    "moonshotai-Kimi-K2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>"
    f"{JSON}<|tool_call_end|><|tool_calls_section_end|>",
}


@every_engine
@pytest.mark.parametrize("name", OWN_CALLS)
def test_a_named_call_is_the_models_own(name, engine):
    processor, prompt = ask(name, engine, tools=TOOLS, tool_choice=NAMED)
    assert reply_to(processor, prompt, OWN_CALLS[name]) == ("", "", [OSLO])
    assert text_of(processor, prompt).endswith(prompt.reply.opening)
    assert followed(processor, prompt, "It is low.") == []


def test_gemmas_quotes_are_json_where_the_engine_cannot_choose_them():
    call = "<|tool_call>call:tide{days:2,port:QOsloQ}<tool_call|>"
    for engine, quote in (("llguidance", '<|"|>'), ("tags", '"'), ("ebnf", '"')):
        processor, prompt = ask("google-gemma-4-31B-it", engine, tools=TOOLS, tool_choice=NAMED)
        assert reply_to(processor, prompt, call.replace("Q", quote)) == ("", "", [OSLO])


@every_engine
@pytest.mark.parametrize(("name", "write"), [(QWEN, hermes), (CODER, xml)])
def test_required_calls_fit_the_schemas(name, write, engine):
    berth = {"anyOf": [{"$ref": "#/$defs/berth"}, {"type": "null"}]}
    near = {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}
    tide = tool(
        "tide", {"port": {"type": "string"}, "berth": berth, "days": {"type": "integer"}, "near": near}, ["port"]
    )
    tide["function"]["parameters"] |= {"$defs": {"berth": {"enum": ["1", "2"]}}, "$id": "urn:tide"}
    tools = [tide, TOOLS[1]]
    processor, prompt = ask(name, engine, tools=tools, tool_choice="required")
    arguments = {"port": "A </b>\n2", "berth": "1", "days": 3, "near": [{"port": "Oslo", "berth": None}]}
    both = write("tide", arguments) + "\n" + write("time", {})
    assert reply_to(processor, prompt, both) == ("", "", [("tide", arguments), ("time", {})])
    for wrong in ({"berth": "3"}, {"days": "soon"}, {"near": [{}]}, {"near": [{"port": "a"}] * 3}, {"extra": 1}):
        assert not allows(processor, prompt, write("tide", {"port": "Oslo"} | wrong)), wrong
    for text in ("", write("tide", {}), write("other", {}), write("time", {"port": "Oslo"})):
        assert not allows(processor, prompt, text)

    processor, prompt = ask(name, engine, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert reply_to(processor, prompt, both)[2] == [("tide", arguments)]


@every_engine
@pytest.mark.parametrize(("name", "write"), [(QWEN, hermes), (CODER, xml)])
def test_no_keyword_is_dropped_to_fit_a_grammar(name, write, engine):
    limits = {
        "days": {"type": "integer", "minimum": 2, "maximum": 9},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
    }
    processor, prompt = ask(name, engine, tools=[tool("tide", limits, limits)], tool_choice="required")
    if (name, engine) == (CODER, "ebnf"):
        write = lambda name, arguments: json.dumps([{"name": name, "arguments": arguments}])  # noqa: E731
    right = {"days": 2, "code": "NO"}
    assert reply_to(processor, prompt, write("tide", right)) == ("", "", [("tide", right)])
    for wrong in ({"days": 1}, {"code": "no"}):
        text = write("tide", right | wrong).removeprefix(prompt.reply.opening)
        assert prompt.end_id not in followed(processor, prompt, text)


def test_without_a_format_a_forced_call_is_json_with_the_name_fixed():
    processor = Processor.from_pretrained(public_checkpoint(QWEN), tool_parser="none")
    prompt = processor.prepare(messages=QUESTION, tools=TOOLS, tool_choice=NAMED)
    call = {"name": "tide", "arguments": OSLO[1]}
    is_valid = jsonschema.Draft202012Validator(json.loads(prompt.options["guided_decoding_guide"])).is_valid
    assert is_valid([call]) and not is_valid([call, call]) and not is_valid([{"name": "time", "arguments": {}}])
    assert read(processor, prompt, ids_of_text(processor, json.dumps([call]))) == ("", "", [OSLO])


GUIDES = [
    ("json", None, '{"a": "</think> <tool_call>"}'),
    ("json_schema", HEIGHT, '{"metres": 1.8}'),
    ("regex", "[0-9]/[0-9]", "1/2"),
    ("ebnf_grammar", 'root ::= "low" | "high"', "low"),
]


@pytest.mark.parametrize("engine", ["llguidance", "tags"])
@pytest.mark.parametrize(("kind", "guide", "answer"), GUIDES)
def test_a_guide_waits_for_the_end_of_reasoning(engine, kind, guide, answer):
    answer = answer.replace("</think> <tool_call>", "think")
    processor, prompt = ask(THINKER, engine, guided_decoding_guide_type=kind, guided_decoding_guide=guide)
    assert text_of(processor, prompt).endswith("assistant\n<think>\n")
    assert reply_to(processor, prompt, f"Let me <see>.\n</think>\n\n{answer}") == (answer, "Let me <see>.", [])
    assert not allows(processor, prompt, "Let me see.\n</think>\n\nNo idea.")
    assert not allows(processor, prompt, answer)


@pytest.mark.parametrize("engine", ["llguidance", "tags"])
def test_reasoning_that_the_model_may_open_is_its_own_choice(engine):
    processor, prompt = ask("Qwen-Qwen3-0.6B", engine, tools=TOOLS, tool_choice="required")
    assert reply_to(processor, prompt, f"<think>\nHm.\n</think>\n\n{hermes(*OSLO)}") == ("", "Hm.", [OSLO])
    assert reply_to(processor, prompt, hermes(*OSLO)) == ("", "", [OSLO])


@pytest.mark.parametrize(("kind", "guide", "answer"), GUIDES)
def test_where_the_engine_cannot_wait_the_prompt_closes_the_block(kind, guide, answer):
    processor, prompt = ask(THINKER, "ebnf", guided_decoding_guide_type=kind, guided_decoding_guide=guide)
    assert text_of(processor, prompt).endswith("assistant\n<think>\n\n</think>\n\n")
    assert prompt.options["guided_decoding_guide_type"] == kind
    assert reply_to(processor, prompt, answer) == (answer, "", [])


def test_the_closed_block_has_the_templates_own_ids_and_fits_the_window(tmp_path):
    template = shared("chat_templates/qwen3_5_think.jinja").read_text()
    folder = make_folder(tmp_path, {"chat_template.jinja": template}, base=checkpoint("qwen3"))
    processor = Processor.from_pretrained(folder, backend="echo", max_input_tokens=28)
    thinking_off = processor.prepare(messages=QUESTION, chat_template_kwargs={"enable_thinking": False})
    guided = processor.prepare(messages=QUESTION, guided_decoding_guide_type="json")
    assert guided.input_ids.tolist() == thinking_off.input_ids.tolist()

    longer = [*QUESTION, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "So?"}]
    assert processor.prepare(messages=longer).input_ids.size == 28
    with pytest.raises(RequestError, match="too long: 30 tokens"):
        processor.prepare(messages=longer, guided_decoding_guide_type="json")
    assert processor.prepare(messages=longer, guided_decoding_guide_type="json", truncate=True).input_ids.size < 28


def test_a_guided_answer_goes_in_the_final_channel():
    final = '<|channel|>final<|message|>{"metres": 2}'
    processor, prompt = ask("openai-gpt-oss-120b", "llguidance", **ANSWER_GUIDE)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert reply_to(processor, prompt, thought + final) == ('{"metres": 2}', "Hm.", [])
    processor, prompt = ask("openai-gpt-oss-120b", "tags", **ANSWER_GUIDE)
    assert text_of(processor, prompt).endswith("<|start|>assistant<|channel|>final<|message|>")
    assert reply_to(processor, prompt, '{"metres": 2}') == ('{"metres": 2}', "", [])


@every_engine
@pytest.mark.parametrize(("name", "write"), [(QWEN, hermes), (CODER, xml)])
def test_beside_tools_a_reply_is_a_call_or_an_answer_that_fits(name, write, engine):
    processor, prompt = ask(name, engine, tools=TOOLS, **ANSWER_GUIDE)
    assert reply_to(processor, prompt, write(*OSLO)) == ("", "", [OSLO])
    assert reply_to(processor, prompt, '{"metres": 1.8}') == ('{"metres": 1.8}', "", [])
    assert not allows(processor, prompt, "It is low.") and not allows(processor, prompt, '{"metres": "low"}')


def test_a_call_that_the_engine_could_never_choose_is_refused_beside_a_guide():
    with pytest.raises(RequestError, match=r"cannot let the model choose the special token \[TOOL_CALLS\]"):
        ask("unsloth-mistral-Devstral-Small-2507", "tags", tools=TOOLS, **ANSWER_GUIDE)


STRICT = [tool("tide", {"days": {"type": "integer"}}, ["days"], strict=True), TOOLS[1]]


@pytest.mark.parametrize("engine", ["llguidance", "tags"])
@pytest.mark.parametrize(("name", "write"), [("Qwen-Qwen3-0.6B", hermes), (CODER, xml)])
def test_a_strict_tool_is_held_to_its_schema_and_the_rest_is_free(name, write, engine):
    processor, prompt = ask(name, engine, tools=STRICT)
    calls = [("tide", {"days": 2}), ("time", {"zone": "any"})]
    text = "I will <look>.\n" + "\n".join(write(*call) for call in calls)
    assert reply_to(processor, prompt, text) == ("I will <look>.", "", calls)
    assert allows(processor, prompt, "<think>Hm.</think>It is low.")
    assert not allows(processor, prompt, write("tide", {"days": "soon"}))
    assert not allows(processor, prompt, write("tide", {}))


def test_without_a_guide_a_call_that_breaks_a_strict_schema_is_no_call():
    processor, prompt = ask(QWEN, "ebnf", tools=STRICT)
    assert "guided_decoding_guide" not in prompt.options
    wrong = hermes("tide", {"days": "soon"})
    assert read(processor, prompt, ids_of_text(processor, wrong)) == (wrong, "", [])
    assert read(processor, prompt, ids_of_text(processor, hermes("tide", {"days": 2})))[2] == [("tide", {"days": 2})]
