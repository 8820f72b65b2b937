"""The body of a chat request, and the conversation that it gives the template."""

from typing import Annotated, Any, Literal, NoReturn

from pydantic import Field, PlainValidator

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.api.body import Body, Items, parse_as, refuse_unsupported
from plimsoll_router.frontend.api.openai.common import ChatSamplingBody, ScoringBody
from plimsoll_router.frontend.api.openai.tools import PastCall, PastFunction, ToolBody, toolbox_of
from plimsoll_router.frontend.requests.chat import with_effort
from plimsoll_router.frontend.requests.tools import Toolbox
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled
from plimsoll_router.frontend.text.conversation import ROLES, Chat, Message

_CONVERTED = ("role", "content", "refusal", "tool_calls", "function_call")


def _as_parts(content: Any) -> tuple[str, ...]:
    if isinstance(content, str):
        return (content,)
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("must be a string or a list of content parts")
    for part in content:
        # Each of these has its text under the key that is its type.
        if part.get("type") not in ("text", "refusal"):
            problem = "has a part of an unsupported type. Only text is supported"
            raise ValueError(problem, f"got {part.get('type')!r:.40}")
        if not isinstance(part.get(part["type"]), str):
            raise ValueError("has a text part with no string as its text")
    return tuple(part[part["type"]] for part in content)


def _unsupported(_: Any) -> NoReturn:
    raise ValueError("is not supported")


def _read_call(data: Any) -> dict[str, Any]:
    raise_if_cancelled()
    return PastCall.model_validate(data).for_template()


def _read_message(data: Any) -> Message:
    raise_if_cancelled()
    return MessageBody.model_validate(data).to_message(data)


# Calls and messages are converted one by one: thousands of pydantic objects take too much memory.
_ReadCall = Annotated[dict[str, Any], PlainValidator(_read_call, json_schema_input_type=PastCall)]


class MessageBody(Body):
    role: str = Field(examples=["user", "assistant"])
    content: Annotated[
        tuple[str, ...],
        PlainValidator(_as_parts, json_schema_input_type=str | list[dict[str, Any]]),
    ] = Field(default_factory=tuple, examples=[[{"type": "text", "text": "Hello"}]])
    refusal: str | None = None
    name: str | None = None
    tool_calls: Items[_ReadCall] | None = None
    function_call: PastFunction | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    audio: Annotated[None, PlainValidator(_unsupported, json_schema_input_type=None)] = None

    def to_message(self, sent: dict[str, Any]) -> Message:
        calls = self.tool_calls or []
        if self.function_call is not None:
            calls = [*calls, PastCall(function=self.function_call).for_template()]
        # Some templates read fields of their own, such as Gemma's tool_responses.
        extras = {
            key: value for key, value in sent.items() if value is not None and key not in _CONVERTED
        }
        # Clients and templates each use one of these two names.
        if reasoning := self.reasoning or self.reasoning_content:
            extras |= {"reasoning": reasoning, "reasoning_content": reasoning}
        role = self.role.strip().lower()
        return Message(
            role=role if role in ROLES else self.role,
            parts=(*filter(None, self.content), self.refusal) if self.refusal else self.content,
            calls=tuple(calls),
            extras=extras or None,
        )


_ReadMessage = Annotated[Message, PlainValidator(_read_message, json_schema_input_type=MessageBody)]


class _ListsForTemplate(Body):
    tools: Items[ToolBody] = []
    documents: Items[dict[str, Any] | str] | None = None


class _TemplateArguments(Body):
    chat_template_kwargs: _ListsForTemplate


class ChatBody(ChatSamplingBody, ScoringBody):
    messages: Items[_ReadMessage] = Field(min_length=1)
    documents: Items[dict[str, Any] | str] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    add_special_tokens: bool = False  # the template writes them
    tools: Items[ToolBody] = []
    tool_choice: str | dict[str, Any] | None = Field(None, examples=["required"])
    tool_prompt: str | None = None
    parallel_tool_calls: bool = True
    functions: Any = None
    function_call: Any = None
    modalities: Items[Literal["text"]] = []
    chat_template: str | None = None
    echo: bool = False

    def toolbox(self) -> Toolbox:
        return toolbox_of(self.tools, self.tool_choice, self.parallel_tool_calls)

    def chat(self) -> Chat:
        refuse_unsupported(self, "functions", "chat_template", "echo")
        if self.function_call not in (None, "auto") and (
            self.tools or self.function_call != "none"
        ):
            raise InvalidRequestError("function_call", "is not supported. Use `tool_choice`")
        if self.continue_final_message and self.add_generation_prompt:
            problem = "cannot be combined with `add_generation_prompt`"
            raise InvalidRequestError("continue_final_message", problem)
        if self.tool_prompt and not self.tools:
            raise InvalidRequestError("tool_prompt", "needs `tools`")
        variables = with_effort(self.chat_template_kwargs, self.reasoning_effort)
        # Templates take these two from either place, and what is given in both would be lost.
        for name in "tools", "documents":
            if getattr(self, name) and variables.get(name):
                raise InvalidRequestError(name, "cannot also be in `chat_template_kwargs`")
        inner = parse_as(
            _TemplateArguments, {"chat_template_kwargs": variables}
        ).chat_template_kwargs
        variables.pop("tools", None)
        return Chat(
            messages=[
                message._replace(position=index) for index, message in enumerate(self.messages)
            ],
            tools=[tool.as_sent for tool in inner.tools] or None,
            tool_prompt=self.tool_prompt,
            documents=self.documents or inner.documents,
            add_generation_prompt=not (
                self.continue_final_message or self.add_generation_prompt is False
            ),
            continue_final_message=self.continue_final_message,
            variables=variables,
        )
