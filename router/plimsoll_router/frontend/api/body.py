"""From a parsed body to a typed object, with errors that name a field."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from plimsoll_router.errors import InvalidRequestError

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


def parse_as(shape: type[B], data: dict[str, Any]) -> B:
    """A validator raises ValueError(problem), or ValueError(problem, detail) to quote the value."""
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = ".".join(str(part)[:64] for part in first["loc"])
        if first["type"] == "value_error":
            raise InvalidRequestError(field, *first["ctx"]["error"].args) from None
        problem = first["msg"].replace("Input should", "must")
        if first["type"] == "missing":
            problem = "is required"
        elif first["type"] == "model_type":
            problem = "must be an object"
        elif not problem.startswith("must"):
            problem = f"is not valid: {problem}"
        raise InvalidRequestError(field, problem) from None


def refuse_unbuilt(body: BaseModel, *names: str) -> None:
    """An option that would change the output is never silently dropped."""
    for name in names:
        if getattr(body, name):
            raise InvalidRequestError(name, "is not supported")
