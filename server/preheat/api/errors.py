"""Errors in each vendor's shape."""

import logging

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Scope

from preheat.api.body import Json
from preheat.api.json_writer import json_response
from preheat.errors import ContextLengthError, RequestError, StorageError, UnavailableError

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 402: "insufficient_quota", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    402: "billing_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    500: {"x-should-retry": "false"},
    503: {"retry-after": "3"},
}


def openai_error(error: RequestError) -> Json:
    kind = _TYPES.get(error.status, "server_error" if error.is_our_fault else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.is_our_fault else "invalid_request_error")
    message = str(error)
    if isinstance(error, ContextLengthError):  # Coding agents shorten their history when they read this wording.
        message = f"prompt is too long: {error.num_tokens} tokens > {error.max_context - 1} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(error: RequestError, scope: Scope) -> Response:
    if isinstance(error, StorageError):  # The cause names files and hosts, which only the operator may see.
        logger.error("%s", error)
        error = UnavailableError(
            "The server cannot use its storage just now. Try again shortly.", code="storage_unavailable"
        )
    is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    usual = {} if "x-should-retry" in error.headers else _HEADERS.get(error.status, {})
    return json_response(
        (anthropic_error if is_anthropic else openai_error)(error), error.status, usual | error.headers
    )
