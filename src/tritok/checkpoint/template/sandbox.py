"""Jinja as transformers sets it up for chat templates, with limits on output and time."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tritok.errors import RequestError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0", "revindex", "revindex0", "length"))
_STRING_METHODS = frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip"))
_MISSING = object()


class TemplateRefusalError(jinja2.TemplateError):
    """The template called `raise_exception`."""


class _Budget(threading.local):
    deadline = 0.0
    seconds = 0.0
    size = 0

    def check(self, value: Any = None) -> Any:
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


class _Compiler(CodeGenerator):
    """Reads `message.role` from a plain dict in line. That is most of what a chat template does."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if isinstance(node.node, nodes.Name) and node.attr not in _DICT_ATTRIBUTES:
            self._look_up(node.node, node.attr, frame, "getattr")
        else:
            super().visit_Getattr(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.node, nodes.Name) and isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
            self._look_up(node.node, node.arg.value, frame, "getitem")
        else:
            super().visit_Getitem(node, frame)

    def _look_up(self, name: nodes.Name, key: str, frame: Frame, method: str) -> None:
        value = frame.symbols.ref(name.name)
        self.write(f"({value}[{key!r}] if type({value}) is dict and {key!r} in {value} else environment.{method}(")
        self.visit(name, frame)
        self.write(f", {key!r}))")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Answers the common, safe look-ups directly: the general checks cost ten times a template's own work."""

    code_generator_class = _Compiler
    intercepted_binops = frozenset(("*", "**"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            value = obj.get(attribute, _MISSING)
            return self.undefined(obj=obj, name=attribute) if value is _MISSING else value
        if (kind is LoopContext and attribute in _LOOP_ATTRIBUTES) or (kind is str and attribute in _STRING_METHODS):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, _MISSING)
            if value is None or type(value) in (str, int, bool):
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) is str:  # noqa: SIM102
            if function.__name__ in _STRING_METHODS and kwargs.keys() <= {"_loop_vars", "_block_vars"}:
                return function(*args)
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


_ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_ENVIRONMENT.filters.update(tojson=_to_json, within_budget=_within_budget)
_ENVIRONMENT.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))

Render = Callable[[Mapping[str, Any], int, float], str]


def compile_template(source: str) -> Render:
    """A function of the variables, the most output and the most seconds. Raises Jinja's syntax errors."""
    tree = _ENVIRONMENT.parse(source)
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
