"""Jinja as transformers sets it up for chat templates, with limits on output and time."""

from __future__ import annotations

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
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tritok.errors import RequestError
from tritok.support.work_budget import before_work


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


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also checks the budget after each call and before a multiplication."""

    intercepted_binops = frozenset(("*", "**"))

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
