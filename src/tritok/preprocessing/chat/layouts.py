"""A conversation -> ids, for families that keep their chat layout in code.

These makers encode each role, line break and content apart, so a layout is a list of segments, not one text.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.values import refuse
from tritok.errors import CheckpointError, RequestError
from tritok.preprocessing.chat.messages import POSITION, Conversation, text_of
from tritok.preprocessing.chat.steps import PLAIN_FORMS, apply_steps
from tritok.settings import Settings

# The prompts that these models were trained with.
_QWEN_SYSTEM = "You are a helpful assistant."
_GLM4_TOOLS = (
    "你是一个名为 GLM-4 的人工智能助手。你是基于智谱AI训练的语言模型 GLM-4 模型开发的，"
    "你的任务是针对用户的问题和要求提供适当的答复和支持。\n\n# 可用工具"
)
_GLM4_TOOL = "\n\n## {name}\n\n{schema}\n在调用上述函数时，请使用 Json 格式表示调用的参数。"
# What opens a turn's header, closes it, and ends the turn.
_LLAMA3_MARKERS = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
_LLAMA4_MARKERS = ("<|header_start|>", "<|header_end|>", "<|eot|>")


class Segment(NamedTuple):
    text: str
    control: bool = False


def _turns(conversation: Conversation, roles: tuple[str, ...], tools: bool) -> list[Message]:
    """The messages with plain text content. Whatever the layout has no place for is refused."""
    turns = []
    for message in conversation.messages:
        if message["role"] not in roles:
            needed = f"one of {', '.join(roles)} for this model's template"
            refuse(f"messages[{message[POSITION]}].role", message["role"], needed)
        turns.append({**message, "content": text_of(message["content"])})
    if not tools and (conversation.tools or any("tool_calls" in turn or "tools" in turn for turn in turns)):
        raise RequestError(
            "This model's built-in chat template has no place for tools or tool calls. "
            "Leave them out, or serve with a --chat-template that renders them.",
            "template",
        )
    if conversation.variables:
        raise RequestError("chat_template_kwargs has no effect on this model's built-in chat template. Remove it.")
    return turns


def _chatml(conversation: Conversation) -> Iterator[Segment]:
    turns = _turns(conversation, ("system", "user", "assistant"), tools=False)
    start, end, newline = Segment("<|im_start|>", True), Segment("<|im_end|>", True), Segment("\n")
    if turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": _QWEN_SYSTEM})
    for turn in turns:
        yield from (start, Segment(turn["role"]), newline, Segment(turn["content"]))
        if turn is not turns[-1] or not conversation.continue_final:
            yield from (end, newline)
    if conversation.add_generation_prompt:
        yield from (start, Segment("assistant"), newline)


def with_metadata_calls(conversation: Conversation) -> list[Message]:
    """OpenAI's tools, calls and results, in GLM-4's terms."""
    messages: list[Message] = []
    if conversation.tools:
        messages.append({"role": "system", "content": "", "tools": conversation.tools})
    for message in conversation.messages:
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        messages.append({"metadata": "", **plain, "role": "observation" if plain["role"] == "tool" else plain["role"]})
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"]
            content = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            messages.append({"role": "assistant", "metadata": call["function"]["name"], "content": content})
    return messages


_GLM_ROLES = ("system", "user", "assistant", "tool", "observation")


def _glm_turn(role: str, content: str, metadata: object = "") -> tuple[Segment, ...]:
    return Segment(f"<|{role}|>", True), Segment(f"{metadata}\n"), Segment(content)


def _glm4(conversation: Conversation) -> Iterator[Segment]:
    turns = with_metadata_calls(Conversation(_turns(conversation, _GLM_ROLES, tools=True), conversation.tools))
    for turn in turns:
        if turn.get("tools"):
            try:
                functions = [(tool["function"]["name"], tool["function"]) for tool in turn["tools"]]
            except (KeyError, TypeError):
                refuse("A message's tools", turn["tools"], "a list of function tools")
            schemas = (_GLM4_TOOL.format(name=name, schema=_indented(function)) for name, function in functions)
            yield from _glm_turn("system", _GLM4_TOOLS + "".join(schemas))
        if turn["content"] or (turn is turns[-1] and conversation.continue_final):
            yield from _glm_turn(turn["role"], turn["content"], turn.get("metadata", ""))
    if conversation.add_generation_prompt:
        yield Segment("<|assistant|>", True)


def _chatglm3(conversation: Conversation) -> Iterator[Segment]:
    for turn in with_metadata_calls(Conversation(_turns(conversation, _GLM_ROLES, tools=False))):
        yield from _glm_turn(turn["role"], turn["content"], turn["metadata"])
    if conversation.add_generation_prompt:
        yield Segment("<|assistant|>", True)


def _chatglm2(conversation: Conversation) -> Iterator[Segment]:
    turns = _turns(conversation, ("user", "assistant"), tools=False)
    text = ""
    for n, turn in enumerate(turns):
        if (turn["role"] == "user") != (n % 2 == 0):
            raise RequestError("ChatGLM2's roles must alternate: user, assistant, user.", "template")
        if turn["role"] == "user":
            text += f"[Round {n // 2 + 1}]\n\n问：{turn['content']}\n\n答："
        else:
            text += turn["content"] + ("" if turn is turns[-1] else "\n\n")
    yield Segment(text)


def _llama(markers: tuple[str, str, str], conversation: Conversation) -> Iterator[Segment]:
    start, end, turn_end = (Segment(text, True) for text in markers)
    turns = _turns(conversation, ("system", "user", "assistant"), tools=False)
    for turn in turns:
        yield from (start, Segment(turn["role"]), end, Segment("\n\n"), Segment(turn["content"]))
        if turn is not turns[-1] or not conversation.continue_final:
            yield turn_end
    if conversation.add_generation_prompt:
        yield from (start, Segment("assistant"), end, Segment("\n\n"))


def _indented(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=4)


_LAYOUTS: dict[str, tuple[Callable[[Conversation], Iterator[Segment]], tuple[str, ...]]] = {
    "chatml": (_chatml, ("<|im_start|>", "<|im_end|>")),
    "glm4": (_glm4, ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")),
    "chatglm3": (_chatglm3, ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")),
    "chatglm2": (_chatglm2, ()),
    "llama3": (partial(_llama, _LLAMA3_MARKERS), _LLAMA3_MARKERS),
    "llama4": (partial(_llama, _LLAMA4_MARKERS), _LLAMA4_MARKERS),
}


class LayoutChat:
    def __init__(self, name: str, tokenizer: Tokenizer, settings: Settings) -> None:
        self._settings = settings
        self._layout, controls = _LAYOUTS[name]
        self._tokenizer = tokenizer
        self.metadata_calls = "<|observation|>" in controls
        self._control_ids: dict[str, list[int]] = {}
        self._common = {text: tokenizer.encode_plain(text).tolist() for text in ("\n", "system", "user", "assistant")}
        for text in controls:
            token = tokenizer.token_id(text)
            if token is None:
                raise CheckpointError(f"The {name} chat layout needs {text}, which {tokenizer.source} lacks.")
            self._control_ids[text] = [token]

    def adapt(self, conversation: Conversation) -> Conversation:
        """Returns the conversation as the layout needs it, which is how `encode` takes it."""
        return apply_steps(conversation, PLAIN_FORMS, self._settings)

    def encode(self, conversation: Conversation) -> Ids:
        ids = list(self._tokenizer.prefix)
        for text, control in self._layout(conversation):
            known = self._control_ids[text] if control else self._common.get(text)
            ids += known or self._tokenizer.encode_plain(text).tolist()
        return np.array(ids, dtype=np.int32)
