"""The series that come from the scheduler's own counts."""

from collections.abc import Iterator

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.messages import SchedulerStats
from plimsoll_router.telemetry.series import single


def load_series(stats: SchedulerStats, capacity: pb.Capacity | None) -> Iterator[bytes]:
    """Gateways and autoscalers treat a missing series as a fault, so these always exist."""
    blocks, block_tokens = (capacity.pages, capacity.block_tokens) if capacity else (0, 0)
    waiting, used = stats.queued + stats.preempted, stats.used_blocks
    for name, help_, value in (
        ("tgi_queue_size", "Sequences waiting", waiting),
        ("tgi_batch_current_size", "Sequences running", stats.running),
        ("tgi_batch_current_max_tokens", "Tokens that their blocks hold", used * block_tokens),
        ("vllm:num_requests_waiting", "Sequences waiting", waiting),
        ("vllm:num_requests_running", "Sequences running", stats.running),
        ("vllm:kv_cache_usage_perc", "Share of the pool that is in use", used / max(1, blocks)),
    ):
        yield single("gauge", name, help_, value)
    shape = {"block_size": str(block_tokens), "num_gpu_blocks": str(blocks)}
    yield single("gauge", "vllm:cache_config_info", "The pool's shape", min(1, blocks), **shape)


def scheduler_series(stats: SchedulerStats, capacity: pb.Capacity) -> Iterator[bytes]:
    pool_tokens = capacity.pages * capacity.block_tokens
    for name, help_, value in (
        ("tgi_batch_max_total_tokens", "Tokens that the pool holds", pool_tokens),
        ("plimsoll_parked_requests", "Sequences that are preempted", stats.preempted),
        ("plimsoll_swapped_blocks", "Blocks in swap space", stats.swapped_blocks),
    ):
        yield single("gauge", name, help_, value)
    for name, help_, total in (
        ("plimsoll_prompt_tokens", "Prompt tokens of sequences that ended", stats.prompt_tokens),
        ("plimsoll_cached_tokens", "Prompt tokens found in the prefix cache", stats.cached_tokens),
        ("plimsoll_drafted_tokens", "Tokens drafted for --speculate", stats.drafted_tokens),
        ("plimsoll_accepted_tokens", "Drafted tokens that were right", stats.accepted_tokens),
        ("plimsoll_recomputed_tokens", "Tokens computed again", stats.recomputed_tokens),
        ("plimsoll_parkings", "Times that a sequence was preempted", stats.preemptions),
        ("plimsoll_swapped_out_blocks", "Blocks copied to swap space", stats.swapped_out_blocks),
    ):
        yield single("counter", name, help_, total)
