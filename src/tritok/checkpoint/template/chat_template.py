"""Finds a checkpoint's chat template, and renders it as transformers does, with limits on output and time."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tritok.checkpoint.files import Folder, read_text, token_text
from tritok.errors import CheckpointError, RequestError
from tritok.settings import MIB
from tritok.support.work_budget import before_work

Message = dict[str, Any]


class ChatTemplate:
    """One template, or a named set of which `tool_use` serves requests with tools."""

    def __init__(
        self, texts: Mapping[str, str], source: str, tokens: Mapping[str, str], keeps_result_order: bool = False
    ) -> None:
        """`keeps_result_order` says that the maker's encoder writes tool results with their ids, in the order given."""
        if "default" not in texts:
            if len(texts) != 1:
                raise CheckpointError(
                    f"{source} has the chat templates {', '.join(texts)}, and none is named default. "
                    "Save the one you want to a file, and pass it with --chat-template."
                )
            texts = {"default": next(iter(texts.values()))}
        self.source = source
        self.keeps_result_order = keeps_result_order
        self._texts = {False: texts["default"], True: texts.get("tool_use", texts["default"])}
        self._tokens = dict(tokens)
        try:
            self._compiled = {text: compile_template(text) for text in set(self._texts.values())}
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"The chat template in {source} is not valid Jinja (line {error.lineno}: {error.message}). "
                "Correct it, or pass another with --chat-template."
            ) from None

    def text(self, tools: bool = False) -> str:
        return self._texts[tools]

    def render(
        self,
        messages: list[Message],
        tools: list[Message] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        max_size: int = 16 * MIB,
        max_seconds: float = 2.0,
    ) -> str:
        """The text that transformers' `apply_chat_template` gives."""
        context = {"documents": None, **self._tokens, **(variables or {})}
        context.update(messages=messages, tools=tools, add_generation_prompt=add_generation_prompt)
        try:
            return self._compiled[self.text(bool(tools))](context, max_size, max_seconds)
        except RequestError:
            raise
        except TemplateRefusalError as error:
            raise RequestError(f"The chat template refuses these messages: {error}", "template") from None
        except Exception as error:
            raise RequestError(
                f"The chat template cannot render these messages ({type(error).__name__}: {error}).",
                "template",
            ) from None


def load_template(folder: Folder, tokens: Mapping[str, str], override: str = "") -> ChatTemplate | None:
    """`tokens` are the defaults of variables such as `eos_token`; the checkpoint's configs win."""
    texts, source = ({"default": override}, "--chat-template") if override else _find(folder)
    if not texts:
        return None
    named = dict(tokens)
    for config in (folder.special_tokens_map, folder.tokenizer_config):
        extra = config.get("extra_special_tokens")
        for key, value in {**config, **(extra if isinstance(extra, dict) else {})}.items():
            text = token_text(value[0] if isinstance(value, list) and value else value)
            if key.endswith("_token") and text:
                named[key] = text
    return ChatTemplate(texts, source, named)


def _find(folder: Folder) -> tuple[dict[str, str], str]:
    if folder.has("chat_template.jinja"):
        others = sorted(folder.path.glob("additional_chat_templates/*.jinja"))
        texts = {path.stem: read_text(path) for path in others}
        return texts | {"default": read_text(folder.path / "chat_template.jinja")}, "chat_template.jinja"
    source = "chat_template.json"
    value = folder.json(source).get("chat_template")
    if not value:
        source, value = "tokenizer_config.json", folder.tokenizer_config.get("chat_template")
    if isinstance(value, str):
        value = {"default": value} if value.strip() else {}
    elif isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    if value and not (isinstance(value, dict) and all(isinstance(text, str) for text in value.values())):
        raise CheckpointError(
            f"chat_template in {folder.path / source} is neither text nor a list of names and templates. "
            "Correct it, or pass a template with --chat-template."
        )
    return value or {}, source


class TemplateRefusalError(jinja2.TemplateError):
    """The template called `raise_exception`."""


class _Budget(threading.local):
    deadline = 0.0
    seconds = 0.0
    size = 0

    def check(self, value: Any = None) -> Any:
        before_work(2 + len(value) / 20 if isinstance(value, range) else 2)
        if time.monotonic() > self.deadline:
            raise RequestError(
                f"The chat template ran for over {self.seconds:g} s on these messages. "
                "Send fewer, or raise --max-template-seconds.",
                "limit",
            )
        if isinstance(value, (str, list)):
            self.check_size(len(value))
        return value

    def check_size(self, size: int) -> None:
        if size > self.size:
            raise RequestError(
                f"The chat template's output is over the limit of {self.size} bytes. "
                "Send shorter messages, or raise --max-template-bytes.",
                "limit",
            )


_BUDGET = _Budget()


class _GenerationTag(Extension):
    """`{% generation %}` marks training labels. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _OwnList(list[Any]):
    """A list that a template wrote itself, and so may change. Kimi K2's keeps a queue of ids in one."""


_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0"))
# The others start with an underscore, or can reach further attributes.
_TEXT_METHODS = frozenset(name for name in dir(str) if not name.startswith(("_", "format")))
_PLAIN_TYPES = frozenset((str, int, bool, list, dict, type(None)))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also checks the budget after each call and before a multiplication."""

    intercepted_binops = frozenset(("*", "**"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's own checks take most of a long chat's time. They always pass in the cases that come first here."""
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_ATTRIBUTES:
                if attribute in obj:
                    return obj[attribute]
                return self.undefined(obj=obj, name=attribute)
        elif (kind is LoopContext and attribute in _LOOP_COUNTERS) or (kind is str and attribute in _TEXT_METHODS):
            return getattr(obj, attribute)
        elif kind is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, NotImplemented)
            if type(value) in _PLAIN_TYPES:
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is _OwnList and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _BUDGET.check(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, (str, list, tuple)) and isinstance(count, int):
                _BUDGET.check_size(len(sequence) * count)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _BUDGET.check_size(left.bit_length() * right * 64)
        return super().call_binop(context, operator, left, right)


def _refuse(message: object) -> NoReturn:
    raise TemplateRefusalError(str(message))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@jinja2.pass_context  # Keeps Jinja from folding the check away at compile time.
def _within_budget(_: Context, value: Any) -> Any:
    return _BUDGET.check(value)


@jinja2.pass_context  # Each rendering needs a new one.
def _own_list(_: Context, items: list[Any]) -> _OwnList:
    return _OwnList(items)


class _OwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "own_list", [], [], None, None, lineno=node.lineno)


_ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_ENVIRONMENT.filters.update(tojson=_to_json, within_budget=_within_budget, own_list=_own_list)
_ENVIRONMENT.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))

Render = Callable[[Mapping[str, Any], int, float], str]


def compile_template(source: str) -> Render:
    """A function of the variables, the most output and the most seconds. Raises Jinja's syntax errors."""
    tree = _ENVIRONMENT.parse(source)
    if ".append(" in source:
        _OwnLists().visit(tree)
    # A template can only run away through loops, calls, or values that it builds up. Each is checked.
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _checked(loop.iter)
    for assignment in list(tree.find_all(nodes.Assign)):
        if isinstance(assignment.node, (nodes.Add, nodes.Concat, nodes.Filter, nodes.CondExpr)):
            assignment.node = _checked(assignment.node)
    template = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))  # type: ignore[arg-type]

    def render(variables: Mapping[str, Any], size: int, seconds: float) -> str:
        _BUDGET.deadline, _BUDGET.seconds, _BUDGET.size = time.monotonic() + seconds, seconds, size
        chunks, length = [], 0
        for chunk in template.generate(variables):
            chunks.append(chunk)
            length += len(chunk)
            if length > size:
                _BUDGET.check_size(length)
        return "".join(chunks)

    return render


def _checked(value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, "within_budget", [], [], None, None, lineno=value.lineno)
