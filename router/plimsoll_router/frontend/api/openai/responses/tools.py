"""A request's `tools` and `tool_choice`. A function in a namespace is called `namespace.name`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator

from plimsoll_router.frontend.api.body import Body, Items
from plimsoll_router.frontend.requests.tools import (
    MAX_TOOL_NAME,
    MAX_TOOLS,
    TOOL_NAME_PATTERN,
    Tool,
    Toolbox,
)
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled

_Name = Annotated[str, Field(pattern=TOOL_NAME_PATTERN, max_length=MAX_TOOL_NAME)]


def qualified_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _only_functions(data: Any) -> Any:
    raise_if_cancelled()
    if not isinstance(data, dict):
        return data
    kind = data.get("type") or "function"
    if kind == "custom":
        raise ValueError("is a custom tool, which is not supported. Use a function with a string")
    if kind != "function":
        problem = "is a built-in tool, and this server has none. Remove it, or make it a function"
        raise ValueError(f"{problem} that your client runs", f"got {kind!r:.40}")
    if "function" in data and "name" not in data:
        raise ValueError("has the shape of chat's API. Move what is in `function` up, by `type`")
    return data


def _not_too_many(tools: Any) -> Any:
    """They are counted first, since thousands of pydantic objects take too much memory."""
    if isinstance(tools, list):
        inner = (tool.get("tools") if isinstance(tool, dict) else None for tool in tools)
        count = sum(len(each) if each and isinstance(each, list) else 1 for each in inner)
        if count > MAX_TOOLS:
            raise ValueError(f"takes at most {MAX_TOOLS} functions. Given: {count}")
    return tools


class FunctionName(Body):
    type: Literal["function"] = "function"
    """Refers to one function of `tools`."""
    name: _Name
    """The function's name."""
    namespace: str | None = None
    """The namespace that it is in."""


class FunctionTool(Body):
    type: Literal["function"] = "function"
    """A function that the client runs. Built-in and custom tools are not supported."""
    name: _Name
    """The name by which the model calls it."""
    description: str | None = None
    """Tells the model what it does, and when to call it."""
    parameters: dict[str, Any] | None = None
    """A JSON schema for its arguments."""
    strict: bool | None = None
    """Refuse the request if any part of the schema cannot be enforced."""
    output_schema: dict[str, Any] | None = None
    """A JSON schema of its result, which is passed to the template."""


class Namespace(Body):
    type: Literal["namespace"]
    """A group of functions."""
    name: _Name
    """The model sees each function as `namespace.name`."""
    description: str | None = None
    """Tells the model what the group is for."""
    tools: Items[Annotated[FunctionTool, BeforeValidator(_only_functions)]]
    """Its functions."""


def _read_tool(data: Any) -> FunctionTool | Namespace:
    if isinstance(data, dict) and data.get("type") == "namespace":
        return Namespace.model_validate(data)
    return FunctionTool.model_validate(_only_functions(data))


_ReadTool = Annotated[
    FunctionTool | Namespace,
    PlainValidator(_read_tool, json_schema_input_type=FunctionTool | Namespace),
]
ReadTools = Annotated[Items[_ReadTool], BeforeValidator(_not_too_many)]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    """Limits calls to some of the request's tools."""
    mode: Literal["auto", "required"] = "auto"
    """Whether the model may call one of them, or must."""
    tools: Annotated[
        Items[Annotated[FunctionName, BeforeValidator(_only_functions)]],
        BeforeValidator(_not_too_many),
    ]
    """The functions that it may call."""


ToolChoice = Literal["none", "auto", "required"] | FunctionName | AllowedTools


def _read_choice(data: Any) -> Any:
    if data in ("none", "auto", "required"):
        return data
    if not isinstance(data, dict):
        raise ValueError("must be none, auto, required or an object")
    if data.get("type") == "allowed_tools":
        return AllowedTools.model_validate(data)
    return FunctionName.model_validate(_only_functions(data))


ReadChoice = Annotated[ToolChoice, PlainValidator(_read_choice, json_schema_input_type=ToolChoice)]


class Function(NamedTuple):
    tool: Tool
    # Its index in the request's `tools`, for errors.
    position: int
    namespace: str | None
    name: str


def functions(tools: Sequence[FunctionTool | Namespace]) -> Iterator[Function]:
    for position, tool in enumerate(tools):
        if isinstance(tool, FunctionTool):
            yield Function(_as_chat_tool(tool), position, None, tool.name)
            continue
        for index, function in enumerate(tool.tools):
            changes = {"name": qualified_name(tool.name, function.name)}
            # Templates have no place for a namespace's description, so its first function has it.
            if index == 0 and tool.description:
                descriptions = filter(None, [tool.description, function.description])
                changes["description"] = "\n\n".join(descriptions)
            qualified = _as_chat_tool(function.model_copy(update=changes))
            yield Function(qualified, position, tool.name, function.name)


def _as_chat_tool(tool: FunctionTool) -> Tool:
    function = {key: value for key, value in tool if value is not None and key != "type"}
    return Tool({"type": "function", "function": function}, bool(tool.strict))


def toolbox(offered: Sequence[Function], choice: ToolChoice, is_parallel: bool) -> Toolbox:
    tools = [function.tool for function in offered]
    if isinstance(choice, FunctionName):
        return Toolbox(tools, "required", [qualified_name(choice.namespace, choice.name)], False)
    if isinstance(choice, AllowedTools):
        allowed = [qualified_name(each.namespace, each.name) for each in choice.tools]
        return Toolbox(tools, choice.mode, allowed, is_parallel)
    return Toolbox(tools, choice, None, is_parallel)
