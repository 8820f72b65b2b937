"""The metrics of steps. TGI's stages are given to the nearest that there are here."""

from collections.abc import Iterator
from itertools import groupby

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.sequence import Sequence
from plimsoll_router.engine.scheduling.step import Step
from plimsoll_router.telemetry.record import Mark
from plimsoll_router.telemetry.series import TGI_SECONDS, Histogram, histograms, several

_METHODS = "prefill", "decode"


def method_of(step: Step) -> str:
    return "prefill" if step.is_prefill else "decode"


def _by_method(name: str, help_: str) -> dict[str, Histogram]:
    return {method: Histogram(name, help_, TGI_SECONDS, method=method) for method in _METHODS}


class StepMetrics:
    def __init__(self, draft_tokens: int) -> None:
        self.device_headroom: int | None = None
        self._sent, self._answered, self._failed = (dict.fromkeys(_METHODS, 0) for _ in range(3))
        self._joins = {"chunking": 0, "backpressure": 0, "wait_exceeded": 0}
        self._whole = _by_method("tgi_batch_inference_duration", "A step, as the router sees it")
        self._forward = _by_method("tgi_batch_forward_duration", "A step, as rank 0 sees it")
        self._taking_in = _by_method("tgi_batch_filter_duration", "Taking in a step's result")
        self.delivering = _by_method("tgi_batch_decode_duration", "Writing tokens to the streams")
        self._joining = Histogram(
            "tgi_batch_concat_duration",
            "Planning a step in which sequences join a running batch",
            TGI_SECONDS,
            method="decode",
        )
        self._admitted = Histogram(
            "tgi_batch_next_size", "Sequences that a step took from the queue", range(1, 1025)
        )
        self._skipped = Histogram(
            "tgi_request_skipped_tokens",
            "Tokens beyond the first that a step gave a sequence",
            range(draft_tokens + 1),
        )
        self._gaps = Histogram(
            "plimsoll_time_between_tokens_seconds",
            "From one step that gave a sequence tokens to the next",
            TGI_SECONDS,
        )

    def planned(self, step: Step, running: int, seconds: float) -> None:
        self._sent[method_of(step)] += 1
        if step.admitted:
            self._admitted.observe(len(step.admitted))
            if running > len(step.admitted):
                self._joins["chunking"] += 1
                self._joining.observe(seconds)

    def answered(self, step: Step, result: pb.StepResult, seconds: float, taking_in: float) -> None:
        method = method_of(step)
        self._answered[method] += 1
        self._whole[method].observe(seconds)
        self._forward[method].observe(result.seconds)
        self._taking_in[method].observe(taking_in)
        if result.HasField("device_headroom"):
            self.device_headroom = result.device_headroom

    def failed(self, step: Step) -> None:
        self._failed[method_of(step)] += 1

    def advanced(
        self,
        news: list[Sequence],
        lengths: dict[Sequence, int],
        earlier: list[Mark | None],
        now: float,
    ) -> None:
        """`lengths` are those of the outputs before a step with drafts in it, or else empty.

        `earlier` has, for each of `news`, the step that last gave it a token.
        """
        # Nearly all had their last token from the same step, so this makes few observations.
        for last, same in groupby(earlier):
            if last is not None:
                self._gaps.observe(now - last.at, len(list(same)))
        if lengths:
            for sequence in news:
                self._skipped.observe(max(0, len(sequence.output) - lengths[sequence] - 1))
        else:
            self._skipped.observe(0, len(news))

    def series(self) -> Iterator[bytes]:
        for name, help_, counts in (
            ("tgi_batch_inference_count", "Steps sent to the shards", self._sent),
            ("tgi_batch_inference_success", "Steps answered", self._answered),
            ("tgi_batch_inference_failure", "Steps lost with a shard", self._failed),
        ):
            yield several("unknown", name, help_, "method", counts)
        help_ = "Steps in which sequences joined a running batch"
        yield several("unknown", "tgi_batch_concat", help_, "reason", self._joins)
        yield from histograms(self._whole, self._forward, self._taking_in, self.delivering)
        yield from histograms(self._joining, self._admitted, self._skipped, self._gaps)
