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
    name: str = Field(pattern=TOOL_NAME_PATTERN, max_length=MAX_TOOL_NAME)
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False
    defer_loading: bool = False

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
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["adaptive", "enabled", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    # There are no summaries, so all values but "omitted" give the whole reasoning.
    display: str | None = Field(None, examples=["omitted"])


class OutputFormat(Body):
    type: Literal["json_schema"]
    # pydantic keeps the name `schema` for itself.
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(conversation.Effort):
    format: OutputFormat | None = None
    task_budget: Any = None


class ContextEdit(Body):
    type: str = Field(examples=["clear_thinking_20251015"])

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


class CountBody(Body):
    """All that shapes the prompt."""

    messages: Items[conversation.ReadTurn] = Field(min_length=1)
    system: conversation.SystemContent = ""
    tools: Items[_ReadTool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = {}
    compaction: Any = None
    container: Any = None
    mcp_servers: Any = None
    thread: Any = None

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
    stop_sequences: Items[str] = []
    output_format: OutputFormat | None = Field(None, description="The older `output_config.format`")
    n: Literal[1] = 1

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
