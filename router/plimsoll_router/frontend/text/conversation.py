"""A chat request's conversation, and tracers that show which of its texts reach a prompt."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import compress
from typing import Any, NamedTuple

from plimsoll_router.config import TemplateTraits
from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.text.template import END_TAG

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
MAX_DOCUMENT_TEXTS = 16_384
# A document's metadata, which a template may leave out.
_METADATA_KEY = re.compile(r"title|name|source|url|metadata|(.*_)?id", re.IGNORECASE)
# Templates take the reasoning from after its opening tag, and drop what is before that.
_OPENING_TAG = re.compile(r"\s*<[^<>]{1,40}>|")
_SECRET = str(10**11 + secrets.randbelow(9 * 10**11))
_TRACER = re.compile(_SECRET + r"(\d{7})")
# The only parts of a traced prompt that are kept.
TRACERS_AND_END = re.compile(rf"{_SECRET}\d{{7}}|{END_TAG}")


class Message(NamedTuple):
    role: str
    parts: Sequence[str]
    # Each is {"type": "function", "function": {"name": ..., "arguments": an object}}, with its id.
    calls: Sequence[dict[str, Any]] = ()
    # Metadata, past reasoning and unknown fields, which the template is free to leave out.
    extras: Mapping[str, Any] | None = None
    # Its index in the request, for errors.
    position: int = 0

    @property
    def text(self) -> str:
        return "\n".join(self.parts)

    @property
    def reasoning(self) -> str:
        extras = self.extras or {}
        return str(extras.get("reasoning") or extras.get("reasoning_content") or "")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    tool_prompt: str | None = None
    documents: list[dict[str, Any] | str] | None = None


class Kind(Enum):
    CONTENT = "messages.{}.content"
    CALLS = "messages.{}.tool_calls"
    TOOL = "tools.{}"
    DOCUMENT = "documents.{}"


class Item(NamedTuple):
    """Something that has to reach the prompt. `number` is its index in the chat's list."""

    kind: Kind
    number: int


class Tracer:
    """Marks each text of a chat with a number, to see which of them a template leaves out."""

    def __init__(self, traits: TemplateTraits) -> None:
        self._traces_names = not (traits.checks_tool_names or traits.ids_hold_names)
        self._items: list[Item] = []
        self._document_texts = 0
        # An upper bound on what the tracers add to the prompt's length.
        self.characters = 0

    def trace(self, text: str, item: Item) -> str:
        number = f"{_SECRET}{len(self._items):07}"
        self._items.append(item)
        # A tool or a call carries its number in an extra property, which a template may wrap.
        self.characters += len(number) * (1 if item.kind is Kind.CONTENT else 4)
        return text + number

    def missing_from(self, prompt: str) -> list[Item]:
        is_missing = bytearray([True]) * len(self._items)
        for match in _TRACER.finditer(prompt):
            if (number := int(match[1])) < len(is_missing):  # a template may have cut it
                is_missing[number] = False
        return list(dict.fromkeys(compress(self._items, is_missing)))

    @staticmethod
    def remove_from(text: str) -> str:
        return _TRACER.sub("", text)

    def message(self, message: Message, number: int, is_past: bool) -> Message:
        content, calls = Item(Kind.CONTENT, number), Item(Kind.CALLS, number)
        # A past assistant message may start with reasoning, which templates cut off on purpose.
        trace = self.trace if is_past and message.role == "assistant" else self._trace_both_ends
        return message._replace(
            parts=[trace(part, content) if part.strip() else part for part in message.parts],
            calls=[
                call | {"function": self._call(call["function"], calls)} for call in message.calls
            ],
        )

    def tool(self, tool: dict[str, Any], number: int) -> dict[str, Any]:
        item, function = Item(Kind.TOOL, number), dict(tool["function"])
        for key in ("name", "description") if self._traces_names else ("description",):
            if function.get(key):
                function[key] = self.trace(function[key], item)
        schema = function.get("parameters") or {}
        if schema.get("properties") and isinstance(schema["properties"], dict):
            # Two plain properties stand for all of them, which are slow to render.
            plain = {"type": "string", "description": "p"}
            properties = {"first": plain, self.trace("p", item): plain}
            function["parameters"] = {"type": "object", "properties": properties, "required": []}
        return tool | {"function": function}

    def document(self, document: Any, number: int) -> Any:
        item, before = Item(Kind.DOCUMENT, number), len(self._items)
        traced = self._trace_within(document, item, is_all=False)
        if len(self._items) == before:  # it has no text but its metadata
            traced = self._trace_within(document, item, is_all=True)
        return traced

    def _trace_within(self, value: Any, item: Item, is_all: bool) -> Any:
        if isinstance(value, list):
            return [self._trace_within(each, item, is_all) for each in value]
        if isinstance(value, dict):
            keys = [key for key in value if is_all or not _METADATA_KEY.fullmatch(key)]
            return value | {key: self._trace_within(value[key], item, is_all) for key in keys}
        if not (value.strip() if isinstance(value, str) else is_all and value is not None):
            return value
        self._document_texts += 1
        if self._document_texts > MAX_DOCUMENT_TEXTS:
            raise InvalidRequestError("documents", f"takes at most {MAX_DOCUMENT_TEXTS} texts")
        return self.trace(str(value), item)

    def _trace_both_ends(self, text: str, item: Item) -> str:
        start = _OPENING_TAG.match(text)
        assert start is not None
        return self.trace(self.trace(start[0], item) + text[start.end() :], item)

    def _call(self, function: dict[str, Any], item: Item) -> dict[str, Any]:
        name, arguments = function["name"], function["arguments"]
        if arguments or not self._traces_names:
            arguments = arguments | {"p": self.trace("p", item)}
        if self._traces_names:
            name = self.trace(name, item)
        return {"name": name, "arguments": arguments}
