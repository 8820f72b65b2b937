"""The bodies of the two routes, and the conversation, tools and options that they ask for."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, field_validator

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.api.anthropic import conversation
from plimsoll_router.frontend.api.body import Body, Items, refuse_unsupported
from plimsoll_router.frontend.api.lazy_json import dumps
from plimsoll_router.frontend.api.openai.common import ChatSamplingBody, only_constraint
from plimsoll_router.frontend.requests.chat import thinking_switch
from plimsoll_router.frontend.requests.constraint import from_schema
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.request import GenerationRequest
from plimsoll_router.frontend.requests.tools import MAX_TOOL_NAME, TOOL_NAME_PATTERN, Tool, Toolbox
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled
from plimsoll_router.frontend.text.conversation import Chat


class CustomTool(Body):
    type: str = "custom"
    """Only `custom` is supported: a tool that the client runs."""
    name: str = Field(pattern=TOOL_NAME_PATTERN, max_length=MAX_TOOL_NAME)
    """The name by which the model calls it."""
    description: str | None = None
    """Tells the model what it does, and when to call it."""
    input_schema: dict[str, Any]
    """A JSON schema for its input."""
    input_examples: Items[dict[str, Any]] = []
    """Inputs that are added to the description as examples."""
    strict: bool = False
    """Refuse the request if any part of the schema cannot be enforced."""
    defer_loading: bool = False
    """Hide the tool until a `tool_reference` block or `tool_choice` names it."""

    @field_validator("type")
    @classmethod
    def _custom(cls, value: str) -> str:
        if value != "custom":
            problem = (
                "must be custom. Anthropic's own tools are not supported, so define one with an "
                "`input_schema` and run it in the client"
            )
            raise ValueError(problem, f"got {value!r:.40}")
        return value

    def to_tool(self) -> Tool:
        function: dict[str, Any] = {"name": self.name}
        # Templates have no field for examples.
        lines = [f"Example input: {dumps(each).decode()}" for each in self.input_examples]
        if self.description is not None or lines:
            function["description"] = "\n".join(filter(None, [self.description, *lines]))
        function["parameters"] = self.input_schema
        return Tool({"type": "function", "function": function}, self.strict)


def _read_tool(data: Any) -> tuple[Tool, bool]:
    """Tools are converted one by one: thousands of pydantic objects take too much memory."""
    raise_if_cancelled()
    tool = CustomTool.model_validate(data)
    return tool.to_tool(), tool.defer_loading


_ReadTool = Annotated[
    tuple[Tool, bool], PlainValidator(_read_tool, json_schema_input_type=CustomTool)
]


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    """The model may call a tool (`auto`), must call one (`any`), must call `name` (`tool`), or may
    not call any (`none`)."""
    name: str | None = None
    """The tool to call, if the type is `tool`."""
    disable_parallel_tool_use: bool = False
    """Allow at most one call in the output."""


class Thinking(Body):
    type: Literal["adaptive", "enabled", "disabled"]
    """`disabled` turns thinking off in the template, and the others turn it on."""
    budget_tokens: int | None = Field(None, ge=0)
    """The most tokens of reasoning, after which the model has to answer."""
    display: str | None = Field(None, examples=["omitted"])
    """`omitted` moves the reasoning into its block's signature. There are no summaries, so other
    values give the whole reasoning."""


class OutputFormat(Body):
    type: Literal["json_schema"]
    """The output is JSON that fits `schema`."""
    # pydantic keeps the name `schema` for itself.
    json_schema: dict[str, Any] = Field(alias="schema")
    """A JSON schema."""


class OutputConfig(conversation.Effort):
    format: OutputFormat | None = None
    """Structured output."""
    task_budget: Any = None
    """Not supported."""


class ContextEdit(Body):
    type: str = Field(examples=["clear_thinking_20251015"])
    """Only `clear_thinking` edits are accepted, and they change nothing."""

    @field_validator("type")
    @classmethod
    def _left_to_the_template(cls, value: str) -> str:
        """The template decides how much past reasoning the model sees."""
        if not value.startswith("clear_thinking"):
            problem = "is not supported. Shorten the conversation in the client"
            raise ValueError(problem, f"got {value!r:.40}")
        return value


class ContextManagement(Body):
    edits: Items[ContextEdit] = Field([], max_length=16)
    """The template decides how much past reasoning the model sees, whatever these say."""


class CountBody(Body):
    """The fields of a Messages request that shape its prompt."""

    messages: Items[conversation.ReadTurn] = Field(min_length=1)
    """The conversation. If it ends with an assistant's message, the model goes on with that."""
    system: conversation.SystemContent = ""
    """The system prompt: a string, or a list of text blocks."""
    tools: Items[_ReadTool] = []
    """The tools that the model may call."""
    tool_choice: ToolChoice = ToolChoice(type="auto")
    """Whether the model may or must call a tool, and which."""
    thinking: Thinking | None = None
    """Whether the model reasons first, and for how long. Default: as the template has it."""
    output_config: OutputConfig = OutputConfig()
    """The model's effort, and the format of its output."""
    context_management: ContextManagement = ContextManagement()
    """Edits to the conversation. The server makes none."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    compaction: Any = None
    """Not supported."""
    container: Any = None
    """Not supported."""
    mcp_servers: Any = None
    """Not supported. Connect to them in the client, and send their tools in `tools`."""
    thread: Any = None
    """Not supported."""

    def toolbox(self) -> Toolbox:
        choice = self.tool_choice
        loaded = conversation.loaded_tools(self.messages) | {choice.name}
        tools = [tool for tool, is_deferred in self.tools if not is_deferred or tool.name in loaded]
        if choice.type == "tool":
            if choice.name is None:
                raise InvalidRequestError("tool_choice.name", "is required")
            return Toolbox(tools, "required", [choice.name], is_parallel=False)
        mode = "required" if choice.type == "any" else choice.type
        return Toolbox(tools, mode, is_parallel=not choice.disable_parallel_tool_use)

    def chat(self) -> Chat:
        refuse_unsupported(self, "compaction", "container", "mcp_servers", "thread")
        if self.output_config.task_budget is not None:
            raise InvalidRequestError("output_config.task_budget", "is not supported")
        if taken := sorted(self.chat_template_kwargs.keys() & {"tools", "documents"}):
            raise InvalidRequestError("chat_template_kwargs", f"cannot set `{taken[0]}`")
        variables = thinking_switch(self.thinking.type != "disabled") if self.thinking else {}
        # Unlike OpenAI's effort, this one does not switch thinking on.
        efforts = filter(None, (turn.effort for turn in reversed(self.messages)))
        if effort := next(efforts, self.output_config.effort):
            variables["reasoning_effort"] = effort
        messages = conversation.to_messages(self.system, self.messages)
        is_prefilled = messages[-1].role == "assistant"
        return Chat(
            messages,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            variables=variables | self.chat_template_kwargs,
        )


class MessagesBody(ChatSamplingBody, CountBody):
    """As vLLM's extensions, it takes the sampling options of the chat route."""

    max_tokens: int
    """The most tokens to generate, reasoning included. -1, or more than fits, is the rest of the
    context."""
    stop_sequences: Items[str] = []
    """Strings at which the output ends. Each has up to 256 characters."""
    output_format: OutputFormat | None = None
    """The older name for `output_config.format`."""
    n: Literal[1] = 1
    """A message has one output."""

    @property
    def thinking_budget(self) -> int | None:
        thinking = self.thinking
        if thinking and thinking.type != "disabled" and thinking.budget_tokens is not None:
            return thinking.budget_tokens
        return super().thinking_budget

    def options(self, model: Model, toolbox: Toolbox) -> GenerationRequest:
        formats = {"output_config.format": self.output_config.format}
        formats["output_format"] = self.output_format
        schemas = (from_schema(name, each.json_schema) for name, each in formats.items() if each)
        constraint = only_constraint(*schemas, self.constraint())
        if self.stop_sequences:
            self.stop = self.stop_sequences + self.stop
        options = self.to_request(
            model,
            self.max_tokens,
            prompts=(),
            constraint=constraint,
            has_grammar=toolbox.is_active,
            add_special_tokens=False,
        )
        # Clients ask for as many tokens as Claude can write, whatever this model's context is.
        return replace(options, clamps_with_room=0)
