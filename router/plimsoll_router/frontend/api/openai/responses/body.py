"""The body of a request for a response, and what it may not ask for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.api.body import Body, Items
from plimsoll_router.frontend.api.openai.common import ChatSamplingBody, only_constraint
from plimsoll_router.frontend.api.openai.responses.input import ReadItem, to_messages
from plimsoll_router.frontend.api.openai.responses.tools import ReadChoice, ReadTools
from plimsoll_router.frontend.requests import constraint
from plimsoll_router.frontend.requests.chat import with_effort
from plimsoll_router.frontend.requests.constraint import Constraint
from plimsoll_router.frontend.text.conversation import Chat

# OpenAI's limits.
_MAX_METADATA, _MAX_METADATA_KEY, _MAX_METADATA_VALUE = 16, 64, 512
_Summary = Literal["auto", "concise", "detailed", "none"]


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class TextOptions(Body):
    format: dict[str, Any] = Field(
        {"type": "text"}, examples=[{"type": "json_schema", "name": "any", "schema": {}}]
    )
    """Structured output. Its `type` is `text`, `json_object`, or `json_schema` with a `schema`."""
    verbosity: str = "medium"
    """Only `medium` is supported."""

    @field_validator("format")
    @classmethod
    def _checked(cls, value: dict[str, Any]) -> dict[str, Any]:
        """Pydantic's models have a `schema` of their own, so TextFormat cannot have that field."""
        checked = TextFormat.model_validate(value)
        if checked.type != "json_schema":
            if value.get("schema") is not None:
                raise ValueError("needs the type json_schema, since it has a `schema`")
            return {"type": checked.type}
        if not isinstance(value.get("schema"), dict):
            raise ValueError("of type json_schema needs an object as its `schema`")
        return checked.model_dump(exclude_none=True) | {"schema": value["schema"]}

    @field_validator("verbosity")
    @classmethod
    def _only_medium(cls, value: str) -> str:
        if value != "medium":
            raise ValueError("is not supported. Ask for it in `instructions`")
        return value

    def constraint(self) -> Constraint | None:
        if self.format["type"] == "json_schema":
            return constraint.from_schema("text.format", self.format["schema"])
        return constraint.from_typed_value("text.format", self.format)


class ReasoningOptions(Body):
    effort: str | None = None
    """Passed to the template. `none` turns thinking off, and any other value turns it on."""
    summary: _Summary | None = None
    """Any value but `none` asks for a summary, which is the whole reasoning."""
    generate_summary: _Summary | None = None
    """An older name for `summary`."""
    mode: Literal["standard"] = "standard"
    """Only `standard` is supported."""

    @property
    def wanted_summary(self) -> str | None:
        summary = self.summary or self.generate_summary
        return None if summary == "none" else summary


class ResponsesBody(ChatSamplingBody):
    input: Annotated[
        Items[ReadItem], BeforeValidator(_as_items, json_schema_input_type=str | list[ReadItem])
    ]
    """A user's message as a string, or the whole conversation as a list of items."""
    instructions: str | None = None
    """A system message, which goes before `input`."""
    max_output_tokens: int | None = None
    """The most tokens to generate, reasoning included. -1 is the rest of the context. Default: the
    model's `max_new_tokens`, or else the rest of the context."""
    tools: ReadTools = []
    """The functions that the model may call, alone or in namespaces. At most 128."""
    tool_choice: ReadChoice = "auto"
    """Whether the model may or must call a function, and which."""
    parallel_tool_calls: bool = True
    """Whether one output may have several calls."""
    text: TextOptions = TextOptions()
    """The format of the output's text."""
    reasoning: ReasoningOptions = ReasoningOptions()
    """How much the model reasons, and how that is shown."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    include: Items[str] = []
    """`message.output_text.logprobs` is refused. Other values change nothing."""
    metadata: dict[str, str] = {}
    """Up to 16 strings, which the response repeats."""
    store: bool = False
    """Nothing is stored, whatever this says."""
    truncation: Literal["auto", "disabled"] = "disabled"
    """With either value, an input that is beyond the context is refused."""

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, value: list[str]) -> list[str]:
        """The other values ask for what is always there, or for parts of built-in tools."""
        if "message.output_text.logprobs" in value:
            raise ValueError("cannot ask for logprobs. Use /v1/chat/completions")
        return value

    @field_validator("metadata", mode="before")
    @classmethod
    def _bounded_metadata(cls, value: Any) -> Any:
        if isinstance(value, dict) and (
            len(value) > _MAX_METADATA
            or any(len(key) > _MAX_METADATA_KEY for key in value)
            or any(len(text) > _MAX_METADATA_VALUE for text in value.values() if type(text) is str)
        ):
            raise ValueError(
                f"takes at most {_MAX_METADATA} entries, with keys of up to {_MAX_METADATA_KEY} "
                f"characters and values of up to {_MAX_METADATA_VALUE}"
            )
        return value

    def constraint(self) -> Constraint | None:
        return only_constraint(self.text.constraint(), super().constraint())

    def chat(self) -> Chat:
        messages = list(to_messages(self.instructions, self.input))
        if not messages:
            raise InvalidRequestError("input", "must have at least one message")
        for name in "tools", "documents":
            if self.chat_template_kwargs.get(name):
                raise InvalidRequestError("chat_template_kwargs", f"cannot set `{name}`")
        variables = with_effort(self.chat_template_kwargs, self.reasoning.effort)
        variables.pop("tools", None)
        return Chat(messages, variables=variables)
