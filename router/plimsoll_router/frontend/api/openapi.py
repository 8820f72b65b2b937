"""The OpenAPI description. Request bodies are described by the classes that check them."""

from typing import Any, NamedTuple, get_args

from pydantic import TypeAdapter

from plimsoll_router.frontend.api import response_schemas as shapes
from plimsoll_router.frontend.api.anthropic import response_schemas as anthropic
from plimsoll_router.frontend.api.anthropic.body import CountBody, MessagesBody
from plimsoll_router.frontend.api.openai.chat_body import ChatBody
from plimsoll_router.frontend.api.openai.completions import CompletionBody
from plimsoll_router.frontend.api.openai.responses.body import ResponsesBody
from plimsoll_router.frontend.api.openai.responses.schemas import ModelResponse, ResponseEvent
from plimsoll_router.frontend.api.tgi.clouds import VertexBody
from plimsoll_router.frontend.api.tgi.schema import GenerateBody
from plimsoll_router.frontend.api.tokenizing import InputsBody, PromptBody, TokensBody

_ERRORS = {
    400: "The body is not JSON, or in OpenAI's, Anthropic's and vLLM's shapes, is not valid",
    404: "The server has adapters, and `model` names neither one of them nor the base model",
    413: "The body is over the limit",
    415: "The body is compressed",
    422: "In TGI's shapes, the request is not valid",
    424: "Generation failed",
    429: "The server is full. Try again",
    503: "The model is not ready, or the server stopped during the request",
}
_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}


class _Operation(NamedTuple):
    summary: str
    response: Any = None
    body: Any = None
    event: Any = None


_RENDER = "The prompt's token ids, which vllm-router routes by"
_GENERATED = list[shapes.GenerateResponse]
_TEXT = {"inputs": "The tide is", "parameters": {"max_new_tokens": 20}}
_MESSAGES = {"messages": [{"role": "user", "content": "Why are there tides?"}]}
# By the type of a body, or of its first alternative. /docs offers to send them.
_EXAMPLES: dict[Any, dict[str, Any]] = {
    GenerateBody: _TEXT,
    CompletionBody: {"prompt": "The tide is", "max_tokens": 20},
    ChatBody: _MESSAGES | {"max_tokens": 100},
    ResponsesBody: {"input": "Why are there tides?", "max_output_tokens": 100},
    MessagesBody: _MESSAGES | {"max_tokens": 100},
    CountBody: _MESSAGES,
    VertexBody: {"instances": [_TEXT]},
    InputsBody: {"inputs": "The tide is"},
    TokensBody: {"tokens": [100, 200]},
}
_OPERATIONS = {
    "post /generate": _Operation("Generate text", shapes.GenerateResponse, GenerateBody),
    "post /generate_stream": _Operation("Stream text", None, GenerateBody, shapes.StreamResponse),
    "post /": _Operation("Generate or stream", _GENERATED, GenerateBody, shapes.StreamResponse),
    "post /v1/completions": _Operation(
        "Complete prompts", shapes.Completion, CompletionBody, shapes.Completion
    ),
    "post /v1/chat/completions": _Operation(
        "Continue a conversation", shapes.ChatCompletion, ChatBody, shapes.ChatChunk
    ),
    "post /v1/responses": _Operation(
        "OpenAI's Responses API. Nothing is stored", ModelResponse, ResponsesBody, ResponseEvent
    ),
    "post /v1/completions/render": _Operation(_RENDER, list[shapes.Rendered], CompletionBody),
    "post /v1/chat/completions/render": _Operation(_RENDER, shapes.Rendered, ChatBody),
    "post /v1/responses/render": _Operation(_RENDER, shapes.Rendered, ResponsesBody),
    "post /v1/messages": _Operation(
        "Continue a conversation, in Anthropic's shape",
        anthropic.AnthropicMessage,
        MessagesBody,
        anthropic.MessageEvent,
    ),
    "post /v1/messages/count_tokens": _Operation(
        "Count the tokens of that prompt", anthropic.InputTokens, CountBody
    ),
    "post /invocations": _Operation(
        "Any of /, chat and completions, for SageMaker",
        _GENERATED | shapes.ChatCompletion | shapes.Completion,
        GenerateBody | ChatBody | CompletionBody,
        shapes.StreamResponse | shapes.ChatChunk | shapes.Completion,
    ),
    "post /vertex": _Operation("Generate, for Vertex AI", shapes.Predictions, VertexBody),
    "post /tokenize": _Operation(
        "Tokenize: TGI's shape for `inputs`, vLLM's for `prompt` or `messages`",
        list[shapes.TokenSpan] | shapes.TokenCount,
        InputsBody | PromptBody | ChatBody,
    ),
    "post /chat_tokenize": _Operation("Apply the chat template", shapes.ChatTokens, ChatBody),
    "post /detokenize": _Operation("Decode token ids", shapes.Detokenized, TokensBody),
    "get /tokenizer_info": _Operation("Special tokens and chat template", dict[str, str | None]),
    "get /v1/models": _Operation("The served model and its adapters", shapes.Models),
    "get /v1/models/{id}": _Operation("The model or adapter with this id", shapes.ServedModel),
    "get /info": _Operation("Limits and memory", shapes.Info),
    "get /version": _Operation("The server's version", shapes.Version),
    "get /health": _Operation("200 when ready"),
    "get /health/live": _Operation("200 unless a shard is lost or stuck"),
    "get /ping": _Operation("The same as /health"),
    "get /": _Operation("The same as /health"),
    "get /metrics": _Operation("Prometheus metrics"),
}


def describe_api(version: str) -> dict[str, Any]:
    error: Any = shapes.TgiError | shapes.OpenAiError | anthropic.AnthropicError
    types = dict.fromkeys([error, *(t for o in _OPERATIONS.values() for t in o[1:] if t)])
    schemas, shared = TypeAdapter.json_schemas(
        [(type_, "validation", TypeAdapter(type_)) for type_ in types],
        ref_template="#/components/schemas/{model}",
    )

    def content(json: Any, event: Any = None) -> dict[str, Any]:
        kinds = {"application/json": {"schema": schemas[json, "validation"]}} if json else {}
        if event:
            payload = {"anyOf": [schemas[event, "validation"], schemas[error, "validation"]]}
            data = {
                "type": "string",
                "contentMediaType": "application/json",
                "contentSchema": payload,
            }
            data_or_end = {"anyOf": [data, {"const": "[DONE]"}]}
            kinds["text/event-stream"] = {
                "schema": {"type": "object", "properties": {"data": data_or_end}}
            }
        return kinds

    paths: dict[str, dict[str, Any]] = {}
    for route, operation in _OPERATIONS.items():
        method, path = route.split()
        errors = dict(_ERRORS) if operation.body else {503: "The model is not ready"}
        if "{id}" in path:
            errors[404] = "Nothing has this id"
        responses = {
            "200": {"description": "Done", "content": content(operation.response, operation.event)},
            "401": {"description": "The server has an API key, and this was not it"},
            **{
                str(n): {"description": text, "content": content(error)}
                for n, text in errors.items()
            },
        }
        described = paths.setdefault(path, {})[method] = {
            "summary": operation.summary,
            "responses": responses,
        }
        if "{id}" in path:
            described["parameters"] = [_ID]
        if operation.body:
            body, (shape, *_) = (
                content(operation.body),
                get_args(operation.body) or [operation.body],
            )
            body["application/json"]["example"] = _EXAMPLES[shape]
            described["requestBody"] = {"required": True, "content": body}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Plimsoll", "version": version, "license": {"name": "Apache-2.0"}},
        "paths": paths,
        "security": [{}, {"key": []}, {"header": []}],
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }
