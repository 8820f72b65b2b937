"""The content blocks of a request. Each is read into the part of it that a template can use."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import PlainValidator, TypeAdapter, field_validator

from plimsoll_router.frontend.api.body import Body, Items
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled

# Clients drop a thinking block that has no signature. Nothing checks this one. If a request asks
# for the reasoning to be omitted, it follows these characters, and so comes back with the block.
SIGNATURE = "plimsoll:"


class Reasoning(NamedTuple):
    text: str


class ToolReference(NamedTuple):
    name: str


class Result(NamedTuple):
    call_id: str
    parts: Sequence[str]
    # The deferred tools that it loads.
    tools: Sequence[str]


# A string is text, and a dict is a call in the shape that templates take.
Content = str | Reasoning | dict[str, Any] | Result | ToolReference


class Readable(Body):
    """It is converted as soon as it is checked: thousands of these would take too much memory."""

    def read(self) -> Any:
        raise NotImplementedError


def one_of(key: str, *shapes: type[Readable]) -> PlainValidator:
    """Reads an object as the shape that has its value of `key`."""
    by_value = {get_args(shape.model_fields[key].annotation)[0]: shape for shape in shapes}
    problem = f"must be an object whose `{key}` is {' or '.join(by_value)}"

    def read(data: Any) -> Any:
        raise_if_cancelled()
        if not isinstance(data, dict) or not isinstance(value := data.get(key), str):
            raise ValueError(problem)
        if value not in by_value:
            raise ValueError(problem, f"{value!r:.40} is not supported here")
        return by_value[value].model_validate(data).read()

    return PlainValidator(read, json_schema_input_type=reduce(or_, shapes))


def blocks_of(*shapes: type[Readable]) -> PlainValidator:
    """Reads a string, or a list of these blocks."""
    block = one_of("type", *shapes)
    blocks = TypeAdapter(Items[Annotated[Content, block]])

    def read(value: Any) -> list[Content]:
        if not isinstance(value, str | list):
            raise ValueError("must be a string or a list of content blocks")
        return [value] if isinstance(value, str) else blocks.validate_python(value)

    return PlainValidator(read, json_schema_input_type=str | list[Annotated[Content, block]])


def texts(content: Iterable[Content]) -> list[str]:
    return [block for block in content if isinstance(block, str) and block]


class TextBlock(Readable):
    type: Literal["text"]
    text: str

    def read(self) -> str:
        return self.text


class _Citable(Readable):
    citations: dict[str, Any] = {}

    @field_validator("citations")
    @classmethod
    def _off(cls, value: dict[str, Any]) -> dict[str, Any]:
        if value.get("enabled"):
            raise ValueError("is not supported")
        return value


class TextSource(Readable):
    type: Literal["text"]
    data: str

    def read(self) -> list[Content]:
        return [self.data]


class ContentSource(Readable):
    type: Literal["content"]
    content: Annotated[Sequence[Content], blocks_of(TextBlock)]

    def read(self) -> Sequence[Content]:
        return self.content


class DocumentBlock(_Citable):
    type: Literal["document"]
    source: Annotated[Sequence[Content], one_of("type", TextSource, ContentSource)]
    title: str = ""
    context: str = ""

    def read(self) -> str:
        return "\n".join(texts([self.title, self.context, *self.source]))


class SearchResultBlock(_Citable):
    type: Literal["search_result"]
    source: str
    title: str
    content: Annotated[Sequence[Content], blocks_of(TextBlock)]

    def read(self) -> str:
        return "\n".join(texts([self.title, self.source, *self.content]))


class ThinkingBlock(Readable):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    def read(self) -> Reasoning:
        if self.thinking or not self.signature.startswith(SIGNATURE):
            return Reasoning(self.thinking)
        return Reasoning(self.signature.removeprefix(SIGNATURE))


class RedactedThinkingBlock(Readable):
    type: Literal["redacted_thinking"]

    def read(self) -> Reasoning:
        return Reasoning("")  # only Anthropic can decrypt it


class ToolUseBlock(Readable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.input}
        return {"id": self.id, "type": "function", "function": function}


class ToolReferenceBlock(Readable):
    type: Literal["tool_reference"]
    tool_name: str

    def read(self) -> ToolReference:
        return ToolReference(self.tool_name)


class ToolResultBlock(Readable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Sequence[Content],
        blocks_of(TextBlock, DocumentBlock, SearchResultBlock, ToolReferenceBlock),
    ] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def read(self) -> Result:
        tools = [block.name for block in self.content if isinstance(block, ToolReference)]
        parts = texts(self.content) + [f"The tool {name} is now available." for name in tools]
        if self.is_error or self.status == "failed":  # templates have no field for this
            parts[:1] = [f"Error: {parts[0]}" if parts else "Error"]
        return Result(self.tool_use_id, parts, tools)
