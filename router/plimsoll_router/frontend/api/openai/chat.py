"""`/v1/chat/completions`."""

import re
from collections.abc import Generator, Iterator
from itertools import takewhile
from typing import Any

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.api.body import parse_as
from plimsoll_router.frontend.api.endpoint import Endpoint
from plimsoll_router.frontend.api.lazy_json import Deferred, LazyText
from plimsoll_router.frontend.api.openai import common, unsupported
from plimsoll_router.frontend.api.openai.chat_body import ChatBody
from plimsoll_router.frontend.api.openai.common import only_constraint
from plimsoll_router.frontend.api.openai.response import OpenAiResponse, finish_reason
from plimsoll_router.frontend.api.openai.tool_calls import CallParser, Kind, Part
from plimsoll_router.frontend.requests import events
from plimsoll_router.frontend.requests.events import Event, EventReader
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.text.tool_format import CLOSING_TAG, OPENING_TAG
from plimsoll_router.messages import FinishReason
from plimsoll_router.telemetry import record

_REASONING = re.compile("think|reasoning", re.IGNORECASE)
# For a token that completes no part. It adds nothing, inside a tool call or outside one.
_NO_PART = Part(Kind.ARGUMENTS, "")


class ChatResponse(OpenAiResponse):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, model: Model, data: dict[str, Any]) -> None:
        unsupported.refuse(data, unsupported.IN_CHAT)
        if data.get("include_reasoning") is False and _may_reason(model):
            problem = "cannot be false: reasoning is not told apart from the rest of the content"
            raise InvalidRequestError("include_reasoning", problem)
        body = parse_as(ChatBody, data)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs", "needs `logprobs` to be true")
        toolbox, limit = body.toolbox(model), body.max_completion_tokens
        self._has_logprobs, self._framing = body.logprobs, toolbox.framing
        self._must_call = toolbox.is_active and not toolbox.is_optional
        if body.stop and self._must_call:
            raise InvalidRequestError(
                "stop", "could cut a tool call short, so it needs `tool_choice` auto"
            )
        self._parsers: dict[int, CallParser] = {}
        constraint = body.constraint()
        tags = (OPENING_TAG, CLOSING_TAG) if toolbox.is_active and toolbox.is_tagged else ()
        tag_ids = map(model.tokenizer.added_token, tags)
        request = body.to_request(
            model,
            prompts=[body.chat(toolbox)],
            add_special_tokens=body.add_special_tokens,
            max_new_tokens=body.max_tokens if limit is None else limit,
            logprobs=pb.LOGPROBS_RAW if body.logprobs else pb.LOGPROBS_NONE,
            top_tokens=body.top_logprobs,
            constraint=only_constraint(constraint, toolbox.constraint()),
            reports_incomplete=constraint is not None,  # CallParser checks tool calls
            shown_tokens=frozenset(token for token in tag_ids if token is not None),
        )
        try:
            super().__init__(model, body, request)
        except InvalidRequestError as error:
            if error.field == "max_new_tokens" and limit is not None:
                error.field = "max_completion_tokens"
            raise
        self._has_text_only &= self._framing is None

    def whole(self, sequences: list[SequenceOutput]) -> Any:
        choices = (Deferred(self._whole_choice(sequence)) for sequence in sequences)
        return self.wrap(choices, sequences) | self.prompt_token_ids(sequences[0])

    def prediction(self, sequences: list[SequenceOutput]) -> LazyText:
        return LazyText(events.output_text(sequences[0]))

    def text_choice(self, index: Any, text: Any) -> dict[str, Any]:
        return _streamed(index, {"content": text}, None, None)

    def chunks(self, reader: EventReader) -> Iterator[Any]:
        sequence = reader.sequence
        for event in reader.read():
            delta: dict[str, Any] = {"role": "assistant"} if reader.count <= 1 else {}
            parser = None
            if self._framing is not None:
                if sequence.index not in self._parsers:
                    self._parsers[sequence.index] = CallParser(self._framing)
                parser = self._parsers[sequence.index]
                delta |= self._tool_delta(sequence, parser, event)
            else:
                delta["content"] = event.text
            logprobs = {"content": [self._logprob(event)]} if event.score else None
            reason = self._finish_reason(sequence, event.finish, parser)
            choice = _streamed(sequence.index, delta, logprobs, reason)
            choice |= self.token_ids([] if event.token is None else [event.token])
            chunk = self.chunk(choice, reader)
            yield chunk | self.prompt_token_ids(sequence) if reader.count <= 1 else chunk

    def _tool_delta(
        self, sequence: SequenceOutput, parser: CallParser, event: Event
    ) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        for kind, text in parser.feed(event.text, is_last=event.finish is not None):
            index = parser.begun - 1
            if kind is Kind.CONTENT:
                delta["content"] = delta.get("content", "") + text
            elif kind is Kind.NAME:
                calls[index] = {"index": index, **self._call(sequence, index, text, "")}
            elif kind is Kind.ARGUMENTS:
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["arguments"] += text
        return delta | ({"tool_calls": list(calls.values())} if calls else {})

    def _whole_choice(self, sequence: SequenceOutput) -> Generator[None, None, dict[str, Any]]:
        message = {"role": "assistant", "content": LazyText(events.output_text(sequence))}
        choice: dict[str, Any] = {"index": sequence.index, "message": message}
        parser = self._framing and CallParser(self._framing)
        if parser is not None:
            has_content = False
            for kind, _ in self._parts(sequence, parser):
                has_content |= kind is Kind.CONTENT
                yield
            content = (text if kind is Kind.CONTENT else "" for kind, text in self._parts(sequence))
            choice["message"]["content"] = (
                LazyText(content)
                if has_content or not (parser.begun or parser.is_in_call)
                else None
            )
            # A call that the token limit cut off would not parse, so it is left out.
            if parser.completed:
                parts = self._parts(sequence)
                choice["message"]["tool_calls"] = (
                    Deferred(self._next_call(sequence, index, parts))
                    for index in range(parser.completed)
                )
        logprobs = {"content": map(self._logprob, events.output_tokens(sequence))}
        choice["logprobs"] = logprobs if self._has_logprobs else None
        choice["finish_reason"] = self._finish_reason(sequence, sequence.finish, parser)
        return choice | self.token_ids(iter(sequence.output))

    def _finish_reason(
        self, sequence: SequenceOutput, finish: FinishReason | None, parser: CallParser | None
    ) -> str | None:
        if parser is None:
            return finish_reason(finish, sequence.is_incomplete)
        is_incomplete = parser.is_in_call or (self._must_call and not parser.completed)
        reason = finish_reason(finish, is_incomplete)
        return "tool_calls" if reason == "stop" and parser.completed else reason

    def _parts(self, sequence: SequenceOutput, parser: CallParser | None = None) -> Iterator[Part]:
        """At least one for each token, so that no search through them holds the event loop."""
        assert self._framing is not None
        parser = parser or CallParser(self._framing)
        for event in EventReader(sequence).read():
            yield from list(parser.feed(event.text, event.finish is not None)) or [_NO_PART]

    def _next_call(
        self, sequence: SequenceOutput, index: int, parts: Iterator[Part]
    ) -> Generator[None, None, dict[str, Any]]:
        while (name := next(parts)).kind is not Kind.NAME:
            yield
        arguments = takewhile(lambda part: part.kind is not Kind.END, parts)
        return self._call(sequence, index, name.text, LazyText(part.text for part in arguments))

    def _call(
        self, sequence: SequenceOutput, index: int, name: str, arguments: Any
    ) -> dict[str, Any]:
        return {
            "id": f"call_{self.id[-16:]}_{sequence.index}_{index}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    def _logprob(self, event: Event) -> dict[str, Any]:
        assert event.token is not None
        assert event.score is not None
        top = [self._describe(token, logprob) for token, logprob in event.score.top]
        return self._describe(event.token, event.score.logprob) | {"top_logprobs": top}

    def _describe(self, token: int, logprob: float) -> dict[str, Any]:
        raw = self.model.tokenizer.token_bytes(token)
        return {"token": self.token_name(token), "logprob": logprob, "bytes": list(raw)}


def _streamed(index: int, delta: Any, logprobs: Any, finish: str | None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}


def _may_reason(model: Model) -> bool:
    return any(map(_REASONING.search, model.config.text.chat_templates.values()))


_FIELD_NAMES = common.FIELD_NAMES | {"prompts": "messages", "top_tokens": "top_logprobs"}
CHAT = Endpoint(common.DIALECT, _FIELD_NAMES, ChatResponse, record.CHAT)
