"""Parsing a client's JSON in memory that is a bounded multiple of its size."""

import codecs
import re
from itertools import chain
from typing import Any

import orjson

from plimsoll_router.errors import EncodedBodyError, InvalidRequestError, MalformedBodyError

# Two bytes of brackets become 88 of Python objects, so their number has a limit of its own.
MAX_CONTAINERS = 32_768
# Templates, schemas and error messages all walk a body by recursion.
MAX_DEPTH = 100
_GZIP_MAGIC = b"\x1f\x8b"
_STRING_OR_OPENING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{])', re.DOTALL)


def parse_json(body: bytes) -> dict[str, Any]:
    openings = body.count(b"[") + body.count(b"{")
    if openings > MAX_CONTAINERS:
        count = sum(1 for match in _STRING_OR_OPENING.finditer(body) if match[1])
        if count > MAX_CONTAINERS:
            problem = f"The body has {count} arrays and objects. The limit is {MAX_CONTAINERS}"
            raise InvalidRequestError(None, problem)
    try:
        data = orjson.loads(memoryview(body)[3 if body.startswith(codecs.BOM_UTF8) else 0 :])
    except orjson.JSONDecodeError as error:
        if body.startswith(_GZIP_MAGIC):
            raise EncodedBodyError("Content-Encoding", "gzip") from None
        raise MalformedBodyError(f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequestError(None, "The body must be a JSON object")
    if openings > MAX_DEPTH and _is_too_deep(data):
        raise InvalidRequestError(None, f"The body is nested more than {MAX_DEPTH} levels deep")
    return data


def _is_too_deep(data: dict[str, Any]) -> bool:
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(v.values() if type(v) is dict else v for v in level)
        level = [child for child in children if type(child) in (dict, list)]
    return bool(level)
