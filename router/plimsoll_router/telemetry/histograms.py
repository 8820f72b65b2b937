"""The histograms of requests that have ended: TGI's, and those of OpenTelemetry's conventions."""

from collections.abc import Iterator, Sequence

from plimsoll_router.telemetry.record import CHAT, PROVIDER, TEXT_COMPLETION, RequestRecord
from plimsoll_router.telemetry.series import TGI_SECONDS, Histogram, histograms

# The conventions' own buckets, carried on upwards: a long queue or a long output passes theirs.
_WHOLE_SECONDS = [0.01 * 2**power for power in range(18)]
_FIRST_TOKEN_SECONDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1]
_FIRST_TOKEN_SECONDS += [2.5, 5, 7.5, 10, 20, 40, 80, 160, 320, 640]
_TOKEN_SECONDS = [0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75]
_TOKEN_SECONDS += [1, 2.5, 5, 10]
_WHOLE = "gen_ai_server_request_duration_seconds", "From a request's arrival to its end"


def _hundredths(limit: int) -> list[float]:
    return [limit / 100 * count for count in range(1, 101)]


class RequestHistograms:
    def __init__(self, model: str, max_input_tokens: int, max_total_tokens: int) -> None:
        self.model = model
        self._stages = [
            Histogram(f"tgi_request_{stage}duration", help_, TGI_SECONDS)
            for stage, help_ in (
                ("", "From a request's arrival to its last token"),
                ("validation_", "Reading, checking and tokenizing a request"),
                ("inference_", "From a request's first step to its last token"),
                ("mean_time_per_token_", "Inference time over the tokens of the longest output"),
            )
        ]
        self._queue = Histogram(
            "tgi_request_queue_duration", "A request's wait for its first step", TGI_SECONDS
        )
        self._lengths = [
            Histogram(f"tgi_request_{name}", help_, _hundredths(limit))
            for name, help_, limit in (
                ("input_length", "Tokens in a sequence's prompt", max_input_tokens),
                ("max_new_tokens", "Tokens that a sequence might generate", max_total_tokens),
                ("generated_tokens", "Tokens that a sequence generated", max_total_tokens),
            )
        ]
        self._whole = self._by_operation(*_WHOLE, _WHOLE_SECONDS)
        self._first_token = self._by_operation(
            "gen_ai_server_time_to_first_token_seconds",
            "From a request's arrival to its first token",
            _FIRST_TOKEN_SECONDS,
        )
        self._later_tokens = self._by_operation(
            "gen_ai_server_time_per_output_token_seconds",
            "A request's mean time for each token after the first",
            _TOKEN_SECONDS,
        )

    def observe(self, record: RequestRecord) -> None:
        operation, arrival = record.operation, record.received_at
        assert operation is not None
        key = operation if record.outcome == "success" else f"{operation} {record.outcome}"
        if key not in self._whole:
            labels = self._labels(operation) | {"error_type": record.outcome}
            self._whole[key] = Histogram(*_WHOLE, _WHOLE_SECONDS, **labels)
        self._whole[key].observe(record.ended_at - arrival)

        submitted, started = record.submitted_at, record.started
        first, last = record.first, record.last
        if (waited := record.queue_seconds) is not None:
            self._queue.observe(waited)
        if (waited := record.first_token_seconds) is not None:
            self._first_token[operation].observe(waited)
        if not (record.outcome == "success" and submitted and started and first and last):
            return
        tokens, inference = max(each.output for each in record.sequences), last.at - started.at
        stages = last.at - arrival, submitted - arrival, inference
        for histogram, seconds in zip(
            self._stages, (*stages, inference / max(1, tokens)), strict=True
        ):
            histogram.observe(seconds)
        for lengths in record.sequences:
            for histogram, length in zip(self._lengths, lengths, strict=True):
                histogram.observe(length)
        if tokens > 1:
            self._later_tokens[operation].observe((last.at - first.at) / (tokens - 1))

    def series(self) -> Iterator[bytes]:
        return histograms(
            *self._stages,
            self._queue,
            *self._lengths,
            self._whole,
            self._first_token,
            self._later_tokens,
        )

    def _by_operation(self, name: str, help_: str, bounds: Sequence[float]) -> dict[str, Histogram]:
        return {
            operation: Histogram(name, help_, bounds, **self._labels(operation))
            for operation in (CHAT, TEXT_COMPLETION)
        }

    def _labels(self, operation: str) -> dict[str, str]:
        return {
            "gen_ai_operation_name": operation,
            "gen_ai_provider_name": PROVIDER,
            "gen_ai_request_model": self.model,
        }
