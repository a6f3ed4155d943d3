"""What every adapter does: load, read a request, and publish metrics."""

import contextlib
import ctypes
import faulthandler
import json
import logging
import os
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import triton_python_backend_utils as pb_utils

from tritok.check.files.repository import check_siblings
from tritok.checkpoint.model import Checkpoint
from tritok.contract import messages
from tritok.contract.fields import CARRIED
from tritok.contract.tensors import ENSEMBLE_INPUT_NAMES
from tritok.contract.unread_fields import check_unread_fields
from tritok.errors import LOG_PREFIX, RequestError, TritokError
from tritok.plugins import load_plugins
from tritok.postprocessing.reader import Postprocessor
from tritok.processor import Processor
from tritok.repository.deployment import check_at_load
from tritok.repository.read import ModelFolder, ModelSet, read_models, set_of
from tritok.serving.metrics import DESCRIPTIONS, FLUSH_SECONDS, GAUGES, SHARED_GAUGES, Series
from tritok.serving.origin import Origin
from tritok.serving.tensors import Array, check_undeclared, rows_of
from tritok.settings import Settings
from tritok.support.memory import settle_after_loading
from tritok.triton import quirks
from tritok.triton.processes import descendants

log = logging.getLogger("tritok")

TakeChanges = Callable[[], Mapping[Series, float]]
_STANDARD_ERROR = 2


class _PrefixedLines(logging.Formatter):
    """`serve` shows only the lines that have the prefix, so each line of a traceback gets it."""

    def format(self, record: logging.LogRecord) -> str:
        return textwrap.indent(super().format(record), LOG_PREFIX)


@dataclass(frozen=True)
class LoadingModel:
    """The model that Triton is loading."""

    name: str
    repository: Path
    settings: Settings
    parameters: dict[str, str]
    decoupled: bool

    @cached_property
    def names(self) -> ModelSet:
        return set_of(self.name, {path.parent.name for path in self.repository.glob("*/config.pbtxt")})

    @cached_property
    def siblings(self) -> dict[str, ModelFolder]:
        """The models of its set, itself included, by their own names."""
        models, _ = read_models(self.repository, [self.name, *self.names.by_role.values()])
        return models

    def is_edited(self, sibling: str) -> bool:
        """Whether a model of this repository may do something else than tritok's code would with our parameters."""
        folder = self.siblings.get(sibling)
        return folder is None or not folder.runs_our_adapter_unchanged() or folder.stored() != self.parameters

    def check_siblings(self) -> None:
        """No flag overrides this, since the replies would be another model's."""
        for name in {self.name, self.names.ensemble} & self.siblings.keys():
            ensemble = self.siblings[name]
            # A true ensemble has no code of its own that could refuse.
            if name == self.name or (ensemble.steps() and self.names.label and self.name == self.names.preprocessing):
                for finding in check_siblings(ensemble, self.siblings):
                    raise TritokError(str(finding))

    def load_processor(self) -> Processor:
        """Behind a gateway, this model may never get a request."""
        processor = Processor(self.settings, self.repository, may_stay_idle=True)
        check_at_load(self.settings, self.repository, self.name, processor.preprocessor.checkpoint)
        return processor

    def load_checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoint.load(self.settings)
        check_at_load(self.settings, self.repository, self.name, checkpoint)
        return checkpoint

    def postprocessor_for(self, checkpoint: Checkpoint) -> Postprocessor:
        """The reading half of a `Processor`, for a model that has no need of a tokenizer's memory."""
        return Postprocessor(checkpoint.tokenizer.detokenizer, load_plugins(self.settings.plugin))


@contextlib.contextmanager
def loading(args: Mapping[str, str]) -> Iterator[LoadingModel]:
    """The body of `initialize`. A refusal fails the load with its own words."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.handlers[0].setFormatter(_PrefixedLines())
        log.setLevel(logging.INFO)
        log.propagate = False
    _make_shared_memory_private()
    threading.Thread(target=_end_with_triton, args=(os.getppid(),), name="parent-watch", daemon=True).start()
    config = json.loads(args["model_config"])
    parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
    decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
    try:
        settings = Settings.from_parameters(parameters)
        model = LoadingModel(args["model_name"], Path(args["model_repository"]).parent, settings, parameters, decoupled)
        model.check_siblings()
        yield model
    except TritokError as error:
        raise pb_utils.TritonModelException(str(error)) from None
    settle_after_loading()


def _make_shared_memory_private() -> None:
    """For a Triton that `serve` has not started. See `quirks.SHARES_ITS_MEMORY`."""
    # The command line is the stub, the model's file, and the name of its shared memory.
    region = psutil.Process().cmdline()[2]
    Path("/dev/shm", region.lstrip("/")).chmod(0o600)


def _end_with_triton(triton_pid: int) -> None:
    """Once Triton is dead, its stub may hang in `finalize` for ever, holding its locks and its GPU."""
    while os.getppid() == triton_pid:
        time.sleep(0.2)
    for process in descendants(os.getpid()):
        with contextlib.suppress(psutil.Error):
            process.kill()
    os._exit(1)


def is_counted(question: messages.Question | None) -> bool:
    return not isinstance(question, messages.Generate) or question.is_counted


def key_name_in(question: messages.Question | None) -> str:
    return question.key_name if isinstance(question, (messages.Generate, messages.Prepare)) else ""


def inputs_of(request: Any) -> dict[str, Array]:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def origin_of(request: Any) -> Origin:
    """Triton has a context for the request only while it traces with OpenTelemetry."""
    context = _json_object(request.trace().get_context())
    return Origin.from_client(request.request_id(), context.get("traceparent", ""))


def parameters_of(request: Any) -> dict[str, Any]:
    try:
        return _json_object(request.parameters())
    except UnicodeDecodeError:
        raise RequestError("An unknown key, or its value, is not valid UTF-8. Remove it.") from None
    except ValueError:
        raise RequestError("An unknown key has a value that is not valid JSON. Remove it.") from None


def _json_object(text: str | None) -> dict[str, Any]:
    return dict(json.loads(text or "{}"))


def rows_with_carried(inputs: Mapping[str, Array], parameters: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each prompt's fields. Those that are `CARRIED` may be in a question, or be parameters."""
    undeclared = {name: parameters[name] for name in CARRIED & ENSEMBLE_INPUT_NAMES if name in parameters}
    rows = [undeclared | row for row in rows_of(inputs)]
    question = messages.question_in(parameters)
    if isinstance(question, (messages.Generate, messages.Prepare)) and question.carried:
        try:
            for row, carried in zip(rows, question.carried, strict=True):
                row.update({name: carried[name] for name in CARRIED if name in carried})
        except (TypeError, ValueError):
            raise RequestError(f"{messages.PARAMETER} does not fit this request. Leave it out.") from None
    return rows


def check_parameters(parameters: Mapping[str, Any]) -> None:
    """Triton turns a key that names no input into a parameter, so a typo would pass."""
    unknown = {}
    for key, value in parameters.items():
        if key in ENSEMBLE_INPUT_NAMES:
            if key not in CARRIED:
                check_undeclared(key, value)
        elif not key.startswith("triton_") and key != messages.PARAMETER:
            unknown[key] = value
    if unknown:
        check_unread_fields(unknown, ENSEMBLE_INPUT_NAMES)


# A process has only one such timer.
_TIMER_LOCK = threading.Lock()


@contextlib.contextmanager
def _ending_if_stuck() -> Iterator[None]:
    """The workaround for `quirks.HANGS_IN_A_METRIC`."""
    with _TIMER_LOCK:
        faulthandler.dump_traceback_later(quirks.METRIC_SECONDS, exit=True, file=_STANDARD_ERROR)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


class Publisher:
    """Sends metrics to Triton on a timer, since each update is a round trip between processes."""

    def __init__(self, model: str, take_changes: TakeChanges) -> None:
        """`take_changes` gives what each counter has gained since it was last called, and each gauge's new value."""
        self._model = model
        self._take_changes = take_changes
        self._families: dict[str, Any] = {}
        self._counters: dict[Series, Any] = {}
        self._has_warned = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        # Python would delete them when it ends. See `quirks.FREES_SHARED_METRICS`.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _run(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self._publish()
        self._publish()

    def _publish(self) -> None:
        try:
            if changes := self._take_changes():
                with _ending_if_stuck():
                    self._update(changes)
        except Exception as error:  # Triton may run without metrics.
            if not self._has_warned:
                log.warning("The tritok_* metrics cannot be published: %s", error)
            self._has_warned = True

    def _update(self, changes: Mapping[Series, float]) -> None:
        for series, amount in changes.items():
            counter = self._counter(series)
            if series.name in GAUGES:
                counter.set(amount)
            elif amount:
                counter.increment(amount)

    def _counter(self, series: Series) -> Any:
        if series not in self._counters:
            name = f"tritok_{series.name}{series.suffix}"
            if name not in self._families:
                kind = pb_utils.MetricFamily.COUNTER
                if series.name in GAUGES + SHARED_GAUGES:
                    kind = pb_utils.MetricFamily.GAUGE
                self._families[name] = pb_utils.MetricFamily(
                    name=name, description=DESCRIPTIONS[series.name], kind=kind
                )
            labels = {"model": self._model}
            if series.label:
                labels[series.label] = series.label_value
            self._counters[series] = self._families[name].Metric(labels=labels)
        return self._counters[series]
