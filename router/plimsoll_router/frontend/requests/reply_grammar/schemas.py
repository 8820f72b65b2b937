"""Reads a tool's schema as far as the order and the types of its arguments depend on it."""

from collections.abc import Callable, Iterator
from typing import Any

import orjson

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.rewriting.keywords import type_of
from plimsoll_router.frontend.text.replies.values import NUMBER_CHECKS, Scalars, ValueTypes

Schema = dict[str, Any]
_ALL_TYPES = ("string", "number", "integer", "boolean", "null", "object", "array")
_MAX_DEPTH = 24
# What one step of reading counts for, against the limit on a grammar's characters.
_STEP_CHARACTERS = 8


def to_bytes(schema: Any) -> bytes:
    try:
        return orjson.dumps(schema)
    except orjson.JSONEncodeError:  # merging nests schemas, and orjson stops at 255 levels
        raise InvalidRequestError("tools", "have schemas that are too complex") from None


class ToolSchema:
    def __init__(self, root: Schema, is_strict: bool, charge: Callable[[int], None]) -> None:
        """`root` is adjusted. Unless it `is_strict`, what cannot be enforced is passed over."""
        self.root, self.is_strict, self.charge = root, is_strict, charge
        self._targets = {f"#/$defs/{name}": each for name, each in root.get("$defs", {}).items()}

    def alternatives(self, schema: Any, depth: int = 0) -> list[Schema]:
        """A value fits the schema if it fits one of these.

        They have no `$ref`, `allOf` or `anyOf` at their top, unless those could not be merged.
        """
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        self.charge(_STEP_CHARACTERS * (1 + len(schema)))
        own = {key: value for key, value in schema.items() if key != "$defs"}
        if depth > _MAX_DEPTH:
            return [own]
        parts = list(self._take_parts(own))
        merged = [own]
        for part in parts:
            options = [each for option in part for each in self.alternatives(option, depth + 1)]
            pairs = (self._merge(first, second) for first in merged for second in options)
            merged = [each for each in pairs if allowed_types(each)]
        return _with_constants_together(merged)

    def _take_parts(self, schema: Schema) -> Iterator[list[Any]]:
        """Each is a list of schemas, of which a value has to fit one."""
        if (target := self._targets.get(schema.get("$ref", ""))) is not None:
            del schema["$ref"]
            yield [target]
        yield from ([part] for part in schema.pop("allOf", ()))
        for keyword in ["anyOf"] if self.is_strict else ["anyOf", "oneOf"]:
            if keyword in schema:
                yield schema.pop(keyword)

    def _merge(self, first: Schema, second: Schema) -> Schema:
        self.charge(_STEP_CHARACTERS * (1 + len(first) + len(second)))
        # Both are written out again for each branch that they are merged into.
        self.charge(len(to_bytes([first, second])) // 4)
        self.charge(_STEP_CHARACTERS * sum(len(s.get("enum", ())) for s in (first, second)))
        merged = first | second
        if "type" in first and "type" in second:
            merged["type"] = _common_types(allowed_types(first), allowed_types(second))
        both = {key for key in first.keys() & second.keys() - {"type"} if first[key] != second[key]}
        if "required" in both:
            merged["required"] = [*first["required"], *second["required"]]
            both.discard("required")
        sides = [side.get("properties", {}) for side in (first, second)]
        if any(sides):
            self.charge(_STEP_CHARACTERS * sum(map(len, sides)))
            merged["properties"] = {
                name: _both(_property(first, name), _property(second, name))
                for name in sides[0] | sides[1]
            }
            both.discard("properties")
        if not self.is_strict or not (both or "patternProperties" in merged) or not first:
            return merged
        kept = {"type": merged["type"]} if "type" in merged else {}
        return kept | {"allOf": [first, second]}

    def value_types(self, schema: Any) -> ValueTypes:
        alternatives = self.alternatives(schema)
        listed = (value for each in alternatives for value in constants_of(each) or ())
        types = frozenset(kind for each in alternatives for kind in allowed_types(each))
        if "string" not in types or len(types) == 1:
            return ValueTypes(types)
        strings = frozenset(value for value in listed if isinstance(value, str))
        return ValueTypes(types, strings, tuple(map(_scalars, alternatives)))


def _scalars(schema: Schema) -> Scalars:
    values = constants_of(schema)
    return Scalars(
        frozenset(allowed_types(schema)),
        values and [value for value in values if not isinstance(value, str | list | dict)],
        {key: schema[key] for key in NUMBER_CHECKS if key in schema},
    )


def _with_constants_together(alternatives: list[Schema]) -> list[Schema]:
    """An enum whose values have titles comes as an `anyOf`, which may have thousands of them."""
    values, others = list[Any](), []
    for each in alternatives:
        if (listed := constants_of(each)) and each.keys() <= {"const", "enum", "type"}:
            kinds = {*allowed_types(each), *["integer"] * ("number" in allowed_types(each))}
            values += (value for value in listed if type_of(value) in kinds)
        else:
            others.append(each)
    return [{"enum": values}, *others] if len(alternatives) > len(others) + 1 else alternatives


def allowed_types(schema: Schema) -> list[str]:
    given = schema.get("type", _ALL_TYPES)
    types = [given] if isinstance(given, str) else list(given)
    if (values := constants_of(schema)) is None:
        return types
    return _common_types(types, list(dict.fromkeys(map(type_of, values))))


def constants_of(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _common_types(first: list[str], second: list[str]) -> list[str]:
    common = [name for name in first if name in second]
    has_integers = all({"integer", "number"} & set(side) for side in (first, second))
    return (
        [*common, "integer"] if has_integers and not {"integer", "number"} & {*common} else common
    )


def _property(schema: Schema, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _both(first: Any, second: Any) -> Any:
    if first is True or first == second:
        return second
    return first if second is True else {"allOf": [first, second]}
