"""Errors in each protocol's shape, with the status that tells a client whether to try again."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from tritok.contract.unread_fields import MisspeltKeyError
from tritok.errors import FAILURE_PREFIX, EngineError, NotReadyError, RequestError, TritokError, one_line

log = logging.getLogger(__name__)

# OpenAI's code for a refusal's cause.
_CODES = {"too_long": "context_length_exceeded", "unsupported": "unsupported_parameter"}

# The cause of an error that has none of its own, by its code and else by its status.
_CAUSES = {"unsupported_parameter": "unsupported", 401: "unauthorized", 404: "not_found", 405: "not_found"}
_CAUSES |= {413: "limit", 500: "error", 503: "not_ready"}
# A place in the fields, such as `messages[2].content[0]`, and each of its steps.
_STEP = r"\.\w+|\[\d+\]"
_PLACE = re.compile(rf"\b(?:messages|tools)\[\d+\](?:{_STEP})*")
_OVERFLOW = re.compile(r"too long: (?:about )?(\d+) tokens\D*(\d+)")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(TritokError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, cause: str = ""
    ) -> None:
        """`cause` is for the metrics and the access log."""
        super().__init__(one_line(message))
        self.status, self.param, self.code = status, param, code
        # What Anthropic's SDKs read to recover by themselves.
        self.details: dict[str, Any] = {}
        self.cause = cause or _CAUSES.get(code) or _CAUSES.get(status, "invalid")

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that reads a large body sends its error back by pickle."""
        return type(self), (self.status, str(self)), vars(self)

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: dict[str, Any] = {"type": kind, "message": str(self)}
        if self.details:
            error["details"] = self.details
        return {"type": "error", "error": error}

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error"
        if self.status >= 500:
            kind = "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception, client_names: Mapping[str, str] | None = None) -> ApiError:
    """`client_names` has the name by which the client gave each field. An error of no known kind is a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, MisspeltKeyError):
        return ApiError(400, str(error), error.fields[0], "unknown_parameter")
    if isinstance(error, RequestError):
        return _refusal(error, client_names or {})
    if isinstance(error, NotReadyError):
        # Its message may hold an address that is not the client's to know.
        log.warning("Triton is not ready: %s", error)
        return ApiError(503, "Triton is not reachable, or its models are not ready. Try again.", code="not_ready")
    if isinstance(error, EngineError):
        return ApiError(500, FAILURE_PREFIX + str(error))
    log.error("A request failed: %s", type(error).__name__, exc_info=error)
    return ApiError(500, f"{FAILURE_PREFIX}{type(error).__name__}. The gateway's log has the details.")


def _refusal(error: RequestError, client_names: Mapping[str, str]) -> ApiError:
    message = str(error)
    if error.cause == "busy":
        return ApiError(503, message, code="overloaded", cause=error.cause)
    given = [field for field in error.fields if field in client_names]
    param = next((client_names[field] for field in given), None)
    for field in given:
        message = re.sub(rf"\b{field}\b(?!\[\d)", client_names[field], message, count=1)
    message = _PLACE.sub(lambda place: _clients_place(place[0], client_names), message)
    if error.cause == "too_long" and (lengths := _OVERFLOW.search(message)):
        # Claude Code and LangChain look for Anthropic's words, and LiteLLM for OpenAI's, before they shorten a chat.
        tokens, limit = lengths.groups()
        message = (
            f"prompt is too long: {tokens} tokens > {limit} maximum. "
            f"This model's maximum context length is {limit} tokens. {message}"
        )
    return ApiError(400, message, param, _CODES.get(error.cause), error.cause)


def _clients_place(place: str, client_names: Mapping[str, str]) -> str:
    """Replaces the longest start of a place for which the client has a name of its own."""
    ends = [step.start() for step in re.finditer(_STEP, place)]
    for end in reversed([*ends, len(place)]):
        if place[:end] in client_names:
            return client_names[place[:end]] + place[end:]
    return place
