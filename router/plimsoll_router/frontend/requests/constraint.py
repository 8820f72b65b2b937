"""Structured output: the grammar that an output must match, from any of the APIs' forms."""

from dataclasses import dataclass
from typing import Any, Literal

import orjson

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.json_input import parse_json
from plimsoll_router.frontend.requests.schema import adjusted

MAX_CONSTRAINT_BYTES = 256 * 1024
# If any whitespace is allowed, a model may generate whitespace until its token limit.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


@dataclass(frozen=True)
class Constraint:
    """`field` is where the client put it, for error messages."""

    field: str
    syntax: Literal["lark", "regex", "gbnf"]
    source: str
    # The Lark grammar of a whole reply, of which `source` is for the content, if there is one.
    outer: str = ""
    # Whether any text may follow a complete match.
    is_open_ended: bool = False
    is_json: bool = False

    def __post_init__(self) -> None:
        check_size(self.field, len(self.source.encode()))


def json_rule(field: str, schema: Any) -> str:
    """A schema, as the body of a Lark rule."""
    if isinstance(schema, str):
        try:
            schema = parse_json(schema.encode(), "The string")
        except InvalidRequestError as error:
            raise InvalidRequestError(field, f"must hold a JSON schema. {error}") from None
    if not isinstance(schema, dict):
        raise InvalidRequestError(field, "must be a JSON schema: an object, or one in a string")
    options = {"x-guidance": _JSON_STYLE}
    return f"%json {orjson.dumps(adjusted(field, schema) | options).decode()}"


def literal(text: str) -> str:
    """Exactly this text, in Lark."""
    return orjson.dumps(text).decode().replace("\x7f", "\\u007f")


def from_schema(field: str, schema: Any) -> Constraint:
    return Constraint(field, "lark", f"start: {json_rule(field, schema)}", is_json=True)


def any_object(field: str) -> Constraint:
    return from_schema(field, {"type": "object"})


def from_regex(field: str, pattern: Any) -> Constraint:
    return Constraint(field, "regex", _text(field, pattern))


def from_choices(field: str, choices: Any) -> Constraint:
    if not isinstance(choices, list) or set(map(type, choices)) != {str}:
        raise InvalidRequestError(field, "must be a list of one or more strings")
    return Constraint(field, "lark", f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}")


def from_grammar(field: str, grammar: Any) -> Constraint:
    source = _text(field, grammar).removeprefix("\ufeff")
    check_size(field, len(source.encode()))  # first, since each line takes 80 bytes
    is_gbnf = any(line.split("::=")[0].strip() == "root" for line in source.splitlines())
    return Constraint(field, "gbnf" if is_gbnf else "lark", source)


def from_typed_value(field: str, given: dict[str, Any]) -> Constraint | None:
    """TGI's `{type, value}`, and OpenAI's `response_format`, which overlap."""
    value = given.get("value")
    match given.get("type"):
        case "text":
            return None
        case "regex":
            return from_regex(field, value)
        case "choice":
            return from_choices(field, value)
        case "grammar":
            return from_grammar(field, value)
        case "json_object" if value is None:
            return any_object(field)
        case "json" | "json_object":
            return from_schema(field, value)
        case "json_schema":
            wrapper = given.get("json_schema") or value
            if not isinstance(wrapper, dict) or wrapper.get("schema") is None:
                raise InvalidRequestError(
                    field, "of type json_schema needs an object with `schema`"
                )
            return from_schema(field, wrapper["schema"])
    raise InvalidRequestError(
        field, "must have the type text, json, json_object, json_schema, regex, choice or grammar"
    )


def check_size(field: str, size: int) -> None:
    if size > MAX_CONSTRAINT_BYTES:
        problem = f"must be at most {MAX_CONSTRAINT_BYTES} bytes. Given: {size}"
        raise InvalidRequestError(field, problem)


def _text(field: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidRequestError(field, "must be a string that is not empty")
    return value
