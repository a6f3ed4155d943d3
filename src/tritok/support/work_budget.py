"""Lets `prepare` say when it reaches slow work.

A server first prepares each request on the thread that streams, inside `quick_work_only`. Each step announces its cost
before it runs. The first that does not fit raises `SlowWorkError`, and the server starts again in a worker. Costs are
estimates in microseconds, and not readings of a clock, so a request goes the same way on an idle and a busy machine.
"""

import contextlib
import math
import threading
from collections.abc import Iterator

_BUDGET_MICROSECONDS = 16_000


class SlowWorkError(BaseException):
    """The request should be prepared in a worker. As with a cancellation, no `except Exception` may catch it."""


class _Budget(threading.local):
    left: float | None = None


_BUDGET = _Budget()


def quick_work_only() -> contextlib.AbstractContextManager[None]:
    return _with_budget(_BUDGET_MICROSECONDS)


def any_work() -> contextlib.AbstractContextManager[None]:
    """For what must happen once in this very process."""
    return _with_budget(None)


@contextlib.contextmanager
def _with_budget(microseconds: float | None) -> Iterator[None]:
    earlier, _BUDGET.left = _BUDGET.left, microseconds
    try:
        yield
    finally:
        _BUDGET.left = earlier


def before_work(microseconds: float) -> None:
    """Announces a step of about this cost. Outside `quick_work_only`, it does nothing."""
    if _BUDGET.left is not None:
        _BUDGET.left -= microseconds
        if _BUDGET.left < 0:
            raise SlowWorkError


def before_slow_work() -> None:
    """Announces a step that may take any time, however short its input."""
    before_work(math.inf)


def before_reference_encoding(text: str) -> None:
    before_work(100 + len(text.encode(errors="replace")) / 2)
