"""The grammar of a value that fits a schema.

llguidance's own keeps an object's properties in the schema's order. A model that wants another
order then drops an argument, or bends a value. So objects and arrays are written out here, and
llguidance gets what is inside them.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.constraint import literal
from plimsoll_router.frontend.requests.reply_grammar.builder import ANY, Builder, either
from plimsoll_router.frontend.requests.reply_grammar.members import Member, in_any_order
from plimsoll_router.frontend.requests.reply_grammar.schemas import (
    Schema,
    ToolSchema,
    allowed_types,
    constants_of,
    to_bytes,
)
from plimsoll_router.frontend.requests.reply_grammar.strings import allowed_strings, raw_string
from plimsoll_router.frontend.requests.rewriting.keywords import restricts, type_of
from plimsoll_router.frontend.text.replies.patterns import split
from plimsoll_router.frontend.text.replies.syntax import Enclosure
from plimsoll_router.frontend.text.replies.values import NUMBER_CHECKS, WORDS
from plimsoll_router.reply_format import CallFormat

_NUMBER_KEYWORDS = tuple(NUMBER_CHECKS)
# For each type, the keywords that can be enforced in any format.
_ENFORCED = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
}
# These can be enforced only in JSON.
_OF_OBJECTS = ("patternProperties", "minProperties", "maxProperties")
# Each sequence holds a copy of the grammar's source, so a value gets only the options it needs.
_SCALAR_STYLE: dict[str, Any] = {"whitespace_flexible": False}
_STRING_STYLE = _SCALAR_STYLE | {"json_allow_general_unicode_escapes": True}
_CONTAINER_STYLE = _STRING_STYLE | {"item_separator": ", ?", "key_separator": ": ?"}
_STYLES = {"string": _STRING_STYLE, "object": _CONTAINER_STYLE, "array": _CONTAINER_STYLE}
# Only characters outside ASCII may be escaped, or a key could pose as one that the schema names.
_JSON_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u(00[89a-f]|0[1-9a-f].|[1-9a-cef]..).)*"/'.replace(
    ".", "[0-9a-f]"
)
_PYTHON_CHARACTER = r"([^'\\\x00-\x1f]|\\['\\nrt]|\\x[0-9a-f]{2}|\\u[0-9a-cef][0-9a-f]{3})"
_OF_LENGTH = {"type", "minLength", "maxLength"}
_CAN_BE_BARE = re.compile(r"[^\s<:,{}\[\]][^:]*")
_BARE_KEY = r"""/[^\x00-\x20<"':,{}\[\]][^\x00-\x1f<:,{}\[\]]{0,63}/"""


def narrowed(schema: Schema, kind: str) -> tuple[Schema, list[str]]:
    """The schema for values of one type, and those of its keywords that are not enforced here."""
    kept = {key: value for key, value in schema.items() if restricts(key, kind)} | {"type": kind}
    return kept, [
        key for key in kept if key not in ("type", "const", "enum", *_ENFORCED.get(kind, ()))
    ]


def refuse(keyword: str) -> InvalidRequestError:
    problem = "have a schema that cannot be enforced in this model's format for calls"
    return InvalidRequestError("tools", problem, f"because of {keyword!r:.64}")


class ValueGrammar:
    def __init__(self, builder: Builder, form: CallFormat, marks: str) -> None:
        """`marks` are the added tokens that a string without escapes may have."""
        self._builder, self._marks = builder, marks
        self._quote = quote = form.arguments.quote if form.arguments else '"'
        self._has_python_words = form.arguments is not None
        self._raw: Enclosure | None = None
        if quote not in ('"', "'"):
            self._raw = Enclosure.of(split(f"{quote}$value{quote}", builder.token_ids), "value")
        self._is_plain_json = quote == '"' and not form.is_indented
        self._space = builder.terminal(r"/[ \n\t]{1,64}/") + "?" if form.is_indented else ""
        self._comma = builder.terminal(r"/,[ \n\t]{0,64}/" if form.is_indented else "/, ?/")
        self._names: dict[tuple[object, bytes], str] = {}
        self._unwritten: deque[tuple[str, ToolSchema, list[Schema]]] = deque()

    def value(self, tool: ToolSchema, schema: Any) -> str | None:
        """None if no value fits. `finish` writes the rule, since a schema may refer to itself."""
        text = to_bytes(schema)
        self._builder.charge(len(text) // 16)
        key = (tool if b'"$ref"' in text else tool.is_strict), text
        if key not in self._names:
            alternatives = [each for each in tool.alternatives(schema) if allowed_types(each)]
            if not alternatives:
                return None
            self._names[key] = self._builder.new_name()
            self._unwritten.append((self._names[key], tool, alternatives))
        return self._names[key]

    def finish(self) -> None:
        while self._unwritten:
            name, tool, alternatives = self._unwritten.popleft()
            options = [option for each in alternatives for option in self._options(tool, each)]
            self._builder.define(name, either(options))

    def members(
        self,
        tool: ToolSchema,
        schema: Schema,
        separator: str,
        write: Callable[[str | None, list[str], Any], str | None],
    ) -> str:
        """`write` takes a key, or None and the keys that it is not, and the value's schema."""
        others = schema.get("additionalProperties", True)
        required = dict.fromkeys(schema.get("required", ()))
        named = schema.get("properties", {})
        unnamed = others if tool.is_strict else others or True
        named = named | {name: unnamed for name in required if name not in named}
        members = []
        for name, value in named.items():
            if rule := write(name, [], value):
                members.append(Member(rule, name in required))
            elif name in required and tool.is_strict:
                problem = "have a required property that no value fits"
                raise InvalidRequestError("tools", problem, f"{name!r:.64}")
        other = write(None, list(named), others)
        return in_any_order(self._builder, members, other, separator)

    def _options(self, tool: ToolSchema, alternative: Schema) -> Iterator[str]:
        kinds = allowed_types(alternative)
        for kind in kinds:
            if kind == "integer" and "number" in kinds and constants_of(alternative) is None:
                continue
            schema, others = narrowed(alternative, kind)
            if not tool.is_strict:
                kept = _OF_OBJECTS if self._raw is None else ()
                schema = {k: v for k, v in schema.items() if k not in others or k in kept}
                others = [key for key in others if key in kept]
            if others and self._raw and kind in ("string", "object", "array"):
                raise refuse(others[0])
            yield from [self._leaf(tool, schema)] if others else self._of_type(tool, schema, kind)

    def _of_type(self, tool: ToolSchema, schema: Schema, kind: str) -> Iterator[str]:
        builder, values = self._builder, constants_of(schema)
        if values is not None:
            kinds = ("number", "integer") if kind == "number" else (kind,)
            values = [value for value in values if type_of(value) in kinds]
        if kind in ("object", "array"):
            if self._is_plain_json and (values is not None or len(schema) == 1):
                yield self._leaf(tool, schema)
            elif values is not None:
                yield from (self.value(tool, _only(value)) or "" for value in values)
            else:
                yield (self._object if kind == "object" else self._array)(tool, schema)
        elif kind == "string" and self._raw:
            yield self._raw_string(allowed_strings(builder, [schema], tool.is_strict))
        else:
            yield self._leaf(tool, schema)
            if kind == "string" and self._quote == "'" and schema.keys() <= _OF_LENGTH:
                count = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
                yield builder.terminal(f"/'{_PYTHON_CHARACTER}{{{count}}}'/")
            elif kind == "string" and self._quote == "'":
                yield from (literal(repr(value)) for value in values or ())
            elif self._has_python_words:
                yield from words_of(schema, kind)

    def _raw_string(self, allowed: str | None) -> str:
        assert self._raw is not None
        builder = self._builder
        body = raw_string(builder, self._raw, allowed, self._marks)
        return f"{builder.sequence(self._raw.opening)} {body}"

    def _object(self, tool: ToolSchema, schema: Schema) -> str:
        def write(name: str | None, named: list[str], value: Any) -> str | None:
            rule = self.value(tool, value)
            return rule and f"{self._key(name, named)} {rule}"

        members = self.members(tool, schema, self._comma, write)
        return self._builder.rule(f'"{{" {self._space} {members} {self._space} "}}"')

    def _key(self, name: str | None, named: list[str]) -> str:
        builder = self._builder
        if name is not None:
            key = either(self._spellings(name))
        else:
            key = _BARE_KEY if self._raw else _JSON_KEY
            key = f"({key} | /'{_PYTHON_CHARACTER}*'/)" if self._quote == "'" else key
            if named:
                key = f"({key} & ~{either(each for n in named for each in self._spellings(n))})"
        forms = []
        if name is None or not self._raw or _CAN_BE_BARE.fullmatch(name):
            forms.append(builder.terminal(key))
        if self._raw and (name is None or not forms):
            any_other = f"({ANY} & ~{either(map(literal, named))})" if named else None
            forms.append(self._raw_string(any_other if name is None else key))
        return f"{either(forms)} {builder.terminal('/: ?/')}"

    def _spellings(self, name: str) -> Iterator[str]:
        if self._raw:
            yield literal(name)
            return
        yield from (literal(json.dumps(name, ensure_ascii=each)) for each in (False, True))
        if self._quote == "'":
            yield literal(repr(name))

    def _array(self, tool: ToolSchema, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        leading = [self.value(tool, each) for each in schema.get("prefixItems", ())[:most]]
        item = None if None in leading else self.value(tool, schema.get("items", True))
        leading = leading[: [*leading, None].index(None)]
        if item is None or (most is not None and most <= len(leading)):
            most = len(leading)
        if most is not None and least > most:
            if tool.is_strict:
                raise InvalidRequestError("tools", "have an array that no value fits")
            least = most
        if not leading and most != 0:
            leading = [item]
        rest = ""
        if most is None or most > len(leading):
            count = f"{max(0, least - len(leading))},{'' if most is None else most - len(leading)}"
            rest = f"({self._comma} {item}){{{count}}}"
        for index, rule in reversed(list(enumerate(leading))):
            rest = self._builder.rule(f"{self._comma * bool(index)} {rule} {rest}")
            rest += "?" * (index >= least)
        return self._builder.rule(f'"[" {self._space} {rest} {self._space} "]"')

    def _leaf(self, tool: ToolSchema, schema: Schema) -> str:
        def rule(schema: Schema) -> str:
            text = to_bytes(schema)
            if b'"$ref"' in text:
                text = to_bytes(schema | {"$defs": tool.root.get("$defs", {})})
            style = _STYLES.get(schema["type"], _SCALAR_STYLE)
            is_lenient = style is _CONTAINER_STYLE and not tool.is_strict
            options = orjson.dumps(style | {"lenient": True} if is_lenient else style)
            return f'%json {text[:-1].decode()},"x-guidance":{options.decode()}}}'

        weaker = []
        if not tool.is_strict and schema.keys() - {"type", "enum", "const"}:
            weaker = [{k: v for k, v in schema.items() if k != "pattern"}, {"type": schema["type"]}]
        fallbacks = dict.fromkeys(rule(each) for each in weaker if each != schema)
        return self._builder.rule(rule(schema), list(fallbacks))


def words_of(schema: Schema, kind: str) -> Iterator[str]:
    """The spellings of its booleans or its null, in JSON and in Python."""
    values = constants_of(schema)
    for word, in_json in WORDS.items():
        value = {"true": True, "false": False}.get(in_json)
        if type_of(value) == kind and (values is None or any(each is value for each in values)):
            yield literal(word)


def _only(value: dict[str, Any] | list[Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": item} for key, item in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
