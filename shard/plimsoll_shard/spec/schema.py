"""Reads a model's JSON files with pydantic, and reports the first bad value in one sentence.

The shards never import this, so pydantic takes none of their memory.
"""

import json
from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import CONFIG_FILE, UnsupportedError, bad_value, without_nulls

# Strict types keep strings out, and booleans out of numbers. After that, 4096.0 is an int and 1 is
# a bool, since tools write both.
Number = Annotated[StrictFloat, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(TypeAdapter(Number).validate_python)]
Switch = Annotated[bool, BeforeValidator(TypeAdapter(StrictBool | StrictFloat).validate_python)]
Section = Annotated[dict[str, Any], AfterValidator(without_nulls)]

_UNSUPPORTED = "unsupported"
# By the type of pydantic's error.
_PROBLEMS = {
    "float_type": "not a positive number",
    "finite_number": "not a positive number",
    "greater_than": "not a positive number",
    "int_from_float": "not a whole number",
    "bool_type": "not true or false",
    "bool_parsing": "not true or false",
    "list_type": "not a list",
    "tuple_type": "not a list",
    "missing": "which is too short",
    "dict_type": "not an object",
    "model_type": "not an object",
}


def only(*supported: object) -> AfterValidator:
    """For a key that changes the output: the values that are implemented."""
    choices = f". Supported: {', '.join(map(json.dumps, supported))}" if supported else ""

    def check(value: object) -> object:
        if value not in supported:
            problem = {"problem": f"which Plimsoll does not implement{choices}"}
            raise PydanticCustomError(_UNSUPPORTED, "{problem}", problem)
        return value

    return AfterValidator(check)


class Schema(BaseModel):
    """Keys that have no field are kept in `model_extra`.

    A null is the same as a key left out, unless the field's type includes None. For example,
    Mistral has a window by default, and `"sliding_window": null` turns it off.
    """

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, protected_namespaces=())

    @classmethod
    def read(cls, values: Mapping[str, Any], file: str = CONFIG_FILE) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _start_error(error.errors()[0], values, file) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        nullable = {
            k for k, field in cls.model_fields.items() if NoneType in get_args(field.annotation)
        }
        return {key: value for key, value in values.items() if value is not None or key in nullable}


def _start_error(error: ErrorDetails, values: Mapping[str, Any], file: str) -> StartError:
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return StartError(f"{file} has no {error['loc'][-1]}.")
    # The location may go on past the last key, into a list or a union.
    key, value = "", values
    for part in map(str, error["loc"]):
        if not (isinstance(value, Mapping) and part in value):
            break
        key, value = part, value[part]
    if error["type"] == _UNSUPPORTED:
        return UnsupportedError(bad_value(key, value, error["msg"], file))
    usual = error["msg"].removeprefix("Value error, ").replace("Input", "but it")
    return StartError(bad_value(key, value, _PROBLEMS.get(error["type"], usual), file))
