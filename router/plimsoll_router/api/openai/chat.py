"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.api.body import Body, Items, parse_as, refuse_unbuilt
from plimsoll_router.api.exchange import Endpoint
from plimsoll_router.api.lazy_json import LazyText
from plimsoll_router.api.openai import common
from plimsoll_router.api.openai.common import FINISH_REASONS, OpenAiReply, SamplingBody
from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.events import Event, Reader
from plimsoll_router.model import Model
from plimsoll_router.scheduling.sequence import Sequence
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
    tool_calls: Items[dict[str, Any]] | None = None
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
    tools: Any = None
    functions: Any = None
    tool_choice: Any = None
    chat_template: str | None = None
    echo: bool = False

    def chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            problem = "cannot be combined with `add_generation_prompt`"
            raise InvalidRequestError("continue_final_message", problem)
        return Chat(
            messages=[message.model_dump(exclude_none=True) for message in self.messages],
            add_generation_prompt=not (
                self.continue_final_message or self.add_generation_prompt is False
            ),
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
        )


class ChatReply(OpenAiReply):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, model: Model, data: dict[str, Any]) -> None:
        body = parse_as(ChatBody, data)
        refuse_unbuilt(body, "tools", "functions", "chat_template", "echo")
        if body.tool_choice not in ("none", "auto"):
            refuse_unbuilt(body, "tool_choice")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs", "needs `logprobs` to be true")
        self._has_logprobs = body.logprobs
        limit = body.max_completion_tokens
        request = body.to_request(
            model,
            prompts=[body.chat()],
            add_special_tokens=body.add_special_tokens,
            max_new_tokens=body.max_tokens if limit is None else limit,
            logprobs=pb.LOGPROBS_RAW if body.logprobs else pb.LOGPROBS_NONE,
            top_tokens=body.top_logprobs,
        )
        super().__init__(model, body, request)

    def whole(self, sequences: list[Sequence]) -> Any:
        return self.wrap(map(self._whole_choice, sequences), sequences)

    def chunks(self, reader: Reader) -> Iterator[Any]:
        for event in reader.read():
            delta = {"content": event.text}
            choice = {
                "index": reader.sequence.index,
                "delta": {"role": "assistant", **delta} if reader.count <= 1 else delta,
                "logprobs": {"content": [self._logprob(event)]} if event.score else None,
                "finish_reason": FINISH_REASONS.get(event.finish),
            }
            yield self.chunk(choice, reader)

    def _whole_choice(self, sequence: Sequence) -> dict[str, Any]:
        logprobs = {"content": map(self._logprob, self.transcript.tokens(sequence))}
        return {
            "index": sequence.index,
            "message": {"role": "assistant", "content": LazyText(self.transcript.text(sequence))},
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": FINISH_REASONS[sequence.finish],
        }

    def _logprob(self, event: Event) -> dict[str, Any]:
        assert event.token is not None
        assert event.score is not None
        top = [self._describe(token, logprob) for token, logprob in event.score.top]
        return self._describe(event.token, event.score.logprob) | {"top_logprobs": top}

    def _describe(self, token: int, logprob: float) -> dict[str, Any]:
        raw = self.model.tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}


_FIELD_NAMES = common.FIELD_NAMES | {"prompts": "messages", "top_tokens": "top_logprobs"}
CHAT = Endpoint(common.DIALECT, _FIELD_NAMES, ChatReply)
