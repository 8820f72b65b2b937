"""The schemas of responses. They are used only for the OpenAPI description."""

from typing import Any, Literal

from pydantic import BaseModel


class AnthropicErrorFields(BaseModel):
    type: str
    message: str
    details: dict[str, str] | None = None


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorFields


class WrittenText(BaseModel):
    type: Literal["text"]
    text: str


class WrittenThinking(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class WrittenToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(BaseModel):
    input_tokens: int
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]


class MessageEnding(BaseModel):
    stop_reason: (
        Literal[
            "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
        ]
        | None
    )
    stop_sequence: str | None


class AnthropicMessage(MessageEnding):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[WrittenText | WrittenThinking | WrittenToolUse]
    usage: MessageUsage


class InputTokens(BaseModel):
    input_tokens: int


class MessageStart(BaseModel):
    type: Literal["message_start"]
    message: AnthropicMessage


class BlockStart(BaseModel):
    type: Literal["content_block_start"]
    index: int
    content_block: WrittenText | WrittenThinking | WrittenToolUse


class BlockPiece(BaseModel):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""


class BlockDelta(BaseModel):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockPiece


class BlockStop(BaseModel):
    type: Literal["content_block_stop"]
    index: int


class MessageDelta(BaseModel):
    type: Literal["message_delta"]
    delta: MessageEnding
    usage: MessageUsage


class MessageStop(BaseModel):
    type: Literal["message_stop"]


MessageEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | MessageStop
