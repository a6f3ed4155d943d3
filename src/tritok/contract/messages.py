"""Everything that tritok's own processes say to each other. Standard library only.

A question to a model travels in one request parameter. It needs no tensor, so a repository of any format takes it.
Both ends must run the same release of tritok.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritok.errors import EngineError, NotReadyError, RequestError

PARAMETER = "tritok_message"

# --- Questions to a model. With any of them, an error comes back as `to_wire` writes it.


@dataclass(frozen=True)
class Generate:
    """An ordinary request."""

    # Has `ensemble`, in either form, put each event's `EventDetails` in the tensor `tool_calls`.
    wants_details: bool = False
    # False keeps a probe out of the metrics.
    is_counted: bool = True
    # For each prompt, those of its fields that are `fields.CARRIED`.
    carried: Sequence[Mapping[str, Any]] | None = None
    # The name of the client's API key, for plugins.
    key_name: str = ""


@dataclass(frozen=True)
class Prepare:
    """Asks `preprocessing` for whole prompts."""

    # The name of a socket that the caller keeps open for as long as it wants the answer.
    ticket: str
    # As in `Generate`.
    carried: Sequence[Mapping[str, Any]] | None = None
    key_name: str = ""


@dataclass(frozen=True)
class Identify:
    """Asks `ensemble` for its `Identity`."""


@dataclass(frozen=True)
class CheckHealth:
    """Asks `ensemble` whether it reaches its engine, or `postprocessing` whether that is paused.

    The answer is empty, or an error.
    """


@dataclass(frozen=True)
class ReportMetrics:
    """Gives `postprocessing` what a gateway has counted, to publish on Triton's metrics port."""

    # Each is a series' name, suffix, label and label value, and then its increase.
    amounts: Sequence[tuple[str, str, str, str, float]]


@dataclass(frozen=True)
class AskLoad:
    """Asks `postprocessing` for the `EngineLoad` of its set's engine."""


@dataclass(frozen=True)
class OpenFeed:
    """Asks one of tritok's engines for a feed: one response a step, with the tokens of many requests."""

    name: str


@dataclass(frozen=True)
class UseFeed:
    """An ordinary request to such an engine, whose tokens go into that feed under this number."""

    name: str
    number: int


Question = Generate | Prepare | Identify | CheckHealth | ReportMetrics | AskLoad | OpenFeed | UseFeed
_QUESTIONS = {kind.__name__: kind for kind in Question.__args__}


def encode(question: Question) -> str:
    return json.dumps([type(question).__name__, vars(question)])


def as_parameters(question: Question) -> dict[str, str]:
    """The question as the keys of an HTTP request."""
    return {PARAMETER: encode(question)}


def question_in(parameters: Mapping[str, Any]) -> Question | None:
    """The question among a request's parameters. None if the caller is not one of tritok's processes."""
    if PARAMETER not in parameters:
        return None
    try:
        kind, fields = json.loads(parameters[PARAMETER])
        question: Question = _QUESTIONS[kind](**fields)
    except (KeyError, TypeError, ValueError):
        raise RequestError(f"{PARAMETER} is for tritok's own processes, of the same release. Leave it out.") from None
    return question


# --- Answers, each as JSON.


@dataclass(frozen=True)
class Identity:
    """Says which server an `ensemble` belongs to."""

    # The same for all the models of one running Triton.
    server: str
    # The private folder that has its `EnsembleState`. Empty where it could make none.
    folder: str


@dataclass(frozen=True)
class EngineLoad:
    running: int
    waiting: int
    # From 0 to 1.
    kv_cache_use: float
    # It rises for as long as the engine gets anywhere.
    progress: float = 0.0


@dataclass(frozen=True)
class EnsembleState:
    """What a gateway on the same machine needs to serve as `ensemble` would."""

    repository: str
    parameters: dict[str, str]
    # The repository's models whose edits a gateway would bypass.
    edited: list[str]
    # Of the checkpoint, settings and plugins that `ensemble` has loaded.
    fingerprint: str
    runs_our_engine: bool
    triton_pid: int
    notices_folder: str
    # The file of `--capture`; empty for none.
    capture: str = ""


@dataclass(frozen=True)
class EventDetails:
    """The parts of an event that `ensemble` has no tensor for, and the calls."""

    tool_calls: Sequence[Any]
    call_parts: Sequence[Any]
    stop_string: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None
    reasoning_tokens: int
    token_ids: Sequence[int]
    prompt_ids: Sequence[int]
    text_before_calls: int | None


# A gRPC stream carries only an error's text. Between tritok's own processes, that text is this marker and JSON.
_ERROR_MARKER = "tritok-error:"


def to_wire(error: RequestError | EngineError) -> str:
    """Writes an error as text that keeps its kind."""
    if isinstance(error, RequestError):
        parts = {"kind": "refused", "cause": error.cause, "fields": error.fields}
    elif isinstance(error, NotReadyError):
        parts = {"kind": "not_ready"}
    else:
        parts = {"kind": "failed"}
    return _ERROR_MARKER + json.dumps({**parts, "message": str(error)})


def from_wire(text: str) -> RequestError | EngineError | None:
    """Reads an error that `to_wire` wrote, even after words of Triton's own. None for any other text."""
    try:
        parts = json.loads(text.partition(_ERROR_MARKER)[2])
        if parts["kind"] == "refused":
            return RequestError(parts["message"], parts["cause"], fields=parts["fields"])
        if parts["kind"] == "not_ready":
            return NotReadyError(parts["message"])
        return EngineError(parts["message"])
    except (KeyError, TypeError, ValueError):
        return None


# --- From `serve` to the models and the gateway.

NOTICES_VARIABLE = "TRITOK_NOTICES"


@dataclass(frozen=True)
class Notices:
    """What only `serve` can know. Each notice is a file in its folder, since Triton may be unable to carry one."""

    # Empty for a Triton that `serve` has not started.
    folder: str = ""

    @classmethod
    def from_environment(cls) -> Notices:
        return cls(os.environ.get(NOTICES_VARIABLE, ""))

    def fault(self) -> str:
        """Why every running request must fail, such as a process that has died. Empty while all is well."""
        return self._read("fault")

    def window(self) -> int:
        """The window that TensorRT-LLM has lowered itself to, which only its log tells. 0 if it has not."""
        return int(self._read("window") or 0)

    def post_fault(self, message: str) -> None:
        self._write("fault", message)

    def post_window(self, tokens: int) -> None:
        self._write("window", str(tokens))

    def _read(self, name: str) -> str:
        path = os.path.join(self.folder, name)
        if not self.folder or not os.path.exists(path):
            return ""
        return Path(path).read_text()

    def _write(self, name: str, text: str) -> None:
        # It appears whole, so that no reader finds it empty.
        draft = Path(self.folder, f"{name}.draft")
        draft.write_text(text)
        draft.rename(Path(self.folder, name))
