"""An estimate of a whole server's memory: the shards' own, and the other processes' beside it.

It stops a hopeless start before the weights are downloaded, and answers `plimsoll plan`. What a
server promises comes from warmup's measurements alone.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

from plimsoll_launcher.plan.limits import resolve_demand
from plimsoll_launcher.settings import Settings
from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import MIB
from plimsoll_router import memory
from plimsoll_shard.memory.budget import Budget
from plimsoll_shard.memory.estimate import estimate_cpu_shards, estimate_gpu
from plimsoll_shard.spec.model import ModelSpec

# Measured: the launcher, the front end and the router, and then the front end's tokenizer.
_ROUTER_BYTES = 142 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 300
_IMAGE_PROCESS_BYTES = 75 * MIB
_GRAMMAR_PROCESS_BYTES = 8 * MIB
_GRAMMAR_BYTES_PER_TOKEN = 700


def estimate(
    settings: Settings,
    model: ModelSpec,
    dtype: str,
    shard_count: int,
    limit: MemoryLimit,
    on_gpu: bool,
    draft: ModelSpec | None,
) -> Budget:
    """On CPUs, of all processes together. On GPUs, of the fullest one."""
    demand = resolve_demand(settings, model, on_gpu)
    model.require_shard_count(shard_count)
    if on_gpu:
        gpu = estimate_gpu(model, dtype, shard_count, demand, limit, draft)
        return replace(gpu, terms=gpu.terms | {"graphs": 0}) if settings.cuda_graphs == () else gpu
    can_compress = _compresses_weights(settings.kernels)
    shards = estimate_cpu_shards(model, dtype, shard_count, demand, limit, draft, can_compress)
    router = _ROUTER_BYTES + model.vocab_size * _TOKENIZER_BYTES_PER_TOKEN
    requests = memory.request_bytes(settings.caps, demand.longest_context)
    if not settings.disable_grammar_support:
        router += _GRAMMAR_PROCESS_BYTES + model.vocab_size * _GRAMMAR_BYTES_PER_TOKEN
        requests += memory.grammar_bytes(model.vocab_size, demand.batch_size)
    if images := settings.image_config(model, demand.step_tokens, shard_count):
        router += _IMAGE_PROCESS_BYTES
        requests += memory.image_bytes(settings.caps, images, demand.longest_context)
    terms = shards.terms | {"router": router, "requests": requests, "swap": demand.swap_bytes}
    return replace(shards, terms=terms, router_bytes_per_page=memory.ROUTER_BYTES_PER_PAGE)


@cache  # a plan estimates each number of shards
def _compresses_weights(kernels: str) -> bool:
    """All of the CPU kernels do from AVX2 on."""
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text().split()
    return has_avx2 and kernels not in ("portable", "reference")


def refuse_if_hopeless(budget: Budget) -> None:
    """Leave close calls to warmup, which measures.

    That is safe: until a server is ready, what it sets aside for requests is not in use, and a GPU
    that runs out says so.
    """
    terms = budget.terms
    if "requests" in terms:
        doubt = terms["requests"] // 2
    else:
        doubt = terms["graphs"] + terms["collectives"] + terms["runtime"]
    if sum(budget.breakdown(pages=0, context=0).values()) - doubt > budget.limit.bytes:
        budget.require_shortest_context(pages=0)
