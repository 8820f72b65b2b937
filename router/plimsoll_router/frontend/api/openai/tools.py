"""Chat's shapes for tools, for the choice among them, and for past calls."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from plimsoll_router.frontend.api.body import Body, Items, parse_as
from plimsoll_router.frontend.requests.json_input import parse_arguments
from plimsoll_router.frontend.requests.tools import MAX_TOOL_NAME, TOOL_NAME_PATTERN, Tool, Toolbox


class Function(Body):
    name: str = Field(pattern=TOOL_NAME_PATTERN, max_length=MAX_TOOL_NAME)
    """The name by which the model calls it."""
    description: str | None = None
    """Tells the model what it does, and when to call it."""
    parameters: dict[str, Any] | None = None
    """A JSON schema for its arguments."""
    arguments: dict[str, Any] | None = None
    """TGI's name for `parameters`."""
    strict: bool = False
    """Refuse the request if any part of the schema cannot be enforced."""


class ToolBody(Body):
    type: Literal["function"] = "function"
    """Only functions are supported."""
    function: Function
    """The function's name, description and parameters."""
    # Templates print a tool as it was sent, so its keys have to stay in their order.
    _as_sent: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, validate: Any) -> Any:
        tool = validate(data)
        tool._as_sent = data
        return tool

    @property
    def as_sent(self) -> dict[str, Any]:
        """The tool as it was sent, but with TGI's `arguments` renamed to `parameters`."""
        function = self._as_sent["function"]
        if self.function.arguments is None or self.function.parameters is not None:
            return self._as_sent
        renamed = {key: value for key, value in function.items() if key != "arguments"}
        return self._as_sent | {"function": renamed | {"parameters": function["arguments"]}}


class PastFunction(Body):
    name: str
    """The function that was called."""
    arguments: str | dict[str, Any] = Field(default_factory=dict)
    """Its arguments: a JSON object, or that object as a string."""

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, value: str | dict[str, Any]) -> dict[str, Any]:
        """The API has a string where templates expect an object."""
        if isinstance(value, dict):
            return value
        return parse_arguments(value)


class PastCall(Body):
    id: str | int | None = None
    """The id by which the call's result refers to it."""
    type: str = "function"
    """The kind of call, which is passed to the template."""
    function: PastFunction
    """The function's name, and its arguments."""

    def for_template(self) -> dict[str, Any]:
        """Unlike `model_dump`, this does not copy all that is inside the arguments."""
        fields: dict[str, Any] = {} if self.id is None else {"id": self.id}
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return fields | {"type": self.type, "function": function}


class _Named(Body):
    name: str


class _NamedTool(Body):
    type: Literal["function"] = "function"
    function: _Named


class _AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_NamedTool]


class _Choice(Body):
    function: _Named | None = None
    allowed_tools: _AllowedTools | None = None


class _ChoiceBody(Body):
    tool_choice: _Choice


def toolbox_of(
    bodies: list[ToolBody], choice: str | dict[str, Any] | None, is_parallel: bool
) -> Toolbox:
    tools = [Tool(body.as_sent, body.function.strict) for body in bodies]
    match choice:
        case None | "auto":
            return Toolbox(tools, "auto", None, is_parallel)
        case "none" | "required":
            return Toolbox(tools, choice, None, is_parallel)
        case str():  # as in TGI
            return Toolbox(tools, "required", [choice], is_parallel=False)
    parsed = parse_as(_ChoiceBody, {"tool_choice": choice}).tool_choice
    if allowed := parsed.allowed_tools:
        names = [tool.function.name for tool in allowed.tools]
        return Toolbox(tools, allowed.mode, names, is_parallel)
    names = [parsed.function.name] if parsed.function else []
    return Toolbox(tools, "required", names, is_parallel=False)
