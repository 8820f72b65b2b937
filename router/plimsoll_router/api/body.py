"""From the bytes of a body to a typed object, in bounded memory, with errors that name a field."""

import codecs
import re
from typing import Annotated, Any, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from plimsoll_router.errors import InvalidRequestError, MalformedBodyError

# Two bytes of brackets become 88 of Python objects, so their number has a limit of its own.
MAX_CONTAINERS = 32_768
_STRING_OR_OPENING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{])', re.DOTALL)

T = TypeVar("T")
B = TypeVar("B", bound=BaseModel)

# A million bad items should make one error, not a million.
Items = Annotated[list[T], Field(fail_fast=True)]


class Body(BaseModel):
    """As in the servers that clients were written for, unknown fields and nulls are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: data[name] for name in cls.model_fields if data.get(name) is not None}
        return data


def parse_json(body: bytes | bytearray) -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        count = sum(1 for match in _STRING_OR_OPENING.finditer(body) if match[1])
        if count > MAX_CONTAINERS:
            problem = f"The body has {count} arrays and objects. The limit is {MAX_CONTAINERS}"
            raise InvalidRequestError(None, problem)
    try:
        data = orjson.loads(memoryview(body)[3 if body.startswith(codecs.BOM_UTF8) else 0 :])
    except orjson.JSONDecodeError as error:
        raise MalformedBodyError(f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequestError(None, "The body must be a JSON object")
    return data


def parse_as(shape: type[B], data: dict[str, Any]) -> B:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
        field = ".".join(str(part)[:64] for part in first["loc"])
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if first["type"] == "missing":
            problem = "is required"
        elif first["type"] == "model_type":
            problem = "must be an object"
        elif first["type"] != "value_error" and not problem.startswith("must"):
            problem = f"is not valid: {problem}"
        raise InvalidRequestError(field, problem) from None


def refuse_unbuilt(body: BaseModel, *names: str) -> None:
    """An option that would change the reply is never silently dropped."""
    for name in names:
        if getattr(body, name):
            raise InvalidRequestError(name, "is not supported")
