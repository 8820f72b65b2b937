"""The budget that warmup would arrive at, estimated from the spec alone.

Weights, workspace and pages are what the layers and sampling declare. Only the cost of the
libraries is written here. Importing this does not load torch.
"""

from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import GIB, MIB
from plimsoll_shard.config import Demand
from plimsoll_shard.memory.budget import Budget
from plimsoll_shard.memory.draft_cache import DraftCacheLayout
from plimsoll_shard.sampling import cost as sampling
from plimsoll_shard.spec.fallback import FallbackSpec
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.partition import Rank, all_ranks
from plimsoll_shard.spec.workspace import DTYPE_BYTES, ElementBytes

# Measured with the CPU build of torch: each shard's own memory, the libraries that they share, and
# the same two for transformers.
_SHARD_BYTES = 160 * MIB
_LIBRARY_BYTES = 85 * MIB
_TRANSFORMERS_SHARD_BYTES = 80 * MIB
_TRANSFORMERS_LIBRARY_BYTES = 120 * MIB
# A step's messages and small temporary tensors.
_STEP_BYTES = 12 * MIB
# The CPU kernels hold trained bfloat16 weights in a little over 12 bits, which saves about 24%.
_COMPRESSION_SAVING = 0.23
# Measured on an H100. Graphs take from 50 MiB to about this, by the launches that they hold.
_CUDA_CONTEXT_BYTES = 800 * MIB
_CUDA_GRAPH_BYTES = 256 * MIB
_SPLIT_K_BYTES = 17 * MIB
# Typical figures, not measured ones.
_DRAFT_GRAPH_BYTES = 64 * MIB
_NCCL_BYTES = GIB // 2
# What CUDA's libraries and Triton add to a shard's host memory. It errs low, since warmup measures.
CUDA_HOST_BYTES = 256 * MIB


def estimate_cpu_shards(
    spec: ModelSpec,
    dtype: str,
    shard_count: int,
    demand: Demand,
    limit: MemoryLimit,
    draft: ModelSpec | None = None,
    can_compress: bool = False,
) -> Budget:
    """Estimate the budget of all CPU shards together, without the router."""
    ranks, runtime = all_ranks(shard_count), _LIBRARY_BYTES + shard_count * _SHARD_BYTES
    if isinstance(spec, FallbackSpec) or spec.vision:
        runtime += _TRANSFORMERS_LIBRARY_BYTES + shard_count * _TRANSFORMERS_SHARD_BYTES
    elif isinstance(draft, FallbackSpec):
        runtime += _TRANSFORMERS_LIBRARY_BYTES + _TRANSFORMERS_SHARD_BYTES
    terms = {
        "weights": sum(spec.cpu_weight_bytes(rank, dtype) for rank in ranks),
        "scratch": sum(_scratch_bytes(spec, dtype, rank, demand, on_gpu=False) for rank in ranks),
        "runtime": runtime,
    }
    if can_compress and dtype == "bfloat16":
        terms["weights"] -= int(_COMPRESSION_SAVING * sum(map(spec.compressible_bytes, ranks)))
    if spec.adapters:
        terms["adapters"] = sum(spec.adapter_bytes(rank, dtype) for rank in ranks)
    for name, size in _vision_terms(spec, dtype, shard_count, demand, on_gpu=False).items():
        terms[name] = terms.get(name, 0) + shard_count * size
    if draft:
        terms["draft"] = _draft_bytes(draft, dtype, demand, on_gpu=False)
    return Budget(limit, demand, terms, dict(enumerate(spec.page_layouts(shard_count, dtype))))


def estimate_gpu(
    spec: ModelSpec,
    dtype: str,
    shard_count: int,
    demand: Demand,
    limit: MemoryLimit,
    draft: ModelSpec | None = None,
) -> Budget:
    """Estimate the budget of the fullest GPU. Rank 0 has the largest pages and token history."""
    ranks = all_ranks(shard_count)
    terms = {
        "weights": max(spec.weight_bytes(rank, dtype) for rank in ranks),
        "scratch": max(_scratch_bytes(spec, dtype, rank, demand, on_gpu=True) for rank in ranks),
        "graphs": _CUDA_GRAPH_BYTES,
        "collectives": _NCCL_BYTES if shard_count > 1 else 0,
        "runtime": _CUDA_CONTEXT_BYTES,
    }
    if spec.adapters:
        terms["adapters"] = max(spec.adapter_bytes(rank, dtype) for rank in ranks)
    for name, size in _vision_terms(spec, dtype, shard_count, demand, on_gpu=True).items():
        terms[name] = terms.get(name, 0) + size
    if draft:
        terms["draft"] = _draft_bytes(draft, dtype, demand, on_gpu=True) + _DRAFT_GRAPH_BYTES
    return Budget(limit, demand, terms, {0: spec.page_layouts(shard_count, dtype)[0]})


def _scratch_bytes(spec: ModelSpec, dtype: str, rank: Rank, demand: Demand, on_gpu: bool) -> int:
    sampler = sampling.workspace_bytes(spec.vocab_size, on_gpu) if rank.index == 0 else 0
    if rank.index == 0 and not on_gpu:
        rows = min(demand.step_tokens, demand.batch_size * (1 + demand.draft_tokens))
        sampler += sampling.listed_logprob_bytes(rows)
    return _STEP_BYTES + _workspace_bytes(spec, dtype, rank, demand, on_gpu) + sampler


def _vision_terms(
    spec: ModelSpec, dtype: str, shard_count: int, demand: Demand, on_gpu: bool
) -> dict[str, int]:
    """What taking images adds on each rank."""
    if not (vision := spec.vision):
        return {}
    limits = vision.limits(demand.step_tokens, shard_count, on_gpu)
    plans = 0 if on_gpu else 2 * vision.plan_bytes(limits)
    return {
        "vision": vision.weight_bytes(dtype, on_gpu),
        "encoder_cache": vision.cache_bytes(limits, dtype),
        "scratch": vision.workspace_bytes(dtype, on_gpu) + plans,
    }


def _draft_bytes(draft: ModelSpec, dtype: str, demand: Demand, on_gpu: bool) -> int:
    """A draft model's weights, workspace, KV cache and float32 logits."""
    workspace = _workspace_bytes(draft, dtype, Rank(), demand, on_gpu)
    cache = DraftCacheLayout.of(draft, dtype, demand).nbytes
    logits = 4 * demand.draft_slots * draft.vocab_size
    weights = (draft.weight_bytes if on_gpu else draft.cpu_weight_bytes)(Rank(), dtype)
    return weights + workspace + cache + logits


def _workspace_bytes(spec: ModelSpec, dtype: str, rank: Rank, demand: Demand, on_gpu: bool) -> int:
    item = DTYPE_BYTES[dtype]
    activation = item if on_gpu else 4
    sizes = ElementBytes(item, activation, activation, on_gpu, spec.quantization)
    return spec.workspace_bytes(rank, demand.step_tokens, sizes) + _SPLIT_K_BYTES * on_gpu
