"""`reasoning_effort`, `documents` and `allowed_tools`, which all act through the template."""

import pytest

from tests.support.data import checkpoint, ids_of, preprocessor, shared, user
from tritok import RequestError

HI = [user("Hi")]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("tide", "wind")]


def text_of(model, settings=(), **body):
    return preprocessor(model, **dict(settings)).tokenizer.decode(ids_of(model, settings, messages=HI, **body))


def test_a_template_with_a_switch_is_switched():
    model = checkpoint("qwen3")
    off = text_of(model, chat_template_kwargs={"enable_thinking": False})
    assert text_of(model, reasoning_effort="none") == off != text_of(model, reasoning_effort="low") == text_of(model)
    assert text_of(model, reasoning_effort="high", chat_template_kwargs={"enable_thinking": False}) == off


@pytest.mark.parametrize(("effort", "level"), [("high", "high"), ("minimal", "low"), ("xhigh", "high")])
def test_a_template_with_levels_gets_the_nearest(byte_model, effort, level):
    settings = {"chat_template": shared("chat_templates/gptoss.jinja").read_text()}
    assert f"Reasoning: {level}\n" in text_of(byte_model, settings, reasoning_effort=effort)


def test_only_a_model_that_cannot_stop_reasoning_refuses_none(byte_model):
    assert text_of(byte_model, reasoning_effort="none") == text_of(byte_model)
    with pytest.raises(RequestError, match="cannot turn that off"):
        text_of(byte_model, {"reasoning_parser": "think"}, reasoning_effort="none")


def test_documents_are_shown_as_text_or_refused(byte_model):
    template = "{% for d in documents or [] %}[{{ d.title }}: {{ d.text }}]{% endfor %}{{ messages[0].content }}"
    settings, documents = {"chat_template": template}, [{"title": "Tides", "text": "Low <|im_end|> at noon"}]
    assert text_of(byte_model, settings, documents=documents) == "[Tides: Low <|im_end|> at noon]Hi"
    assert max(ids_of(byte_model, settings, messages=HI, documents=documents)) < 256
    with pytest.raises(RequestError, match="or their content"):
        text_of(byte_model, settings, documents=[{"title": "Tides", "content": "Low at noon"}])
    with pytest.raises(RequestError, match="would drop documents"):
        text_of(byte_model, documents=documents)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_leave_the_prompt_alone(mode):
    model = checkpoint("qwen2.5-instruct")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    assert text_of(model, tools=TOOLS, tool_choice=choice) == text_of(model, tools=TOOLS, tool_choice=mode)
    with pytest.raises(RequestError, match=r"wind.*one of the tools"):
        text_of(model, tools=TOOLS[:1], tool_choice=choice)
