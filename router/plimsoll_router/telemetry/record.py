"""What is known of one call. Its metrics, its log line and its trace are all made from this.

It holds no text of the body's, and what it keeps of the headers is bounded.
"""

import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

from plimsoll_router.engine.scheduling.sequence import Call, FinishReason

# The operations of OpenTelemetry's conventions for generative AI.
CHAT, TEXT_COMPLETION = "chat", "text_completion"
PROVIDER = "plimsoll"

_ID_CHARACTERS = 128
_TRACE_HEADER_CHARACTERS = 512


class Mark(NamedTuple):
    """A moment, and all the work that the shards had done by then."""

    at: float
    steps: int
    shard_seconds: float


class Lengths(NamedTuple):
    """One sequence's, in tokens."""

    prompt: int
    limit: int
    output: int


class RequestRecord:
    def __init__(self, route: str, operation: str | None, headers: Mapping[str, str]) -> None:
        """`operation` is None for a call that generates nothing."""
        self.route, self.operation = route, operation
        self.correlation_id = _identifier(headers.get("x-correlation-id", ""))
        self.request_id = (
            _identifier(headers.get("x-request-id", ""))
            or self.correlation_id
            or secrets.token_hex(16)
        )
        self.trace_headers = {
            name: value
            for name in ("traceparent", "tracestate")
            if (value := headers.get(name)) and len(value) <= _TRACE_HEADER_CHARACTERS
        }
        self.outcome = "dropped"
        self.response_id: str | None = None

        self.received_at = self.ended_at = time.monotonic()
        self.submitted_at: float | None = None
        # Before its first step, and after the steps that gave its first and its last token.
        self.started: Mark | None = None
        self.first: Mark | None = None
        self.last: Mark | None = None

        self.prompt_tokens = self.cached_tokens = 0
        self.temperature = 0.0
        self.lengths: list[Lengths] = []
        self.finishes: dict[FinishReason, None] = {}

    @property
    def generated_tokens(self) -> int:
        return sum(lengths.output for lengths in self.lengths)

    @property
    def finish_reasons(self) -> list[str]:
        return [finish.name.lower() for finish in self.finishes]

    def add(self, call: Call) -> None:
        """Once all of its sequences have ended."""
        self.temperature = call.work.sampling.temperature
        # A prompt counts once, however many choices it has.
        for first in call.sequences[:: call.work.choices]:
            self.prompt_tokens += len(first.prompt)
            self.cached_tokens += first.cached_tokens
        for each in call.sequences:
            self.lengths.append(Lengths(len(each.prompt), each.max_new_tokens, len(each.output)))
            self.finishes[each.finish or FinishReason.CANCELLED] = None


def _identifier(given: str) -> str:
    """Safe to send back in a header."""
    kept = given[:_ID_CHARACTERS].strip()
    return kept if kept.isascii() and kept.isprintable() else ""
