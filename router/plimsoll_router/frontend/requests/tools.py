"""A request's tools, and which of them the model may call. Every API translates to these."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from plimsoll_router.errors import InvalidRequestError

MAX_TOOLS = 128
# With the length in it, this pattern would take 12 MiB, since \w covers all of Unicode.
TOOL_NAME_PATTERN, MAX_TOOL_NAME = r"^[\w.:\- ]+$", 128
_COMBINING_KEYWORDS = ("allOf", "anyOf", "oneOf", "$ref")


@dataclass(frozen=True)
class Tool:
    # As the template gets it: {"type": "function", "function": {"name": ..., "parameters": ...}}.
    definition: dict[str, Any]
    # Whether all of its schema has to be enforced, even where calling it is optional.
    is_strict: bool = False

    @property
    def name(self) -> str:
        name: str = self.definition["function"]["name"]
        return name

    @property
    def schema(self) -> dict[str, Any]:
        schema = self.definition["function"].get("parameters") or {"properties": {}}
        given = schema.get("type") or "object"
        if "object" not in (given if isinstance(given, list) else [given]):
            problem = "has a function whose parameters are not an object"
            raise InvalidRequestError("tools", problem, self.name)
        # A function takes no argument that it does not name, unless its schema says so.
        names_all = "properties" in schema and schema.keys().isdisjoint(_COMBINING_KEYWORDS)
        closed = {"additionalProperties": False} if names_all else {}
        return {**closed, **schema, "type": "object"}


@dataclass(frozen=True)
class Toolbox:
    tools: Sequence[Tool] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    # The names of those that may be called. The model is shown the others too, so that the prompt
    # stays the same and comes from the prefix cache.
    allowed: Collection[str] | None = None
    is_parallel: bool = True

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if not len(set(map(str.strip, names))) == len(self.tools) <= MAX_TOOLS:
            raise InvalidRequestError("tools", f"takes at most {MAX_TOOLS}, with different names")
        if not names.issuperset(self.allowed or ()) or (self.must_call and not self.callable):
            problem = "must be none, auto, required with some `tools`, or name some of them"
            raise InvalidRequestError("tool_choice", problem)

    @property
    def shown(self) -> Sequence[Tool]:
        return () if self.mode == "none" else self.tools

    @property
    def callable(self) -> list[Tool]:
        allowed = None if self.allowed is None else set(self.allowed)
        return [tool for tool in self.shown if allowed is None or tool.name in allowed]

    @property
    def is_active(self) -> bool:
        return bool(self.callable)

    @property
    def must_call(self) -> bool:
        return self.mode == "required"
