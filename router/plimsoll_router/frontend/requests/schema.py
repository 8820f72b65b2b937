"""Adjusts a JSON schema, so that llguidance accepts it if it can be enforced.

The result is in draft 2020-12, has only keywords that restrict something, and refers only to `#`
and `#/$defs/NAME`. A subschema is an object or false, but `additionalProperties` may be true. A
keyword that cannot be enforced stays, for llguidance to refuse by name or, if lenient, to skip.
"""

import re
from contextlib import suppress
from typing import Any

import orjson

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.rewriting import containers, patterns
from plimsoll_router.frontend.requests.rewriting.budget import Budget, RewriteError
from plimsoll_router.frontend.requests.rewriting.disjointness import are_disjoint
from plimsoll_router.frontend.requests.rewriting.document import Document, Schema
from plimsoll_router.frontend.requests.rewriting.keywords import (
    HOLD_A_LIST,
    HOLD_A_SCHEMA,
    HOLD_AN_OBJECT,
    TYPES,
    types_of,
)
from plimsoll_router.frontend.requests.string_rules import FORMATS
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled

# With these values, these keywords restrict nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["minLength", "minItems", "minProperties"], 0),
    **{key: [] for key in ("allOf", "prefixItems", "required")},
    **{key: {} for key in ("items", "then", "else", "unevaluatedItems", "unevaluatedProperties")},
    **{key: {} for key in ("patternProperties", "dependentRequired", "dependentSchemas")},
    "pattern": "",
    "not": False,
    "uniqueItems": False,
}
_Tags = tuple[str, ...]


def adjusted(field: str, schema: Any, is_strict: bool = True, is_for_tool: bool = False) -> Any:
    """All that matches the result matches the schema. Unless strict, bad keywords are dropped.

    A tool's schema is taken apart later, so nothing in it refers to `#`.
    """
    if not isinstance(schema, dict):
        return schema
    return _Adjuster(field, schema, is_strict).result(is_for_tool)


class _Adjuster:
    """`tags` are the discriminators of the unions around a schema, which it has to require."""

    def __init__(self, field: str, root: dict[str, Any], is_strict: bool) -> None:
        self._field = field
        self._root = root
        self._document = Document(field, root, is_strict)
        self._definitions: dict[str, Schema] = {}
        self._pointers: dict[tuple[int, _Tags], str] = {(id(root), ()): "#"}
        # A queue, since a chain of references may be longer than Python's stack.
        self._pending: list[tuple[str, dict[str, Any], _Tags]] = []
        self._patterns: dict[tuple[str, bool], tuple[list[str], bool]] = {}

    def result(self, defines_root: bool) -> dict[str, Any]:
        if defines_root:
            self._pointers.clear()
        root = self._contents(self._root, ())
        for name, schema, tags in self._pending:
            self._definitions[name] = self._contents(schema, tags)
        result = root if isinstance(root, dict) else {"allOf": [False]}
        return result | {"$defs": self._definitions} if self._definitions else result

    def _subschema(self, schema: Schema, tags: _Tags = ()) -> Schema:
        if isinstance(schema, bool):
            return ({"required": list(tags)} if tags else {}) if schema else False
        if self._document.references.is_target(schema):
            return {"$ref": self._pointer(schema, tags, "schema")}
        return self._contents(schema, tags)

    def _pointer(self, target: dict[str, Any], tags: _Tags, hint: str) -> str:
        if (id(target), tags) not in self._pointers:
            if tags:
                self._charge_for_copy(target)
            name = self._define(hint, False)
            self._pointers[id(target), tags] = f"#/$defs/{name}"
            self._pending.append((name, target, tags))
        return self._pointers[id(target), tags]

    def _charge_for_copy(self, schema: dict[str, Any]) -> None:
        try:
            Budget().spend(len(orjson.dumps(schema)))
        except RewriteError:
            problem = "cannot be used: its `oneOf`s are too large. Make each discriminator required"
            raise InvalidRequestError(self._field, problem) from None

    def _define(self, hint: str, schema: Schema) -> str:
        """Names stay recognizable, since llguidance's errors quote them."""
        name = re.sub(r"[^0-9A-Za-z_]", "_", hint[:64])
        if not name or name in self._definitions:
            name += f"-{len(self._definitions)}"
        self._definitions[name] = schema
        return name

    def _shared(self, schema: Schema) -> Schema:
        if isinstance(schema, bool) or schema.keys() <= {"$ref"}:
            return schema
        if len(schema) == 1 and isinstance(schema.get("type"), str):
            return schema
        return {"$ref": f"#/$defs/{self._define('value', schema)}"}

    def _contents(self, schema: dict[str, Any], tags: _Tags) -> Schema:
        raise_if_cancelled()
        keywords = dict(self._document.keywords(schema))
        if "oneOf" in keywords:
            tags = self._rewrite_one_of(keywords, schema.get("discriminator"), tags)
        target = self._document.references.target(schema)
        if target is False or ("not" in keywords and self._means_anything(keywords["not"])):
            return False
        if target is True:
            del keywords["$ref"]
        # llguidance cannot add to a recursive reference, so tags go down to the object itself.
        carrier = next((key for key in ("anyOf", "$ref") if key in keywords), None)
        if tags and carrier is None:
            keywords["required"] = list(dict.fromkeys([*keywords.get("required", ()), *tags]))
        names = keywords.pop("propertyNames", True)
        if keywords.get("uniqueItems"):
            self._rewrite_unique_items(keywords)
        result: dict[str, Any] = {}
        for keyword, value in keywords.items():
            passed = tags if keyword == carrier else ()
            if keyword == "$ref" and isinstance(target, dict):
                result[keyword] = self._pointer(target, passed, value.rpartition("/")[2])
            elif keyword in HOLD_A_SCHEMA:
                result[keyword] = self._subschema(value)
            elif keyword in HOLD_A_LIST:
                result[keyword] = [self._subschema(item, passed) for item in value]
            elif keyword in HOLD_AN_OBJECT:
                result[keyword] = {name: self._subschema(item) for name, item in value.items()}
            else:
                result[keyword] = value
        if result.get("pattern"):
            self._rewrite_pattern(result)
        if "patternProperties" in result:
            _rewrite_pattern_properties(result)
        if names is not True:
            try:
                result = containers.with_names(self._document, result, names, self._shared)
            except RewriteError:
                result["propertyNames"] = self._subschema(names)
        return _simplified(result)

    def _means_anything(self, schema: Schema) -> bool:
        """Zod 3 writes "any" for OpenAI as every type but objects, and arrays of the same."""
        target = self._document.references.target(schema) if isinstance(schema, dict) else None
        if not isinstance(target, dict) or not isinstance(target.get("items"), dict):
            return False
        keywords = self._document.keywords(target)
        return (
            keywords.keys() == {"type", "items"}
            and types_of(keywords) == TYPES - {"object"}
            and self._document.references.target(target["items"]) is target
            and self._document.keywords(schema).keys() == {"$ref"}
        )

    def _rewrite_one_of(self, keywords: dict[str, Any], discriminator: Any, tags: _Tags) -> _Tags:
        """Pydantic lists a tag that has a default as optional, but refuses a value without it."""
        if "anyOf" in keywords:
            keywords["allOf"] = [*keywords.get("allOf", ()), {"anyOf": keywords.pop("anyOf")}]
        attempts = [tags]
        name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if isinstance(name, str) and name not in tags:
            attempts.append((*tags, name))
        for attempt in attempts:
            if are_disjoint(self._document, keywords, attempt):
                # The order of keywords decides the order of the properties that they bring.
                items = [("anyOf" if k == "oneOf" else k, value) for k, value in keywords.items()]
                keywords.clear()
                keywords.update(items)
                return attempt
        return tags

    def _rewrite_unique_items(self, keywords: dict[str, Any]) -> None:
        is_closed = keywords.get("items") is False
        longest = len(keywords.get("prefixItems", ())) if is_closed else 2
        if min(longest, keywords.get("maxItems", 2)) <= 1:
            del keywords["uniqueItems"]
        elif keywords.get("type") == "array" and not keywords.keys() & {"enum", "unevaluatedItems"}:
            with suppress(RewriteError):
                keywords["enum"] = containers.unique_arrays(self._document, keywords)
                for keyword in ("uniqueItems", "items", "minItems", "maxItems"):
                    keywords.pop(keyword, None)

    def _rewrite_pattern(self, result: dict[str, Any]) -> None:
        key = pattern, is_time = result["pattern"], result.get("format") == "time"
        if key not in self._patterns:
            self._patterns[key] = [pattern], False
            with suppress(RewriteError):
                plain = patterns.plain_patterns(pattern)
                self._patterns[key] = plain, is_time and _excludes_offsets(plain)
        plain, contradicts_format = self._patterns[key]
        with suppress(RewriteError):
            Budget().spend(max(0, sum(map(len, plain)) - 2 * len(pattern)))
            result["pattern"] = plain[0]
            if len(plain) > 1:
                result["allOf"] = result.get("allOf", []) + [{"pattern": p} for p in plain[1:]]
            if contradicts_format:
                del result["format"]


def _excludes_offsets(plain: list[str]) -> bool:
    """Zod calls a local time a `time`, though that format has an offset. The pattern decides."""
    with suppress(RewriteError):
        found = [*plain, f"^{FORMATS['time']}$"]
        return patterns.one_pattern(found, [], Budget()) == patterns.NO_TEXT
    return False


def _rewrite_pattern_properties(result: dict[str, Any]) -> None:
    budget = Budget()
    with suppress(RewriteError):
        given = result["patternProperties"].items()
        pairs = [(patterns.one_pattern([key], [], budget), value) for key, value in given]
        budget.spend(sum(len(key) for key, _ in pairs))
        result["patternProperties"] = containers.by_distinct_patterns(pairs)


def _simplified(result: dict[str, Any]) -> Schema:
    """Drops what restricts nothing, now that the subschemas are adjusted."""
    for keyword, void in (("allOf", {}), ("anyOf", False), ("oneOf", False)):
        if keyword in result:
            result[keyword] = [item for item in result[keyword] if item != void]
    if result.get("not") == {} or False in result.get("allOf", ()) or result.get("anyOf") == []:
        return False
    if {} in result.get("anyOf", ()):
        del result["anyOf"]
    if result.get("additionalProperties") == {}:
        result["additionalProperties"] = True
    _drop_idle_conditions(result)
    result = {k: v for k, v in result.items() if k not in _NEUTRAL or v != _NEUTRAL[k]}
    for keyword in ("allOf", "anyOf"):
        if result.keys() == {keyword} and len(result[keyword]) == 1:
            only: Schema = result[keyword][0]
            return only
    return result


def _drop_idle_conditions(result: dict[str, Any]) -> None:
    idle: list[str] = []
    if "if" not in result or result.get("then", {}) == result.get("else", {}) == {}:
        idle += ["if", "then", "else"]
    if "contains" not in result or (result.get("minContains") == 0 and "maxContains" not in result):
        idle += ["contains", "minContains", "maxContains"]
    for keyword in idle:
        result.pop(keyword, None)
    if "dependentRequired" in result:
        required = set(result.get("required", ()))
        given = result["dependentRequired"].items()
        result["dependentRequired"] = {k: v for k, v in given if not required.issuperset(v)}
    if "dependentSchemas" in result:
        given = result["dependentSchemas"].items()
        result["dependentSchemas"] = {name: value for name, value in given if value != {}}
