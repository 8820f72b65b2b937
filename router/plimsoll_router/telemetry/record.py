"""What is known of one request. Its metrics, its log line and its trace are all made from this.

It holds no text of the body's, and what it keeps of the headers is bounded.
"""

import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

from plimsoll_router.messages import FinishReason

# The operations of OpenTelemetry's conventions for generative AI.
CHAT, TEXT_COMPLETION = "chat", "text_completion"
PROVIDER = "plimsoll"

_ID_CHARACTERS = 128
_TRACE_HEADER_CHARACTERS = 512


class Timestamp(NamedTuple):
    """A time, with the shards' total steps and seconds up to then."""

    at: float
    steps: int
    shard_seconds: float


class Refusal(NamedTuple):
    reason: str
    problem: str


class SequenceRecord(NamedTuple):
    """Lengths in tokens."""

    prompt: int
    limit: int
    output: int


class RequestRecord:
    def __init__(self, route: str, operation: str | None, headers: Mapping[str, str]) -> None:
        """`operation` is None for a request that generates nothing."""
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
        self.refusal: Refusal | None = None
        # Its API's names for the fields that a refusal may name.
        self.field_names: Mapping[str, str] = {}
        self.response_id: str | None = None

        self.received_at = self.ended_at = time.monotonic()
        self.submitted_at: float | None = None
        # Before its first step, and after the steps that gave its first and its last token.
        self.started: Timestamp | None = None
        self.first: Timestamp | None = None
        self.last: Timestamp | None = None

        self.prompt_tokens = self.cached_tokens = 0
        self.temperature = 0.0
        self.sequences: list[SequenceRecord] = []
        self.finishes: dict[FinishReason, None] = {}

    @property
    def generated_tokens(self) -> int:
        return sum(sequence.output for sequence in self.sequences)

    @property
    def finish_reasons(self) -> list[str]:
        return [finish.name.lower() for finish in self.finishes]


def _identifier(given: str) -> str:
    """Safe to send back in a header."""
    kept = given[:_ID_CHARACTERS].strip()
    return kept if kept.isascii() and kept.isprintable() else ""
