"""YAML and JSON that users write is understood, or refused with the cause."""

import pytest

from tritok.check.files.parameters import parse
from tritok.contract.llm_args import read_llm_args
from tritok.errors import TritokError
from tritok.formats.files import read_format
from tritok.repository.flags import settings_from_flags


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("reasoning_open: [THINK]\nreasoning_close: '[/THINK]'", r"reads \[THINK\] as a list"),
        ("reasoning_open: <a>\nreasoning_close: [/THINK] # end", r"reads \[/THINK\] as a list"),
        ("tokens: [TOOL_CALLS]\ncalls: [{open: <a>}]", r"reads \[TOOL_CALLS\] as a list"),
        ("calls:\n  - open: <a>\n    open: <b>", "the key open twice"),
    ],
)
def test_a_format_that_yaml_would_misread_is_refused(text, words):
    with pytest.raises(TritokError, match=words):
        read_format(text)


def test_a_format_may_have_lists():
    written = read_format("reasoning_open: ['[THINK]']\nreasoning_close: [</a>]\ntokens: [one, two]")
    assert (written.reasoning_open, written.reasoning_close, written.tokens) == (
        ("[THINK]",),
        ("</a>",),
        ("one", "two"),
    )


@pytest.mark.parametrize("text", ["a: {b: 1}\na: {c: 2}", "x:\n  a: 1\n  'a': 2", '{"x": {"a": 1, "a": 2}}'])
def test_a_key_twice_in_llm_args_is_refused(text):
    with pytest.raises(TritokError, match="the key a twice"):
        read_llm_args(text)
    assert "the key a twice" in parse("model.yaml", text).found


def test_llm_args_keep_merges_lists_and_jsons_numbers():
    assert read_llm_args("a: &a {x: 1}\nb: {<<: *a, x: 2}\nc: [q]") == {"a": {"x": 1}, "b": {"x": 2}, "c": ["q"]}
    assert read_llm_args('{"a": 1e-05}') == {"a": 0.00001}


def test_a_key_twice_in_request_defaults_is_refused():
    with pytest.raises(TritokError, match=r"--request-defaults .* the key max_tokens twice"):
        settings_from_flags({"request_defaults": '{"max_tokens": 1, "max_tokens": 2}'})
