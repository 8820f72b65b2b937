"""Prometheus metrics, read at each scrape from the counts that the router keeps anyway."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.registry import Collector

from plimsoll_router.model import Model
from plimsoll_router.service import Service

_FAILURES = ("validation", "template", "overloaded", "generation", "dropped")


def _series(
    kind: str, name: str, help_: str, values: float | Mapping[str, float], label: str = ""
) -> Metric:
    metric = Metric(name, help_, kind)
    sample = f"{name}_total" if kind == "counter" else name
    if isinstance(values, Mapping):
        for key, value in values.items():
            metric.add_sample(sample, {label: key}, value)
    else:
        metric.add_sample(sample, {}, values)
    return metric


class Metrics(Collector):
    """TGI's counters have no `_total`, which the client library would add to any typed as such."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, outcomes = self._service, self._service.outcomes
        failures = {kind: outcomes[kind] for kind in _FAILURES}
        yield _series("unknown", "tgi_request_count", "Calls received", service.calls)
        yield _series("unknown", "tgi_request_success", "Calls answered", outcomes["success"])
        yield _series("unknown", "tgi_request_failure", "Calls that failed", failures, "err")
        yield _series(
            "gauge",
            "plimsoll_request_memory_bytes",
            "The router's memory for requests",
            {"used": service.budget.used, "limit": service.budget.size},
            "state",
        )
        if service.model is not None:
            yield from _model_metrics(service.model)


def _model_metrics(model: Model) -> Iterator[Metric]:
    engine, scheduler = model.engine, model.engine.scheduler
    ledger, totals = scheduler.blocks.ledger, scheduler.totals
    waiting, running = scheduler.queued + scheduler.parked, len(scheduler.running)
    for name, help_, value in (
        ("tgi_queue_size", "Sequences waiting", waiting),
        ("tgi_batch_current_size", "Sequences running", running),
        ("tgi_batch_max_total_tokens", "Tokens that the pool holds", model.pool_tokens),
        ("vllm:num_requests_waiting", "Sequences waiting", waiting),
        ("vllm:num_requests_running", "Sequences running", running),
        ("vllm:kv_cache_usage_perc", "Share of the pool that is held", ledger.held / ledger.size),
        ("plimsoll_parked_requests", "Sequences parked", scheduler.parked),
        ("plimsoll_swapped_blocks", "Blocks in swap space", scheduler.blocks.swapped),
    ):
        yield _series("gauge", name, help_, value)
    for name, help_, value in (
        ("plimsoll_prompt_tokens", "Prompt tokens of sequences that ended", totals.prompt_tokens),
        ("plimsoll_cached_tokens", "Those of them found in the cache", totals.cached_tokens),
        ("plimsoll_generated_tokens", "Tokens generated", totals.generated_tokens),
        ("plimsoll_recomputed_tokens", "Tokens computed again", totals.recomputed_tokens),
        ("plimsoll_parkings", "Times that a sequence was parked", totals.parked),
        ("plimsoll_swapped_out_blocks", "Blocks copied to swap space", totals.swapped_blocks),
        ("plimsoll_step_seconds", "Time that rank 0 spent in steps", engine.step_seconds),
    ):
        yield _series("counter", name, help_, value)
    yield _series("unknown", "tgi_batch_inference_count", "Steps", engine.steps, "method")
    memory = {term.name: term.bytes for term in model.capacity.memory}
    yield _series("gauge", "plimsoll_memory_bytes", "Memory, as warmup divided it", memory, "term")
