"""Errors in OpenAI's shape, with the status that tells a client whether to try again."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

from tritok.errors import BUSY, FAILURE, REFUSAL, RequestError, one_line

log = logging.getLogger(__name__)

_ENSEMBLE_PREFIX = re.compile(r"^(in ensemble '[^']*', )?(\[request id: [^\]]*\] )?")
# Triton's own errors on a stream, which carries no code.
_NOT_READY = (
    "Request for unknown model",
    "Server is stopping",
    "Server not ready",
    "GRPC server is shutting down",
    "Exceeds maximum queue size",
)
_BROKEN = (
    "The request was cancelled",
    "Failed to process the request",
    "unexpected inference",
    "inference input",
    "Failed to increase the shared",
)
_STATUS_OF_CODE = {"StatusCode.INVALID_ARGUMENT": 400, "StatusCode.UNAVAILABLE": 503, "StatusCode.NOT_FOUND": 503}
# A quoted value is the client's own text, so no name is looked for in it.
_NAME = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|(?<![\w.-])\w+""")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(one_line(message))
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error))
    log.error("A request failed: %s", type(error).__name__, exc_info=error)
    return ApiError(500, f"{FAILURE}{type(error).__name__}. The gateway's log has the details.")


def from_triton(message: str, code: str | None, fields: Mapping[str, str]) -> ApiError:
    """`code` is gRPC's, where there is one. `fields` maps each tensor to the field that the client knows it by."""
    message = _ENSEMBLE_PREFIX.sub("", message).partition("\n\nAt:")[0]
    status = _STATUS_OF_CODE.get(code, 500) if code else 400
    if message.startswith(BUSY):
        return ApiError(503, message, code="overloaded")
    if message.startswith(FAILURE):
        return ApiError(500, message)
    if status == 503 or message.startswith(_NOT_READY):
        log.warning("Triton is not ready: %s", one_line(message))
        return ApiError(503, "Triton is not reachable, or its models are not ready. Try again.", code="not_ready")
    if not message.startswith(REFUSAL) and (status == 500 or message.startswith(_BROKEN)):
        return ApiError(500, FAILURE + message)

    param = next((fields[name] for name in _NAME.findall(message) if name in fields), None)
    message = _NAME.sub(lambda name: fields.get(name[0], name[0]), message.removeprefix(REFUSAL))
    too_long = message.startswith("The prompt in") and "too long" in message
    return ApiError(400, message, param, "context_length_exceeded" if too_long else None)
