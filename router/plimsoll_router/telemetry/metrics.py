"""All that `/metrics` gives. Much of it is read from counts that the router keeps anyway."""

import time
from collections.abc import Iterator

from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.service import Service
from plimsoll_router.telemetry.series import several, single

_STARTED_AT = time.time()


def scrape(service: Service) -> bytes:
    budget = {"used": service.budget.used, "limit": service.budget.size}
    help_ = "The router's memory for requests"
    parts = [
        single("gauge", "plimsoll_ready", "1 while /health is 200", int(service.is_ready)),
        single("gauge", "process_start_time_seconds", "When the router started", _STARTED_AT),
        several("gauge", "plimsoll_request_memory_bytes", help_, "state", budget),
        *_load(service.model),
        *service.calls.series(),
    ]
    if (model := service.model) is not None:
        parts += [*_totals(model), *_memory(model), *model.engine.metrics.series()]
    return b"".join(parts)


def _load(model: Model | None) -> Iterator[bytes]:
    """Gateways and autoscalers go by these, and take a missing one for a fault."""
    waiting = running = held = blocks = block_tokens = 0
    if model is not None:
        scheduler, ledger = model.engine.scheduler, model.engine.scheduler.blocks.ledger
        waiting, running = scheduler.queued + scheduler.parked, len(scheduler.running)
        held, blocks, block_tokens = ledger.held, ledger.size, model.capacity.block_tokens
    for name, help_, value in (
        ("tgi_queue_size", "Sequences waiting", waiting),
        ("tgi_batch_current_size", "Sequences running", running),
        ("tgi_batch_current_max_tokens", "Tokens that their blocks hold", held * block_tokens),
        ("vllm:num_requests_waiting", "Sequences waiting", waiting),
        ("vllm:num_requests_running", "Sequences running", running),
        ("vllm:kv_cache_usage_perc", "Share of the pool that is held", held / max(1, blocks)),
    ):
        yield single("gauge", name, help_, value)
    shape = {"block_size": str(block_tokens), "num_gpu_blocks": str(blocks)}
    yield single("gauge", "vllm:cache_config_info", "The pool's shape", min(1, blocks), **shape)


def _totals(model: Model) -> Iterator[bytes]:
    engine, scheduler, totals = model.engine, model.engine.scheduler, model.engine.scheduler.totals
    for name, help_, value in (
        ("tgi_batch_max_total_tokens", "Tokens that the pool holds", model.pool_tokens),
        ("plimsoll_parked_requests", "Sequences parked", scheduler.parked),
        ("plimsoll_swapped_blocks", "Blocks in swap space", scheduler.blocks.swapped),
    ):
        yield single("gauge", name, help_, value)
    for name, help_, total in (
        ("plimsoll_prompt_tokens", "Prompt tokens of sequences that ended", totals.prompt_tokens),
        ("plimsoll_cached_tokens", "Those of them found in the cache", totals.cached_tokens),
        ("plimsoll_generated_tokens", "Tokens generated", totals.generated_tokens),
        ("plimsoll_drafted_tokens", "Tokens drafted for --speculate", totals.drafted_tokens),
        ("plimsoll_accepted_tokens", "Those of them that were right", totals.accepted_tokens),
        ("plimsoll_recomputed_tokens", "Tokens computed again", totals.recomputed_tokens),
        ("plimsoll_parkings", "Times that a sequence was parked", totals.parked),
        ("plimsoll_swapped_out_blocks", "Blocks copied to swap space", totals.swapped_blocks),
        ("plimsoll_step_seconds", "Time that rank 0 spent in steps", engine.mark.shard_seconds),
    ):
        yield single("counter", name, help_, total)


def _memory(model: Model) -> Iterator[bytes]:
    terms = {term.name: term.bytes for term in model.capacity.memory}
    limit = model.capacity.memory_limit
    yield several("gauge", "plimsoll_memory_bytes", "Memory, as warmup divided it", "term", terms)
    yield single("gauge", "plimsoll_memory_limit_bytes", "What warmup had to divide", limit)
    on_device = model.engine.metrics.device_headroom
    headroom = on_device if model.footprint is None else limit - model.footprint.bytes()
    if headroom is not None:
        help_ = "The limit less what is really held"
        yield single("gauge", "plimsoll_memory_headroom_bytes", help_, headroom)
