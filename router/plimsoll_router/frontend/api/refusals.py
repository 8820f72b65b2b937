"""The shape of an error for a request that is refused before it reaches its endpoint."""

from typing import Any

from plimsoll_router.errors import RequestError
from plimsoll_router.frontend.api.anthropic import errors as anthropic
from plimsoll_router.frontend.api.endpoint import Dialect
from plimsoll_router.frontend.api.openai import common as openai
from plimsoll_router.frontend.api.tgi import generate as tgi


def dialect_at(path: str) -> Dialect:
    if f"{path}/".startswith("/v1/messages/"):
        return anthropic.DIALECT
    return openai.DIALECT if path.startswith("/v1/") else tgi.DIALECT


def error_body(path: str, error: RequestError) -> Any:
    return dialect_at(path).describe(error, {})[1]
