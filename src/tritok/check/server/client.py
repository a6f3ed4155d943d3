"""The questions that an examination puts to Triton, none of which changes anything there, and the report of them."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, quote

from tritok.check.findings import Finding
from tritok.check.known_errors import INTO, recognise
from tritok.check.server.models import ModelConfig, TensorConfig
from tritok.contract.messages import PARAMETER, Generate, as_parameters, from_wire
from tritok.errors import RequestError, TritokError, one_line
from tritok.settings import Settings
from tritok.triton import quirks
from tritok.triton.probe import NoAnswerError, Response, TooSlowError, call, parse_json

if TYPE_CHECKING:
    from tritok.checkpoint.model import Checkpoint

_BLANKS: dict[str, object] = {"BYTES": "", "BOOL": False}

_SEE_LOG = "Give the server's log to `tritok check --log`, and its repository to `tritok check --model-repository`."


@dataclass(frozen=True)
class Exchange:
    # The request, for a person to read.
    sent: str
    # Each response's outputs by name. On /infer, an output has its datatype, shape and data.
    responses: list[dict[str, Any]] = field(default_factory=list)
    error: str = ""
    timed_out: bool = False
    # One of tritok's models turned the request down, which is no fault of the server's.
    refused: bool = False


class Triton:
    def __init__(self, url: SplitResult, seconds: float) -> None:
        self.url, self.seconds = url, seconds
        self.requests = self.timeouts = 0

    def version(self) -> str:
        """Raises `NoAnswerError` unless this is a Triton."""
        response = call("Triton", self.url, "/v2", self.seconds)
        about = response.json_object()
        # Its name can be changed, and other servers speak this protocol too.
        extensions = about.get("extensions")
        if not isinstance(extensions, list) or "model_configuration" not in extensions:
            if response.status in (401, 403):
                raise NoAnswerError(
                    f"{self.url.netloc} refuses the check (status {response.status}). "
                    "Give Triton's own HTTP port, behind any proxy or gateway."
                )
            raise NoAnswerError(
                f"{self.url.netloc} is not Triton: it answers /v2 otherwise (status {response.status}). "
                "Give Triton's HTTP port, not that of its metrics or of a gateway."
            )
        return one_line(str(about.get("version", "")), 40)

    def model(self, name: str) -> ModelConfig | None:
        response = call("Triton", self.url, _path(name, "config"), self.seconds)
        if response.status != 200:
            return None
        try:
            return ModelConfig.from_config(name, response.json())
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    def infer(self, model: ModelConfig, values: Mapping[str, list[Any]], outputs: Iterable[str]) -> Exchange:
        """One row. Any other required input is sent blank."""
        inputs = [
            _input(name, tensor, values.get(name))
            for name, tensor in model.inputs.items()
            if name in values or tensor.required
        ]
        body: dict[str, Any] = {"inputs": inputs, "outputs": [{"name": name} for name in outputs]}
        if model.is_ours:
            body["parameters"] = as_parameters(Generate())
        return self._ask(model, "infer", body, values, self.seconds)

    def generate(self, model: ModelConfig, fields: Mapping[str, Any], decoupled: bool, patience: float = 1) -> Exchange:
        blanks = {name: _BLANKS.get(tensor.type, 0) for name, tensor in model.inputs.items() if tensor.required}
        body = blanks | dict(fields)
        shown = {name: value for name, value in body.items() if name != PARAMETER}
        route = "generate"
        if decoupled:
            route = "generate_stream"
        return self._ask(model, route, body, shown, self.seconds * patience)

    def _ask(self, model: ModelConfig, route: str, body: object, shown: object, seconds: float) -> Exchange:
        """Raises `NoAnswerError` if the server has gone."""
        sent = f"{model.name}/{route} {json.dumps(shown, ensure_ascii=False)}"
        self.requests += 1
        try:
            response = call("Triton", self.url, _path(model.name, route), seconds, body)
        except TooSlowError:
            self.timeouts += 1
            return Exchange(sent, error=f"nothing, in {seconds:g} s", timed_out=True)
        except NoAnswerError:
            raise NoAnswerError(
                f"Triton at {self.url.netloc} stopped answering at a request to {model.name}. See its log."
            ) from None
        replies = _replies(response)
        errors = [str(reply["error"]) for reply in replies if "error" in reply]
        if errors:
            ours = from_wire(errors[0])
            error = one_line(str(ours or quirks.bare_error(errors[0])), 2000) or "an empty error"
            return Exchange(sent, error=error, refused=isinstance(ours, RequestError))
        if response.status != 200 or not replies:
            return Exchange(sent, error=f"status {response.status}, and no reply: {one_line(response.text, 200)}")
        if route == "infer":
            replies = [_outputs(replies[0])]
        return Exchange(sent, replies)


def _path(model: str, route: str) -> str:
    return f"/v2/models/{quote(model, safe='', errors='replace')}/{route}"


def _input(name: str, tensor: TensorConfig, values: list[Any] | None) -> dict[str, Any]:
    shape = [max(size, 1) for size in tensor.dims]
    if values is None:
        values = [_BLANKS.get(tensor.type, 0)] * math.prod(shape)
    elif shape:
        shape[-1] = len(values)
    return {"name": name, "datatype": tensor.type, "shape": shape, "data": values}


def _replies(response: Response) -> list[dict[str, Any]]:
    """The one object of a plain answer, or each event of a stream."""
    events = [line.removeprefix("data:") for line in response.text.split("\n") if line.startswith("data:")]
    replies = map(parse_json, events or [response.text])
    return [reply for reply in replies if isinstance(reply, dict)]


def _outputs(reply: dict[str, Any]) -> dict[str, Any]:
    outputs = {}
    for entry in reply.get("outputs") or ():
        match entry:
            case {"name": str(name), "datatype": str(), "shape": list(), "data": list()}:
                outputs[name] = entry
    return outputs


@dataclass(frozen=True)
class Reference:
    # As the user or the config gave it.
    name: str
    checkpoint: Checkpoint

    @classmethod
    def load(cls, name: str, chat_template: str = "") -> Reference:
        """Raises `TritokError`. The checkpoint's own code is never run."""
        try:
            from tritok.checkpoint.model import Checkpoint

            return cls(name, Checkpoint.load(Settings(model=name, chat_template=chat_template)))
        except ImportError as error:
            raise TritokError(f"This Python lacks {error.name}, so it cannot read {name}. Install tritok.") from None

    def encode(self, text: str) -> list[int]:
        """Without BOS."""
        ids: list[int] = self.checkpoint.tokenizer.encode(text).tolist()
        return ids

    def decode(self, ids: list[int], skip_special: bool = True) -> str:
        tokenizer = self.checkpoint.tokenizer
        return tokenizer.decode([token for token in ids if 0 <= token < tokenizer.size], skip_special)

    def describe(self, token: int) -> str:
        """Such as: `<|im_end|>`, 151645."""
        return f"`{self.decode([token], skip_special=False)}`, {token}"


def into(reference: Reference | None) -> str:
    """The sentence for a finding that our two stages cure."""
    if reference is None:
        return INTO
    return INTO.replace("MODEL", shlex.quote(reference.name))


@dataclass
class Report:
    triton: str = ""
    requests: int = 0
    checkpoints: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Each model, and what was examined in it, whether or not that led to a finding.
    examined: dict[str, list[str]] = field(default_factory=dict)
    not_examined: list[str] = field(default_factory=list)

    def add(self, finding: Finding) -> None:
        """Pipelines share stages, so the same fault may be met twice."""
        if not any((known.code, known.found) == (finding.code, finding.found) for known in self.findings):
            self.findings.append(finding)

    def looked_at(self, model: str, what: str) -> None:
        if what not in self.examined.setdefault(model, []):
            self.examined[model].append(what)

    def skip(self, model: str, what: str, why: str) -> None:
        line = f"{model}: {what}, since {one_line(why, 300).rstrip('.')}."
        if line not in self.not_examined:
            self.not_examined.append(line)


def failure(what: str, answer: Exchange, reference: Reference | None = None) -> Finding:
    """`what` says what happened, as the start of a sentence."""
    received = one_line(answer.error, 400)
    if answer.timed_out:
        return Finding(
            "model-dead",
            f"{what}: Triton calls it ready, but it does not answer. Its process has died or hangs, or is overloaded.",
            "an answer to a small request.",
            "Restart Triton, or raise --timeout if it is only busy. `tritok serve` and `tritok health` notice this.",
            sent=answer.sent,
            received=received,
        )
    known = recognise(answer.error)
    if known is None:
        return Finding("request-failed", f"{what}.", "an answer.", _SEE_LOG, sent=answer.sent, received=received)
    needed = known.needed
    if known.code == "token-text-as-id" and reference:
        needed = right_ids(reference)
    fix = known.fix.replace(INTO, into(reference))
    return Finding(known.code, f"{what}. {known.cause}", needed, fix, sent=answer.sent, received=received)


def right_ids(reference: Reference) -> str:
    ids = reference.checkpoint.ids
    end, pad = reference.describe(ids.end.value), reference.describe(ids.pad.value)
    return f"integers. The end id is that of {end}, and the pad id that of {pad}."
