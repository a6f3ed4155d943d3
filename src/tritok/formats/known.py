"""Formats that have a name. Most need no row here, since they are derived from the chat template.

A row is for what a template cannot show: the other ways in which its models write a call, or a format whose
templates describe calls to the model but never write one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tritok.formats.spec import CallForm, ReplyFormat


@dataclass(frozen=True)
class Known:
    format: ReplyFormat
    # What shows this format in a template that cannot write a call, or in its vocabulary.
    signs: tuple[str, ...] = ()


def _calls(*forms: CallForm, signs: tuple[str, ...] = ()) -> Known:
    return Known(ReplyFormat(calls=forms), signs)


def _json_list(opener: str, closer: str = "") -> CallForm:
    return CallForm(section_open=opener + "[", separator=", ", section_close="]" + closer)


def _block(opener: str, closer: str) -> ReplyFormat:
    return ReplyFormat(reasoning_open=(opener,), reasoning_close=(closer,))


_HERMES = CallForm(open="<tool_call>\n", close="\n</tool_call>", separator="\n")
_PYTHON = CallForm("python", section_open="[", open="{name}", separator=", ", section_close="]")
_HARMONY_HEADERS = (
    "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    "<|channel|>{id} to=functions.{name}{any}<|message|>",
    " to=functions.{name}{any}<|message|>",
)

# The order matters where signs decide: the first two put their own tags inside Hermes's.
CALL_FORMATS = {
    "glm45": _calls(
        CallForm(
            "tags",
            open="<tool_call>{name}\n",
            close="</tool_call>",
            separator="\n",
            argument_open="<arg_key>{key}</arg_key>\n<arg_value>",
            argument_close="</arg_value>\n",
        ),
        signs=("<tool_call>", "<arg_key>"),
    ),
    "qwen3_xml": _calls(
        CallForm(
            "tags",
            open="<tool_call>\n<function={name}>\n",
            close="</function>\n</tool_call>",
            separator="\n",
            argument_open="<parameter={key}>\n",
            argument_close="\n</parameter>\n",
        ),
        signs=("<tool_call>", "<function="),
    ),
    "hermes": _calls(_HERMES, _json_list("<tool_call>", "</tool_call>"), signs=("<tool_call>",)),
    "mistral": _calls(
        _json_list("[TOOL_CALLS]"),
        CallForm(open="[TOOL_CALLS]{name}[ARGS]"),
        CallForm(open="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", first_id="a1b2c3d4e"),
        CallForm(open="[TOOL_CALLS]{name}"),
        CallForm(open="[TOOL_CALLS]"),
        signs=("[TOOL_CALLS]",),
    ),
    "llama3_json": Known(
        ReplyFormat(
            answer_close=("<|python_tag|>",),
            calls=(CallForm(separator="; ", arguments_key="parameters", after_text=False),),
        ),
        signs=("<|start_header_id|>", '"parameters"'),
    ),
    "glm4": Known(
        ReplyFormat(
            answer_open=("\n",),
            answer_close=("<|assistant|>",),
            calls=(CallForm(open="{name}\n", separator="<|assistant|>", after_text=False),),
        )
    ),
    "harmony": Known(
        ReplyFormat(
            reasoning_open=("<|channel|>analysis<|message|>", "<|channel|>analysis{any}<|message|>"),
            reasoning_close=("<|end|>",),
            answer_open=(
                "<|channel|>final<|message|>",
                "<|channel|>commentary<|message|>",
                "<|channel|>final{any}<|message|>",
            ),
            answer_close=("<|end|>", "<|start|>assistant"),
            calls=tuple(
                CallForm(open=header, separator="<|end|><|start|>assistant", after_text=False)
                for header in _HARMONY_HEADERS
            ),
        ),
        signs=("<|channel|>", "<|message|>", "commentary"),
    ),
    "kimi_k2": _calls(
        CallForm(
            section_open="<|tool_calls_section_begin|>",
            open="<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
            close="<|tool_call_end|>",
            section_close="<|tool_calls_section_end|>",
        ),
        signs=("<|tool_calls_section_begin|>",),
    ),
    "lfm2": _calls(
        replace(_PYTHON, section_open="<|tool_call_start|>[", section_close="]<|tool_call_end|>"),
        signs=("<|tool_call_start|>",),
    ),
    "granite3": _calls(_json_list("<|tool_call|>"), signs=("<|tool_call|>",)),
    "phi4_mini": _calls(_json_list("functools"), signs=("functools[",)),
    "pythonic": _calls(_PYTHON, signs=("[func_name1(",)),
}

REASONING_FORMATS = {
    "think": _block("<think>", "\n</think>\n\n"),
    "mistral": _block("[THINK]", "[/THINK]"),
}

# What a forced call is written in where the model's own format is unknown, or a grammar cannot hold its schema.
PLAIN_JSON = CallForm(section_open="[", separator=", ", section_close="]", after_text=False)
# A call's id, for templates that write the id and not the tool's name. The model reads the name from it.
ID_WITH_NAME = "functions.{name}:{id}"
