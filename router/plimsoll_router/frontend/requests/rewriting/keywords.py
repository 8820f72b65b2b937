"""Reads the keywords of one schema as draft 2020-12 has them, and leaves out all others."""

from collections.abc import Callable
from typing import Any

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.string_rules import FORMATS

TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
# llguidance holds numbers as doubles.
_LARGEST_EXACT = 2**53 - 1
_BEYOND_ANY_OUTPUT = 2**31 - 1
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_IN_PLACE = {"$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_type(value: Any) -> bool:
    names = [value] if isinstance(value, str) else value
    return _is_list_of(str, names) and TYPES.issuperset(names)


_Shape = tuple[str, Callable[[Any], bool]]
_SCHEMA: _Shape = ("a schema", _is_schema)
_SCHEMAS: _Shape = ("a list of schemas", lambda v: _is_list_of(dict | bool, v))
_SCHEMAS_BY_NAME: _Shape = (
    "an object of schemas",
    lambda v: isinstance(v, dict) and all(map(_is_schema, v.values())),
)
_NAMES_BY_NAME: _Shape = (
    "an object of lists of strings",
    lambda v: isinstance(v, dict) and all(_is_list_of(str, names) for names in v.values()),
)
_COUNT: _Shape = ("a whole number", lambda v: _is_number(v) and v >= 0 and v % 1 == 0)
_TEXT: _Shape = ("a string", lambda v: isinstance(v, str))
# For each keyword, the type that it restricts, if any, and its own shape. Numbers include integers.
_KEYWORDS: dict[str, tuple[str | None, _Shape]] = {
    "type": (None, (f"among {', '.join(sorted(TYPES))}", _is_type)),
    "const": (None, ("a value", lambda v: True)),
    "enum": (None, ("a list", lambda v: isinstance(v, list))),
    **dict.fromkeys(["$ref", "$dynamicRef"], (None, _TEXT)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf"], (None, _SCHEMAS)),
    **dict.fromkeys(["not", "if", "then", "else"], (None, _SCHEMA)),
    **dict.fromkeys([*_BOUNDS, "multipleOf"], ("integer", ("a number", _is_number))),
    **dict.fromkeys(["minLength", "maxLength"], ("string", _COUNT)),
    **dict.fromkeys(["pattern", "format"], ("string", _TEXT)),
    **dict.fromkeys(["minItems", "maxItems", "minContains", "maxContains"], ("array", _COUNT)),
    **dict.fromkeys(["items", "contains", "unevaluatedItems"], ("array", _SCHEMA)),
    "prefixItems": ("array", _SCHEMAS),
    "uniqueItems": ("array", ("true or false", lambda v: isinstance(v, bool))),
    **dict.fromkeys(["minProperties", "maxProperties"], ("object", _COUNT)),
    **dict.fromkeys(
        ["properties", "patternProperties", "dependentSchemas"], ("object", _SCHEMAS_BY_NAME)
    ),
    **dict.fromkeys(
        ["additionalProperties", "unevaluatedProperties", "propertyNames"], ("object", _SCHEMA)
    ),
    "required": ("object", ("a list of strings", lambda v: _is_list_of(str, v))),
    "dependentRequired": ("object", _NAMES_BY_NAME),
}
HOLD_A_SCHEMA = {keyword for keyword, (_, shape) in _KEYWORDS.items() if shape is _SCHEMA}
HOLD_A_LIST = {keyword for keyword, (_, shape) in _KEYWORDS.items() if shape is _SCHEMAS}
HOLD_AN_OBJECT = {keyword for keyword, (_, shape) in _KEYWORDS.items() if shape is _SCHEMAS_BY_NAME}


def keywords_of(field: str, schema: dict[str, Any], is_strict: bool) -> dict[str, Any]:
    """Those that restrict its types. One that cannot be used is an error only if `is_strict`."""
    result: dict[str, Any] = {}
    types = types_of(schema) if _is_type(schema.get("type")) else TYPES
    for keyword, value in _in_latest_draft(schema).items():
        if keyword not in _KEYWORDS:
            continue
        applies_to, shape = _KEYWORDS[keyword]
        if applies_to and applies_to not in types:
            continue
        # By the standard, a format is only a hint.
        if keyword == "format" and not (isinstance(value, str) and value in FORMATS):
            continue
        description, fits = shape
        problem = None if fits(value) else f"cannot be used: `{keyword}` must be {description}"
        if keyword in _BOUNDS and _holds_inexact(value) and not problem:
            # Where it is stricter, it is still valid.
            value = _LARGEST_EXACT * _BOUNDS[keyword] if value * _BOUNDS[keyword] > 0 else value
        if keyword in ("const", "enum", *_BOUNDS) and _holds_inexact(value) and not problem:
            problem = f"has a number beyond 2^53 in `{keyword}`, which cannot be matched exactly"
        if problem and is_strict:
            raise InvalidRequestError(field, problem)
        if problem:
            continue
        if keyword == "type" and isinstance(value, list):
            result[keyword] = list(dict.fromkeys(value))
        elif shape is not _COUNT:
            result[keyword] = value
        elif value < _BEYOND_ANY_OUTPUT or keyword.startswith("min"):
            result[keyword] = int(min(value, _BEYOND_ANY_OUTPUT))
    for unevaluated, rest in (
        ("unevaluatedProperties", "additionalProperties"),
        ("unevaluatedItems", "items"),
    ):
        if unevaluated in result and (
            rest in result or not result.keys() & {*_IN_PLACE, "contains"}
        ):
            result.setdefault(rest, result.pop(unevaluated))
    return result


def restricts(keyword: str, kind: str) -> bool:
    """Whether the keyword says anything about values of that type."""
    return _KEYWORDS[keyword][0] in (None, "integer" if kind == "number" else kind)


def types_of(keywords: dict[str, Any]) -> frozenset[str]:
    """With "integer" wherever "number" is, so that two of these can be intersected."""
    given = keywords.get("type", TYPES)
    types = frozenset([given] if isinstance(given, str) else given)
    return types | {"integer"} if "number" in types else types


def type_of(value: Any) -> str:
    if _is_number(value):
        return "number" if value % 1 else "integer"
    names = {bool: "boolean", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _in_latest_draft(schema: dict[str, Any]) -> dict[str, Any]:
    # Some clients write null for what is not set.
    result = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if isinstance(result.get("items"), list):
        result["prefixItems"] = result.pop("items")
        if "additionalItems" in result:
            result["items"] = result["additionalItems"]
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(result.get(flag), bool) and result.pop(flag) and bound in result:
            result[flag] = result.pop(bound)
    if isinstance(result.get("dependencies"), dict):
        given = result["dependencies"].items()
        result.setdefault("dependentRequired", {k: v for k, v in given if isinstance(v, list)})
        result.setdefault("dependentSchemas", {k: v for k, v in given if not isinstance(v, list)})
    if "$recursiveRef" in result:
        result["$dynamicRef"] = result["$recursiveRef"]
    return result


def _holds_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact, value.values() if isinstance(value, dict) else value))
    return _is_number(value) and abs(value) > _LARGEST_EXACT
