"""Builds and sends a model's responses, so that every request ends in a reply or an error."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from tritok.contract import messages
from tritok.errors import FAILURE_PREFIX, EngineError, NotReadyError, RequestError, one_line
from tritok.serving.tensors import Array

log = logging.getLogger(__name__)

# Triton's pool of shared memory grows by a mebibyte at a time. A smaller response fits while that is possible.
_SMALL_RESPONSE_BYTES = 1 << 16
_LEAST_FREE_BYTES = 4 << 20
_NO_SUCH_MODEL = "tritok-no-such-model"


def make_last_response(outputs: Mapping[str, Array]) -> Any:
    """Raises `EngineError` where shared memory has no room for it."""
    tensors = [pb_utils.Tensor(name, array) for name, array in outputs.items()]
    size = sum(map(_size_of, outputs.values()))
    disk = os.statvfs("/dev/shm")
    if size > _SMALL_RESPONSE_BYTES or disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES:
        _copy_to_shared_memory(tensors, size)
    return pb_utils.InferenceResponse(tensors)


def _size_of(array: Array) -> int:
    if array.dtype.kind == "O":
        # Each string is sent with four bytes for its length.
        return sum(map(len, array.flat)) + 4 * array.size
    return array.nbytes


def _copy_to_shared_memory(tensors: list[Any], size: int) -> None:
    """The workaround for `quirks.LOSES_A_LAST_RESPONSE`.

    A tensor is copied only once, and a call to another model copies its inputs first. So calling a model that does
    not exist makes the copy while a failure can still be reported.
    """
    call = pb_utils.InferenceRequest(model_name=_NO_SUCH_MODEL, requested_output_names=[], inputs=tensors)
    try:
        outcome = call.exec().error().message()
    except pb_utils.TritonModelException as error:
        outcome = str(error)
    if "shared memory" in outcome:
        raise EngineError(
            f"/dev/shm has no room for a response of {size} bytes. Ask for less, or give the container more with "
            "--shm-size."
        )


def make_error_response(request: Any, error: BaseException) -> Any:
    return _error_response(error, _wants_wire_errors(request))


def _wants_wire_errors(request: Any) -> bool:
    try:
        return f'"{messages.PARAMETER}"' in request.parameters()
    except UnicodeDecodeError:
        return False


def _error_response(error: BaseException, for_wire: bool, refusal_prefix: str = "") -> Any:
    """One line for the client. An unexpected error is logged in full, and the client learns only its type."""
    if not isinstance(error, (RequestError, EngineError)):
        log.error("A request failed: %s", type(error).__name__, exc_info=error)
        error = EngineError(f"{type(error).__name__}. The server's log has the details.")
    if isinstance(error, RequestError):
        message, code = refusal_prefix + str(error), pb_utils.TritonError.INVALID_ARG
        if error.cause == "busy":
            code = pb_utils.TritonError.UNAVAILABLE
    elif isinstance(error, NotReadyError):
        message, code = one_line(str(error)), pb_utils.TritonError.UNAVAILABLE
    else:
        message, code = FAILURE_PREFIX + one_line(str(error)), pb_utils.TritonError.INTERNAL
    if for_wire:
        message = messages.to_wire(error)
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))


class Responder:
    """The way back to one request's client. It ends once, and then ignores every call. No method raises.

    Use it from one thread at a time.
    """

    def __init__(self, request: Any, refusal_prefix: str = "") -> None:
        self._sender = request.get_response_sender()
        self._for_wire = _wants_wire_errors(request)
        self._refusal_prefix = refusal_prefix
        self._can_poll = True

    @property
    def ended(self) -> bool:
        return self._sender is None

    def send(self, outputs: Mapping[str, Array]) -> None:
        """Sends a response that is not the last. One that cannot be sent ends the request with an error."""
        if self.ended:
            return
        try:
            self._sender.send(pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in outputs.items()]))
        except Exception as error:
            self.fail(error)

    def finish(self, outputs: Mapping[str, Array]) -> None:
        if self.ended:
            return
        try:
            self._end_with(make_last_response(outputs))
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if self.ended:
            return
        try:
            self._end_with(_error_response(error, self._for_wire, self._refusal_prefix))
        except Exception:
            log.exception("A client could not be told that its request failed.")
            self._sender = None

    def client_left(self) -> bool:
        """Asks Triton, which costs a round trip between processes."""
        if self.ended or not self._can_poll:
            return False
        try:
            return bool(self._sender.is_cancelled())
        except Exception:
            log.exception("Triton did not say whether a client is still there, so its request runs to the end.")
            self._can_poll = False
            return False

    def _end_with(self, response: Any) -> None:
        self._sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        # Triton frees a request only when its sender is gone.
        self._sender = None
