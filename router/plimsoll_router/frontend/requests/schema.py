"""Adjusts a JSON schema where llguidance would refuse a harmless keyword, or round a number."""

from typing import Any

from plimsoll_router.errors import InvalidRequestError

# llguidance holds numbers as doubles.
_LARGEST_EXACT = 2**53 - 1
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_KNOWN_FORMATS = (
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
)
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("default", "examples", "example", "description", "title")


def adjusted(field: str, schema: Any) -> Any:
    if isinstance(schema, list):
        return [adjusted(field, item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            result[keyword] = {name: adjusted(field, item) for name, item in value.items()}
        elif keyword in _BOUNDS and _is_inexact(value) and value * _BOUNDS[keyword] > 0:
            result[keyword] = _LARGEST_EXACT * _BOUNDS[keyword]  # stricter, so still valid
        elif keyword in ("const", "enum", *_BOUNDS):
            if _holds_inexact(value):
                problem = (
                    f"has a number beyond 2^53 in `{keyword}`, which cannot be matched exactly"
                )
                raise InvalidRequestError(field, problem)
            result[keyword] = value
        # By the standard, a format is only a hint.
        elif keyword not in _ANNOTATIONS and (keyword != "format" or value in _KNOWN_FORMATS):
            result[keyword] = adjusted(field, value)
    return result


def _is_inexact(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > _LARGEST_EXACT


def _holds_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact, value.values() if isinstance(value, dict) else value))
    return _is_inexact(value)
