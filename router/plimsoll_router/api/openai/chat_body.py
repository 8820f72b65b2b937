"""The body of a chat request, and the conversation that it gives the template."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from plimsoll_router.api.body import Body, Items, refuse_unbuilt
from plimsoll_router.api.openai.common import SamplingBody
from plimsoll_router.api.openai.tools import PastCall, Tool, Toolbox
from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.model import Model
from plimsoll_router.text.chat import Chat


def _as_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("must be a string or a list of content parts")
    for part in content:
        if part.get("type") != "text":
            raise ValueError(f"has a part of type {part.get('type')!r:.40}. Only text is supported")
        if not isinstance(part.get("text"), str):
            raise ValueError("has a text part with no string as its text")
    return "\n".join(part["text"] for part in content)


class Message(Body):
    role: str
    content: Annotated[
        str, PlainValidator(_as_text, json_schema_input_type=str | list[dict[str, Any]])
    ] = ""
    name: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None


class ChatBody(SamplingBody):
    messages: Items[Message] = Field(min_length=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False  # the template writes them
    tools: Items[Tool] = []
    tool_choice: str | dict[str, Any] | None = None
    tool_prompt: str | None = None
    parallel_tool_calls: bool = True
    functions: Any = None
    modalities: Items[Literal["text"]] = []
    chat_template: str | None = None
    echo: bool = False

    def toolbox(self, model: Model) -> Toolbox:
        return Toolbox(model, self.tools, self.tool_choice, self.parallel_tool_calls)

    def chat(self, toolbox: Toolbox) -> Chat:
        refuse_unbuilt(self, "functions", "chat_template", "echo")
        if self.continue_final_message and self.add_generation_prompt:
            problem = "cannot be combined with `add_generation_prompt`"
            raise InvalidRequestError("continue_final_message", problem)
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        return Chat(
            messages=toolbox.adapt(messages, self.tool_prompt),
            tools=toolbox.for_template,
            add_generation_prompt=not (
                self.continue_final_message or self.add_generation_prompt is False
            ),
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
        )
