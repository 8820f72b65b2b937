"""Follows every call, and reports each that ends to the metrics, the traces and the log."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from plimsoll_router.errors import HungUpError, RequestError
from plimsoll_router.telemetry.record import RequestRecord
from plimsoll_router.telemetry.replies import ReplyMetrics
from plimsoll_router.telemetry.series import several, single

if TYPE_CHECKING:
    from plimsoll_router.telemetry.traces import Traces

log = logging.getLogger(__name__)

_FAILURES = "validation", "template", "overloaded", "generation", "incomplete", "dropped"
_FAILURE_LABELS = {"template_error": "template", "healthcheck": "overloaded"}
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class Calls:
    def __init__(self, traces: "Traces | None") -> None:
        self.in_progress = 0
        # Their labels and buckets depend on the model.
        self.replies: ReplyMetrics | None = None
        self._traces = traces
        self._received = self._answered = 0
        self._failures = dict.fromkeys(_FAILURES, 0)

    @contextmanager
    def follow(self, record: RequestRecord) -> Iterator[None]:
        self.in_progress += 1
        self._received += record.operation is not None
        try:
            yield
            record.outcome = "success"
        except RequestError as error:
            record.outcome = _FAILURE_LABELS.get(error.kind, error.kind)
            raise
        except Exception as error:
            if not isinstance(error, HungUpError | TimeoutError):
                record.outcome = "incomplete"  # a bug here, which the alerts have to see
            raise
        finally:
            self.in_progress -= 1
            record.ended_at = time.monotonic()
            self._report(record)

    def series(self) -> Iterator[bytes]:
        yield single("unknown", "tgi_request_count", "Calls received", self._received)
        yield single("unknown", "tgi_request_success", "Calls answered", self._answered)
        yield several("unknown", "tgi_request_failure", "Calls that failed", "err", self._failures)
        if self.replies is not None:
            yield from self.replies.series()

    def _report(self, record: RequestRecord) -> None:
        given = _TRACEPARENT.match(record.trace_headers.get("traceparent", ""))
        trace_id = given[1] if given else None
        if record.operation is not None:
            if record.outcome == "success":
                self._answered += 1
            else:
                self._failures[record.outcome] += 1
            if self.replies is not None:
                self.replies.observe(record)
            if self._traces is not None:
                trace_id = self._traces.add(record, self.replies.model if self.replies else None)
        if log.isEnabledFor(logging.INFO):
            _log(record, trace_id)


def _log(record: RequestRecord, trace_id: str | None) -> None:
    """Without an error's message, which may quote the body."""
    seconds = record.ended_at - record.received_at
    parts = [f"{record.route}: {record.outcome} after {seconds:.3f} s"]
    fields: dict[str, object] = {
        "route": record.route,
        "outcome": record.outcome,
        "seconds": round(seconds, 6),
        "request_id": record.request_id,
        "correlation_id": record.correlation_id or None,
        "response_id": record.response_id,
        "trace_id": trace_id,
    }
    if record.lengths:
        generated = record.generated_tokens
        parts.append(f"{record.prompt_tokens} tokens in, {generated} out")
        fields |= {
            "prompt_tokens": record.prompt_tokens,
            "cached_tokens": record.cached_tokens,
            "generated_tokens": generated,
            "finish_reasons": record.finish_reasons,
        }
    if record.started and record.submitted_at:
        fields["queue_seconds"] = round(record.started.at - record.submitted_at, 6)
    if record.first:
        fields["first_token_seconds"] = round(record.first.at - record.received_at, 6)
    if record.request_id != record.correlation_id:
        parts.append(f"x-request-id {record.request_id!r}")
    if record.correlation_id:
        parts.append(f"x-correlation-id {record.correlation_id!r}")
    if trace_id:
        parts.append(f"trace {trace_id}")
    known = {name: value for name, value in fields.items() if value is not None}
    log.info(", ".join(parts), extra={"fields": known})
