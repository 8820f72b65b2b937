"""The one parser of clients' JSON: for bodies, and for the strings in them that hold JSON.

Each call is charged to the request's allowance, which keeps the memory that all of them take
within a multiple of the body's size.
"""

import codecs
import re
from contextlib import suppress
from itertools import chain
from typing import Any

import orjson
from pydantic_core import from_json

from plimsoll_router.errors import EncodedBodyError, InvalidRequestError, MalformedBodyError
from plimsoll_router.frontend.text.allowance import current_allowance
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled

# Templates, schemas and error messages all walk a body by recursion.
MAX_DEPTH = 100
_GZIP_MAGIC = b"\x1f\x8b"
# A string, the opening of an array or object, or a sign, fraction or exponent. Booleans end in "e".
_COUNTED = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{])|[-.eE][-+.eE\d]*+', re.DOTALL)


def parse_json(body: bytes, name: str = "The body") -> dict[str, Any]:
    """`name` is what errors call it."""
    raise_if_cancelled()
    containers = _charge(body)
    try:
        data = orjson.loads(memoryview(body)[3 if body.startswith(codecs.BOM_UTF8) else 0 :])
    except orjson.JSONDecodeError as error:
        if body.startswith(_GZIP_MAGIC):
            raise EncodedBodyError("Content-Encoding", "gzip") from None
        raise MalformedBodyError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequestError(None, f"{name} must be a JSON object")
    if containers > MAX_DEPTH and _is_too_deep(data):
        raise InvalidRequestError(None, f"{name} is nested more than {MAX_DEPTH} levels deep")
    return data


def parse_arguments(text: str) -> dict[str, Any]:
    """Of a past call, which a token limit may have cut off in a stream. Raises ValueError."""
    try:
        return parse_json(text.strip().encode() or b"{}", "The string")
    except MalformedBodyError as error:
        problem = str(error)
        with suppress(ValueError):
            data = from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
            if isinstance(data, dict) and not _is_too_deep(data) and _is_unfinished(text):
                return data
    except InvalidRequestError as error:
        problem = str(error)
    raise ValueError(f"must hold a JSON object. {problem}")


def _is_unfinished(text: str) -> bool:
    """Whether its only fault is that it ends too soon."""
    try:
        from_json(text)
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def _charge(body: bytes) -> int:
    """Returns the number of arrays and objects."""
    allowance = current_allowance()
    containers_before = allowance.containers_left
    for match in _COUNTED.finditer(body):
        if match.lastindex:
            allowance.containers_left -= 1
        else:
            allowance.scalars_left -= 1
        if allowance.containers_left < 0 or allowance.scalars_left < 0:
            allowance.is_exceeded = True
            raise InvalidRequestError(
                None,
                f"The request has too many JSON values. The limit is {allowance.max_containers} "
                f"arrays and objects, and {allowance.max_scalars} keys and other values, not "
                "counting token ids. It includes JSON inside strings, such as `arguments`",
            )
    return containers_before - allowance.containers_left


def _is_too_deep(data: dict[str, Any]) -> bool:
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(v.values() if type(v) is dict else v for v in level)
        level = [child for child in children if type(child) in (dict, list)]
    return bool(level)
