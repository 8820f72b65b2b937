"""From a parsed body to a typed object, with errors that name a field."""

from collections.abc import Sequence
from functools import reduce
from itertools import takewhile
from operator import getitem
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from plimsoll_router.errors import InvalidRequestError

T = TypeVar("T")
B = TypeVar("B", bound=BaseModel)

# A million bad items should make one error, not a million.
Items = Annotated[list[T], Field(fail_fast=True)]
# The fields of all bodies.
_FIELD_NAMES = set[str]()


class Body(BaseModel):
    """As in the servers that clients were written for, unknown fields and nulls are ignored.

    A field's docstring is its description in /docs, so it is written for API users.
    """

    model_config = ConfigDict(
        allow_inf_nan=False, protected_namespaces=(), use_attribute_docstrings=True
    )
    # Its fields' names in JSON.
    _keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls._keys = tuple(field.alias or name for name, field in cls.model_fields.items())
        _FIELD_NAMES.update(cls._keys)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: data[name] for name in cls._keys if data.get(name) is not None}
        return data


def parse_as(shape: type[B], data: dict[str, Any]) -> B:
    """A validator raises ValueError(problem), or ValueError(problem, detail) to quote the value."""
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    # A field's name is logged, so it ends before any key that the client chose.
    path = list(takewhile(lambda part: type(part) is int or part in _FIELD_NAMES, first["loc"]))
    field, detail = ".".join(map(str, path)), ""
    if len(path) < len(first["loc"]) and _has_path(data, first["loc"][: len(path) + 1]):
        detail = f"at the key {first['loc'][len(path)]!r:.64}"
    problem = first["msg"].replace("Input should", "must")
    if first["type"] == "value_error":
        problem, *quoted = first["ctx"]["error"].args
        detail = quoted[0] if quoted else detail
    elif first["type"] == "missing":
        problem = "is required"
    elif first["type"] == "model_type":
        problem = "must be an object"
    elif not problem.startswith("must"):
        problem = f"is not valid: {problem}"
    raise InvalidRequestError(field, problem, detail)


def _has_path(data: Any, path: Sequence[int | str]) -> bool:
    """False if the path ends in pydantic's name for a member of a union."""
    try:
        reduce(getitem, path, data)
    except (LookupError, TypeError):
        return False
    return True


def refuse_unsupported(body: BaseModel, *names: str) -> None:
    """An option that would change the output is never silently dropped."""
    for name in names:
        if getattr(body, name):
            raise InvalidRequestError(name, "is not supported")
