"""A chat request's conversation, and the variables that give it to a template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import compress
from typing import Any, NamedTuple

from plimsoll_router.config import ContentFormat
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

    def __init__(self) -> None:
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
        for key in "name", "description":
            if function.get(key):
                function[key] = self.trace(function[key], item)
        schema = function.get("parameters") or {}
        if schema.get("properties") and isinstance(schema["properties"], dict):
            added = {self.trace("p", item): {"type": "string", "description": "p"}}
            function["parameters"] = schema | {"properties": schema["properties"] | added}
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
        arguments = function["arguments"]
        return {
            "name": self.trace(function["name"], item),
            "arguments": arguments and arguments | {"p": self.trace("p", item)},
        }


def template_variables(
    chat: Chat, formats: Mapping[str, ContentFormat], tracer: Tracer | None = None
) -> dict[str, Any]:
    tools, documents, messages = chat.tools, chat.documents, []
    if tracer is not None:
        tools = tools and [tracer.tool(tool, number) for number, tool in enumerate(tools)]
        documents = documents and [tracer.document(each, n) for n, each in enumerate(documents)]
    usual = formats.get("user", ContentFormat.STRING)
    for number, message in enumerate(chat.messages):
        is_continued = chat.continue_final_message and number == len(chat.messages) - 1
        if tracer is not None:
            message = tracer.message(message, number, is_past=not is_continued)
        if is_continued:
            *others, last = message.parts or [""]
            message = message._replace(parts=[*others, f"{last}{END_TAG} "])
        messages.append(_for_template(message, formats.get(message.role, usual)))
    return {
        "tools": tools,
        **chat.variables,
        "documents": documents,
        "messages": messages,
        "add_generation_prompt": chat.add_generation_prompt,
    }


def _for_template(message: Message, content_format: ContentFormat) -> dict[str, Any]:
    content: Any = message.text
    if content_format is not ContentFormat.STRING:
        parts = message.parts if content_format is ContentFormat.PARTS else ()
        content = [{"type": "text", "text": part} for part in parts or [content]]
    fields = {"role": message.role, "content": content, **(message.extras or {})}
    if message.calls:  # templates ask whether the key is there
        fields["tool_calls"] = message.calls
    return fields
