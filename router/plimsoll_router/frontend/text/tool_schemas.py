"""Restates tools' schemas for templates that understand only part of JSON Schema.

This is only what the model reads. Its calls are held to the schemas as they were sent.
"""

from typing import Any

from plimsoll_router.frontend.text.replies.writing import to_json

_DEFINITIONS = ("$defs", "definitions")
# References can make a schema grow exponentially. Beyond these limits, tools stay as they are.
_MOST_VALUES = 8192
_CHARACTERS_PER_VALUE = 32
_DEEPEST = 32


class _CannotInlineError(Exception):
    pass


def with_definitions_inline(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replaces each `$ref` by what it points to, except within that itself."""
    inliner = _Inliner()
    return [inliner.tool(tool) for tool in tools]


class _Inliner:
    def __init__(self) -> None:
        self._values_left = _MOST_VALUES
        self._targets: dict[str, Any] = {}

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        schema = tool["function"].get("parameters") or {}
        self._targets = {
            f"#/{key}/{name}": target
            for key in _DEFINITIONS
            if isinstance(schema.get(key), dict)
            for name, target in schema[key].items()
            if isinstance(target, dict)
        }
        if not self._targets:
            return tool
        try:
            inline = self._inline({k: v for k, v in schema.items() if k not in _DEFINITIONS}, (), 0)
        except _CannotInlineError:
            return tool
        return tool | {"function": tool["function"] | {"parameters": inline}}

    def _inline(self, value: Any, within: tuple[str, ...], depth: int) -> Any:
        texts = (
            value if isinstance(value, dict) else () if isinstance(value, list) else [str(value)]
        )
        self._values_left -= 1 + sum(map(len, texts)) // _CHARACTERS_PER_VALUE
        if self._values_left < 0 or depth > _DEEPEST:
            raise _CannotInlineError
        if isinstance(value, list):
            return [self._inline(item, within, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if isinstance(reference := value.get("$ref"), str) and reference != "#":
            if reference not in self._targets:  # it may need the definitions, so they have to stay
                raise _CannotInlineError
            beside = {key: item for key, item in value.items() if key != "$ref"}
            if reference in within:
                return {"type": "object"} | beside
            return self._inline(self._targets[reference] | beside, (*within, reference), depth + 1)
        return {key: self._inline(item, within, depth + 1) for key, item in value.items()}


def with_usual_keys(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Adds the optional keys that templates take for granted, and gives each value one type."""
    return [
        {"type": "function", **tool, "function": _completed(tool["function"])} for tool in tools
    ]


def _completed(function: dict[str, Any]) -> dict[str, Any]:
    parameters = _plain({"type": "object"} | (function.get("parameters") or {}))
    return function | {"description": function.get("description") or "", "parameters": parameters}


def _plain(schema: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        return schema
    schema = dict(schema) if isinstance(schema, dict) else {}
    if isinstance(choices := schema.get("anyOf"), list):
        others = [choice for choice in choices if choice != {"type": "null"}]
        if len(others) == 1 and isinstance(others[0], dict):
            del schema["anyOf"]
            schema = others[0] | schema
    types = schema.get("type")
    if isinstance(types, list) and len(others := [each for each in types if each != "null"]) == 1:
        schema["type"] = others[0]
    if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
        schema["default"] = to_json(schema["default"])  # templates take such a default for text
    if depth:
        schema.setdefault("description", "")
    if schema.get("type") == "array":
        schema["items"] = _plain(schema.get("items"), depth + 1)
    if schema.get("type") == "object" and isinstance(members := schema.get("properties", {}), dict):
        schema["properties"] = {key: _plain(each, depth + 1) for key, each in members.items()}
        schema.setdefault("required", [])
    return schema
