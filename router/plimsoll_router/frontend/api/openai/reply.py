"""What the replies of completions and chat share: the envelope, usage and finish reasons."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from plimsoll_router.engine.scheduling.sequence import FinishReason, Sequence
from plimsoll_router.frontend.api.client import as_events
from plimsoll_router.frontend.api.lazy_json import fill_in
from plimsoll_router.frontend.api.openai.common import SamplingBody
from plimsoll_router.frontend.api.reply import Reply
from plimsoll_router.frontend.requests.events import Reader
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.request import GenerationRequest
from plimsoll_router.frontend.text.token_names import name_by_id, token_names

_FINISH_REASONS: dict[FinishReason | None, str] = {
    FinishReason.LENGTH: "length",
    FinishReason.END_TOKEN: "stop",
    FinishReason.STOP_STRING: "stop",
}


def finish_reason(finish: FinishReason | None, is_incomplete: bool | None) -> str | None:
    """`length` is the one reason that tells a client that something is missing."""
    reason = _FINISH_REASONS.get(finish)
    return "length" if reason and is_incomplete else reason


class OpenAiReply(Reply):
    id: str
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: Model, body: SamplingBody, request: GenerationRequest) -> None:
        super().__init__(model, request, body.stream)
        self._stream_options = body.stream_options
        self._returns_token_ids = body.return_token_ids
        self.token_name: Callable[[int], str] = name_by_id
        if request.logprobs and not body.return_tokens_as_token_ids:
            self.token_name = token_names(model.tokenizer).name
        # The count would confirm a guess at a stranger's prompt, unless a salt keeps those apart.
        self._reports_cached_tokens = model.has_trusted_callers or body.cache_salt is not None
        self.id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        self._envelope = {
            "id": self.id,
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model.config.name,
            "system_fingerprint": "plimsoll",
        }
        self._form: list[bytes] = []  # what comes before the index, after it, and after the text
        has_extras = body.return_token_ids or body.stream_options.continuous_usage_stats
        if body.stream and not (request.logprobs or has_extras):
            # JSON has no raw control characters, so these can only be the blanks.
            choice = self.plain_choice(orjson.Fragment(b"\1"), orjson.Fragment(b"\1"))
            if choice is not None:
                event = b"".join(as_events([{**self._envelope, "choices": [choice]}]))
                self._form = event.split(b"\1")

    @abstractmethod
    def plain_choice(self, index: Any, text: Any) -> dict[str, Any] | None:
        """For a token in the middle of a stream, if nothing about it varies but these two."""

    def events(self, reader: Reader) -> Iterator[bytes]:
        if self._form and reader.count:
            start, middle, after = self._form
            before = b"%b%d%b" % (start, reader.sequence.index, middle)
            while reader.unread and (texts := reader.read_texts()):
                yield fill_in(before, texts, after)
            if reader.sequence.finish is None:
                return
        yield from super().events(reader)

    def token_ids(self, tokens: Iterable[int]) -> dict[str, Any]:
        return {"token_ids": tokens} if self._returns_token_ids else {}

    def prompt_token_ids(self, sequence: Sequence) -> dict[str, Any]:
        return {"prompt_token_ids": iter(sequence.prompt)} if self._returns_token_ids else {}

    def wrap(self, choices: Iterator[Any], sequences: list[Sequence]) -> dict[str, Any]:
        return {**self._envelope, "choices": choices, "usage": self._total_usage(sequences)}

    def chunk(self, choice: dict[str, Any], reader: Reader) -> dict[str, Any]:
        chunk = {**self._envelope, "choices": [choice]}
        if self._stream_options.continuous_usage_stats:
            sequence = reader.sequence
            chunk["usage"] = self._usage(len(sequence.prompt), sequence.cached_tokens, reader.count)
        return chunk

    def last_chunks(self, sequences: list[Sequence]) -> Iterator[Any]:
        if self._stream_options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._total_usage(sequences)}

    def _total_usage(self, sequences: list[Sequence]) -> dict[str, Any]:
        # A prompt counts once, however many choices it has.
        cached = sum(first.cached_tokens for first in sequences[:: self.request.work.choices])
        generated = sum(len(sequence.output) for sequence in sequences)
        return self._usage(self.request.prompt_tokens, cached, generated)

    def _usage(self, prompt: int, cached: int, generated: int) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        }
        if self._reports_cached_tokens:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage
