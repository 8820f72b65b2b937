"""The metrics of steps. Each of TGI's stages is mapped to the nearest one here."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from plimsoll_router.messages import EngineUpdate, SchedulerStats, StepStats
from plimsoll_router.telemetry.series import (
    TGI_COUNTER,
    TGI_SECONDS,
    Histogram,
    histograms,
    several,
    single,
)
from plimsoll_router.telemetry.vllm import VllmMetrics

_METHODS = "prefill", "decode"


def _method(step: StepStats) -> str:
    return "prefill" if step.is_prefill else "decode"


def _by_method(name: str, help_: str) -> dict[str, Histogram]:
    return {method: Histogram(name, help_, TGI_SECONDS, method=method) for method in _METHODS}


class StepMetrics:
    def __init__(self) -> None:
        self.scheduler = SchedulerStats()
        self.vllm: VllmMetrics | None = None  # once the model is known
        self.device_headroom: int | None = None
        self._shard_seconds = 0.0
        self._sent, self._completed, self._failed = (dict.fromkeys(_METHODS, 0) for _ in range(3))
        self._joins = {"chunking": 0, "backpressure": 0, "wait_exceeded": 0}
        self._whole = _by_method("tgi_batch_inference_duration", "A step, as the router sees it")
        self._forward = _by_method("tgi_batch_forward_duration", "A step, as rank 0 sees it")
        self._completing = _by_method(
            "tgi_batch_filter_duration", "The router's time on a step's result"
        )
        self._delivering = _by_method(
            "tgi_batch_decode_duration", "The front end's time to hand out a step's tokens"
        )
        self._joining = Histogram(
            "tgi_batch_concat_duration",
            "Planning a step in which sequences join a running batch",
            TGI_SECONDS,
            method="decode",
        )
        self._admitted = Histogram(
            "tgi_batch_next_size", "Sequences that a step took from the queue", range(1, 1025)
        )
        self._gaps = Histogram(
            "plimsoll_time_between_tokens_seconds",
            "From one step that gave a sequence tokens to the next",
            TGI_SECONDS,
        )
        self.set_draft_tokens(0)

    def set_draft_tokens(self, count: int) -> None:
        self._skipped = Histogram(
            "tgi_request_skipped_tokens",
            "Tokens beyond the first that a step gave a sequence",
            range(count + 1),
        )

    def observe(self, update: EngineUpdate) -> None:
        self.scheduler = update.scheduler
        self._sent = {"prefill": update.prefill_steps, "decode": update.decode_steps}
        if update.step is None:
            return
        step, method = update.step[0], _method(update.step[0])
        self._completed[method] += 1
        self._shard_seconds += step.shard_seconds
        self._whole[method].observe(step.ended_at - step.began_at)
        self._forward[method].observe(step.shard_seconds)
        self._completing[method].observe(step.completing_seconds)
        if self.vllm:
            self.vllm.step_tokens.observe(step.tokens)
        if step.admitted:
            self._admitted.observe(step.admitted)
        if step.joined_batch:
            self._joins["chunking"] += 1
            self._joining.observe(step.planning_seconds)
        if step.device_headroom is not None:
            self.device_headroom = step.device_headroom

    def observe_tokens(self, step: StepStats, earlier: list[float | None], seconds: float) -> None:
        """`earlier` has, for each token of the step, when its sequence got the one before."""
        self._delivering[_method(step)].observe(seconds)
        # Nearly all had their last token from the same step, so this makes few observations.
        moments = Counter(earlier)
        from_drafts = moments.pop(step.ended_at, 0)
        for moment, sequences in moments.items():
            if moment is not None:
                self._gaps.observe(step.ended_at - moment, sequences)
                if self.vllm:
                    self.vllm.token_gaps.observe(step.ended_at - moment, sequences)
        runs = groupby(earlier if from_drafts else (), lambda at: at == step.ended_at)
        extras = [len(list(run)) for is_from_draft, run in runs if is_from_draft]
        self._skipped.observe(0, moments.total() - len(extras))
        for count in extras:
            self._skipped.observe(count)

    def fail_steps_in_flight(self) -> None:
        self._failed = {method: self._sent[method] - self._completed[method] for method in _METHODS}

    def series(self) -> Iterator[bytes]:
        seconds = self._shard_seconds
        yield single("counter", "plimsoll_step_seconds", "Time that rank 0 spent in steps", seconds)
        for name, help_, counts in (
            ("tgi_batch_inference_count", "Steps sent to the shards", self._sent),
            ("tgi_batch_inference_success", "Steps completed", self._completed),
            ("tgi_batch_inference_failure", "Steps lost with a shard", self._failed),
        ):
            yield several(TGI_COUNTER, name, help_, "method", counts)
        help_ = "Steps in which sequences joined a running batch"
        yield several(TGI_COUNTER, "tgi_batch_concat", help_, "reason", self._joins)
        yield from histograms(self._whole, self._forward, self._completing, self._delivering)
        yield from histograms(self._joining, self._admitted, self._skipped, self._gaps)
