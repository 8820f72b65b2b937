"""Anthropic's error shape."""

from collections.abc import Mapping
from typing import Any

from plimsoll_router.errors import InvalidRequestError, PromptTooLongError, RequestError
from plimsoll_router.frontend.api.endpoint import Dialect

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
    431: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def describe_error(error: RequestError, names: Mapping[str, str]) -> tuple[int, Any]:
    message = error.message(names)
    if isinstance(error, PromptTooLongError):
        # Claude Code reads the two numbers from these words, to know how much to compact.
        count = f"at least {error.limit + 1}" if error.tokens is None else error.tokens
        message = f"prompt is too long: {count} tokens > {error.limit} maximum (max_input_tokens)"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    fields: dict[str, Any] = {"type": kind, "message": message}
    if isinstance(error, InvalidRequestError) and error.field == "thread":
        # On this code, the SDK's tool runner sends the whole conversation instead.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return error.status, {"type": "error", "error": fields}


DIALECT = Dialect(describe_error, request_id_header="request-id")
