"""Builds request bodies from a route's schema: the smallest valid body, with some fields enlarged.

A `Growth` is one way to enlarge one field. A `Recipe` is a set of growths, each with its size.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from plimsoll_launcher.bench import fillers
from plimsoll_launcher.bench.fillers import MARK, Filler
from plimsoll_launcher.bench.routes import Route, Schema

# The only fields that are known by name. They bound the model's work, so they are always set.
_OUTPUT_LIMIT = re.compile(r"max_\w*tokens")
_PROMPT_LIMIT = re.compile(r"truncate(_\w+_tokens)?")
_ITEM = "[]"


class Step(NamedTuple):
    key: str  # a property's name, or _ITEM
    variant: int  # the index among the field's allowed types


Path = tuple[Step, ...]


@dataclass(frozen=True)
class Growth:
    """One way to fill one field."""

    path: Path
    name: str
    # None repeats the array's item.
    fill: Filler | None = field(default=None, compare=False)
    # A number, flag or enum. It takes no room in the body, but may multiply what the rest costs.
    is_option: bool = False

    def describe(self, size: int) -> str:
        keys = ".".join(step.key for step in self.path[1:]).replace(f".{_ITEM}", _ITEM)
        if self.is_option and self.fill is not None:
            return f"{keys}={self.fill(size)}"
        return f"{keys}: {self.name} × {size}"

    @property
    def enclosing_arrays(self) -> list["Growth"]:
        """From the innermost."""
        ends = [index for index, step in enumerate(self.path) if step.key == _ITEM]
        return [Growth(self.path[:end], "items") for end in reversed(ends)]

    def is_beside(self, other: "Growth") -> bool:
        """Whether it is a field of a nested object that holds the other, as a message's role is."""
        parent = self.path[:-1]
        return len(parent) > 1 and other.path[: len(parent)] == parent

    def can_join(self, other: "Growth") -> bool:
        """Whether both fit in one body: different fields, whose parents have the same types."""
        for mine, theirs in zip(self.path, other.path, strict=False):
            if mine != theirs:
                return mine.key != theirs.key
        return False


@dataclass(frozen=True)
class Recipe:
    route: Route
    prompt_tokens: int
    output_tokens: int
    sizes: Mapping[Growth, int] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.route} ({', '.join(g.describe(size) for g, size in self.sizes.items())})"

    def with_size(self, growth: Growth, size: int) -> Self:
        return replace(self, sizes={**self.sizes, growth: size})

    def body(self, copy: int = 0) -> bytes:
        """Copies have the same length, and differ in every name and text."""
        *parts, last = self._marked.split(MARK.encode())
        numbers = enumerate(parts, copy * len(parts))
        return b"".join([*(b"%sx%05x" % (part, n % 16**5) for n, part in numbers), last])

    @cached_property
    def _marked(self) -> bytes:
        assert self.route.schema is not None
        return self.route.encode(self._build((), "", self.route.schema))

    def _build(self, parent: Path, key: str, schema: Schema) -> Any:
        if _OUTPUT_LIMIT.fullmatch(key):
            return self.output_tokens
        if _PROMPT_LIMIT.fullmatch(key):
            return self.prompt_tokens
        path = (*parent, self._steps_from(parent).get(key, Step(key, 0)))
        schema, count = _variants(schema)[path[-1].variant], 1
        for growth, size in self.sizes.items():
            if growth.path == path and growth.fill is not None:
                return growth.fill(size)
            if growth.path == path:
                count = size
        if schema.get("type") == "array":
            return count * [self._build(path, _ITEM, schema.get("items", {}))]
        if schema.get("type") != "object":
            return _smallest(schema)
        wanted = {*schema.get("required", ()), *self._steps_from(path)}
        return {
            name: self._build(path, name, child)
            for name, child in _properties(schema).items()
            if name in wanted or _bounds_the_model(name, child)
        }

    def _steps_from(self, parent: Path) -> dict[str, Step]:
        """The next steps from `parent` towards an enlarged field, by key."""
        depth = len(parent)
        below = [g.path for g in self.sizes if len(g.path) > depth and g.path[:depth] == parent]
        return {path[depth].key: path[depth] for path in below}


def growths(schema: Schema, vocab_size: int, parent: Path = (), key: str = "") -> Iterator[Growth]:
    """Every way to fill every field, at any depth. The server will refuse many of them."""
    if _OUTPUT_LIMIT.fullmatch(key) or _PROMPT_LIMIT.fullmatch(key):
        return
    for index, variant in enumerate(_variants(schema)):
        path = (*parent, Step(key, index))
        for name, fill in _options(variant).items():
            yield Growth(path, name, fill, is_option=True)
        for name, fill in _fillers(variant, vocab_size).items():
            yield Growth(path, name, fill)
        if variant.get("type") == "array":
            yield Growth(path, "items")
            yield from growths(variant.get("items", {}), vocab_size, path, _ITEM)
        elif variant.get("type") == "object" and "properties" in variant:
            for name, child in _properties(variant).items():
                yield from growths(child, vocab_size, path, name)


def _variants(schema: Schema) -> list[Schema]:
    """The types that a value may have, except null."""
    # A plain example is a value to try. In an object or array, the strings can be grown too.
    examples = [
        _describe(example) if isinstance(example, dict | list) else {"enum": [example]}
        for example in schema.get("examples", ())
    ]
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        variants = [variant for each in alternatives for variant in _variants(each)]
    elif schema.keys() & {"type", "enum", "const"}:
        variants = [] if schema.get("type") == "null" else [schema]
    else:
        variants = [{"type": "string"}, {"type": "object"}]
    return [*examples, *variants]


def _describe(example: Any) -> Schema:
    """Infer a schema from an example. For a free-form object, nothing else lists its keys."""
    if example == {}:
        return {"type": "object"}
    if isinstance(example, dict):
        properties = {key: _describe(value) for key, value in example.items()}
        return {
            "type": "object",
            "properties": properties,
            "required": list(example),
            "additionalProperties": False,
        }
    if isinstance(example, list) and example:
        return {"type": "array", "items": _describe(example[0])}
    return {"type": "string", "default": example} if type(example) is str else {"const": example}


def _properties(schema: Schema) -> dict[str, Schema]:
    # A server may keep unknown fields in memory, as Plimsoll does with a message's extra fields.
    is_open = schema.get("additionalProperties") is not False
    unknown = {"unknown_field": {"type": "object"}} if is_open else {}
    return {**schema.get("properties", {}), **unknown}


def _bounds_the_model(name: str, schema: Schema) -> bool:
    if _OUTPUT_LIMIT.fullmatch(name) or _PROMPT_LIMIT.fullmatch(name):
        return True
    inner = [variant.get("properties", {}) for variant in _variants(schema)[:1]]
    return any(_bounds_the_model(*child) for each in inner for child in each.items())


def _smallest(schema: Schema) -> Any:
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if schema.get("default") is not None:
        return schema["default"]
    return {"string": MARK, "boolean": False}.get(schema["type"], schema.get("minimum", 1))


def _options(schema: Schema) -> dict[str, Filler]:
    if schema.get("type") == "integer":
        return {"a limit": lambda size: size}
    usual: dict[str, list[Any]] = {"boolean": [not schema.get("default")], "number": [0.5, 1.5]}
    values = schema.get("enum") or usual.get(schema.get("type", ""), [])
    return {str(value): _constant(value) for value in values}


def _constant(value: Any) -> Filler:
    return lambda _: value


def _fillers(schema: Schema, vocab_size: int) -> dict[str, Filler]:
    def ids(size: int) -> list[int]:
        return fillers.token_ids(size, vocab_size)

    match schema:
        case {"enum": _} | {"const": _}:
            return {}
        case {"type": "string"}:
            return fillers.STRINGS
        case {"type": "array", "items": {"type": "integer"}}:
            return {"token ids": ids}
        case {"type": "object", "additionalProperties": {"type": "number"}}:
            return {"token ids as keys": lambda size: dict.fromkeys(map(str, ids(size)), 0.5)}
        case {"type": "object"} if "properties" not in schema:
            return fillers.OBJECTS
    return {}
