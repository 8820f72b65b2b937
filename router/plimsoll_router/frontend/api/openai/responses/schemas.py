"""The schemas of a response and its events. They are used only for the OpenAPI description."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class OutputText(BaseModel):
    type: Literal["output_text", "reasoning_text", "summary_text"]
    text: str


class OutputItem(BaseModel):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(OutputItem):
    """`encrypted_content` is not encrypted. It has the text, for clients that keep only that."""

    type: Literal["reasoning"]
    content: list[OutputText]
    summary: list[OutputText]
    encrypted_content: str | None = None


class OutputCall(OutputItem):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ModelResponse(BaseModel):
    """It also repeats the request's options."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[OutputMessage | OutputReasoning | OutputCall]
    usage: ResponseUsage | None


class ResponseEvent(BaseModel):
    """Its other fields depend on its type, as in OpenAI's API."""

    model_config = ConfigDict(extra="allow")

    type: str
    sequence_number: int
    response: ModelResponse | None = None
    output_index: int | None = None
    item: OutputMessage | OutputReasoning | OutputCall | None = None
    part: OutputText | None = None
    delta: str | None = None
