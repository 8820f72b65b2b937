"""The grammar of a call's arguments, as a JSON object or one by one in tags."""

from functools import partial
from typing import Any

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.constraint import literal
from plimsoll_router.frontend.requests.reply_grammar.builder import (
    ANY,
    Builder,
    either,
    optional_space,
    without,
)
from plimsoll_router.frontend.requests.reply_grammar.schemas import (
    Schema,
    ToolSchema,
    allowed_types,
    constants_of,
)
from plimsoll_router.frontend.requests.reply_grammar.strings import allowed_strings, raw_string
from plimsoll_router.frontend.requests.reply_grammar.values import (
    ValueGrammar,
    narrowed,
    refuse,
    words_of,
)
from plimsoll_router.frontend.text.replies.arguments import ArgumentTypes
from plimsoll_router.frontend.text.replies.patterns import SLOT_PATTERNS, Pattern, PieceKind
from plimsoll_router.frontend.text.replies.syntax import Syntax
from plimsoll_router.frontend.text.replies.values import ANY_TYPE, ValueTypes

_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBERS = {
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][-+]?[0-9]{{1,2}})?/",
}
_FIRST_CHARACTERS = {"object": '"{"', "array": '"["', "integer": "/[-0-9]/", "number": "/[-0-9]/"}


class ArgumentGrammar:
    def __init__(self, builder: Builder, syntax: Syntax, marks: str) -> None:
        self._builder, self._tagged, self._marks = builder, syntax.arguments, marks
        self._values = ValueGrammar(builder, syntax.format.calls, marks)

    def of(self, tool: ToolSchema) -> tuple[str, ArgumentTypes]:
        """The rule, and what the parser has to know of the schema."""
        if self._tagged is None:
            rule, types = self._values.value(tool, tool.root), ArgumentTypes()
        else:
            objects = [self._only_enforced(tool, each, "object") for each in self._objects(tool)]
            separator = self._builder.sequence(self._tagged.separator)
            write = partial(self._argument, tool)
            options = [self._values.members(tool, each, separator, write) for each in objects]
            rule = self._builder.rule(either(options)) if options else None
            types = _argument_types(tool, objects, self._tagged.is_ambiguous)
        self._values.finish()
        if rule is not None:
            return rule, types
        if tool.is_strict:
            raise InvalidRequestError("tools", "have a schema that no arguments fit")
        return self.of(ToolSchema({"type": "object"}, False, self._builder.charge))

    @staticmethod
    def _objects(tool: ToolSchema) -> list[Schema]:
        return [each for each in tool.alternatives(tool.root) if "object" in allowed_types(each)]

    @staticmethod
    def _only_enforced(tool: ToolSchema, alternative: Schema, kind: str) -> Schema:
        schema, others = narrowed(alternative, kind)
        others += (key for key in ("const", "enum") if key in schema and kind == "object")
        if others and tool.is_strict:
            raise refuse(others[0])
        if "patternProperties" in others:
            others.append("additionalProperties")
        return {key: value for key, value in schema.items() if key not in others}

    def _argument(
        self, tool: ToolSchema, name: str | None, named: list[str], schema: Any
    ) -> str | None:
        builder, tagged = self._builder, self._tagged
        assert tagged is not None
        key = f"/{SLOT_PATTERNS['key']}/" if name is None else literal(name)
        if named:
            key = f"({key} & ~({either(map(literal, named))} / */))"
        alternatives, string = tool.alternatives(schema), tagged.string
        strings = [
            self._only_enforced(tool, each, "string")
            for each in alternatives
            if string and "string" in allowed_types(each)
        ]
        others = [
            narrowed(each, kind)[0]
            for each in alternatives
            for kind in allowed_types(each)
            if kind != "string" or not string
        ]
        options = []
        if string and strings:
            allowed = allowed_strings(builder, strings, tool.is_strict)
            if tagged.is_ambiguous:
                allowed, others = _shared_with_strings(allowed, others, tool.is_strict)
            body = raw_string(builder, string, allowed, self._marks, key=key)
            options.append(self._after_opening(string.opening, key, body))
        if others and (value := self._values.value(tool, {"anyOf": others})):
            opening, body = tagged.opening, f"{value} {builder.sequence(tagged.closing, key=key)}"
            if string and tagged.is_ambiguous:  # cut into terminals as it is before a string
                padding = builder.terminal(optional_space(string.first_padding))
                opening, body = string.opening, f"{padding} {body}"
            options.append(self._after_opening(opening, key, body))
        return either(options) if len(options) > 1 else next(iter(options), None)

    def _after_opening(self, opening: Pattern, key: str, body: str) -> str:
        """All from the first token after the key is one rule, which arguments of a type share."""
        builder, kinds = self._builder, [piece.kind for piece in opening]
        after_key = range(kinds.index(PieceKind.SLOT), len(kinds))
        at = next((at for at in after_key if kinds[at] is PieceKind.TOKEN), len(kinds))
        rest = builder.rule(f"{builder.sequence(opening[at:], key=key)} {body}")
        return f"{builder.sequence(opening[:at], key=key)} {rest}"


def _shared_with_strings(
    allowed: str | None, others: list[Schema], is_strict: bool
) -> tuple[str | None, list[Schema]]:
    """For an argument that may be a string or not, with the same tags around it either way.

    The lexer cannot follow both readings. So a value of another type either passes as a string, or
    has first characters that a string may not have. Returns the strings, and the other values.
    """
    words, starts, apart = list[str](), list[str](), list[Schema]()
    for schema in others:
        kind = allowed_types(schema)[0]
        is_loose = len(schema) == 1 or not is_strict
        if kind in ("boolean", "null"):
            words += words_of(schema, kind)
        elif kind in _NUMBERS and (values := constants_of(schema)) is not None:
            words += (literal(str(value)) for value in values if type(value) in (int, float))
        elif kind in _NUMBERS and (is_loose or allowed is None):  # the parser knows the bounds
            words.append(_NUMBERS[kind])
        elif allowed is not None or not is_loose:
            starts.append(_FIRST_CHARACTERS[kind])
            apart.append(schema)
    if allowed is None and not starts:
        return None, []
    return either([without(allowed or ANY, starts), *words]), apart


def _argument_types(tool: ToolSchema, objects: list[Schema], is_ambiguous: bool) -> ArgumentTypes:
    def types(name: str | None) -> ValueTypes:
        tool.charge(len(objects))
        schemas = [
            each.get("properties", {}).get(name, each.get("additionalProperties", True))
            for each in objects
        ]
        found = tool.value_types({"anyOf": [s for s in schemas if s is not True] or [True]})
        if is_ambiguous and tool.is_strict and len(objects) > 1 and "string" in found.types:
            # A value is typed as it is written, which may be before its branch is known.
            own = (tool.value_types(each).types for each in schemas if each is not True)
            if any(types and types != found.types for types in own):
                raise refuse("anyOf")
        return found if found.types or name is None else ANY_TYPE

    listed = (
        name
        for each in objects
        for name in [*each.get("properties", ()), *each.get("required", ())]
    )
    return ArgumentTypes({name: types(name) for name in dict.fromkeys(listed)}, types(None))
