"""From settings and `config.json` to the limits to ask for, and an estimate of their memory.

The estimate stops a hopeless start before the weights are downloaded, and answers `plimsoll plan`.
What a server promises comes from warmup's measurements alone.
"""

from plimsoll_launcher.settings import Settings, flag
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import GIB, MIB
from plimsoll_router import memory
from plimsoll_shard.config import Demand
from plimsoll_shard.memory.budget import Budget
from plimsoll_shard.spec.fallback import FallbackSpec
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.partition import all_ranks
from plimsoll_shard.spec.workspace import DTYPE_BYTES, LOGIT_ROWS, ElementBytes

# A context that has to shrink below this is of no use to anyone.
_SHORTEST_CONTEXT = 256

# Their activations pass float16's largest value, 65,504. vLLM bars the same model types.
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")

# Measured with the CPU build of torch: each shard's own memory, and the libraries they share.
_SHARD_BYTES = 160 * MIB
_LIBRARY_BYTES = 85 * MIB
_STEP_BYTES = 12 * MIB
# transformers' code, and how many results of one size its layers hold at a time.
_FALLBACK_BYTES = 200 * MIB
_FALLBACK_COPIES = 4
# The launcher, the front end and the router, and then the front end's tokenizer.
_ROUTER_BYTES = 106 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 700
_GRAMMAR_PROCESS_BYTES = 8 * MIB
_GRAMMAR_BYTES_PER_TOKEN = 700
# Typical figures for a GPU, not measured ones.
_CUDA_CONTEXT_BYTES = 600 * MIB
_CUDA_GRAPH_BYTES = GIB // 2
_NCCL_BYTES = GIB // 2


def resolve_dtype(settings: Settings, model: ModelSpec, has_bfloat16: bool = True) -> str:
    """The checkpoint's own type, unless the device lacks it or the model overflows it."""
    overflows = model.model_type in _OVERFLOW_FLOAT16
    if settings.dtype == "float16" and overflows:
        raise StartError(
            f"--dtype is float16, which {model.model_type} models overflow. "
            f"Use --dtype {'bfloat16' if has_bfloat16 else 'float32'}, or leave the flag out."
        )
    if settings.dtype != "auto":
        return settings.dtype
    if model.dtype not in ("bfloat16", "float16"):
        return "float32"
    works = {"bfloat16": has_bfloat16, "float16": not overflows}
    return next((name for name in (model.dtype, *works) if works[name]), "float32")


def resolve_demand(settings: Settings, model: ModelSpec) -> Demand:
    """What the user set has to hold. What the user left unset may shrink to fit."""
    for name, room in ("max_total_tokens", 0), ("max_input_tokens", 1), ("max_input_length", 1):
        if (value := getattr(settings, name) or 0) + room > model.max_positions:
            raise StartError(
                f"{flag(name)} is {value}, but the model has {model.max_positions} positions. "
                f"Use {flag(name)} {model.max_positions - room} or less."
            )
    pool = settings.max_batch_total_tokens
    longest = settings.max_total_tokens or min(model.max_positions, pool or model.max_positions)
    shortest = min(longest, _SHORTEST_CONTEXT)
    if settings.longest_input:
        shortest = settings.longest_input + 1
    return Demand(
        step_tokens=settings.max_batch_prefill_tokens,
        batch_size=min(settings.max_batch_size, settings.max_batch_prefill_tokens),
        longest_context=longest,
        shortest_context=settings.max_total_tokens or shortest,
        max_pool_tokens=pool,
        swap_bytes=settings.swap_space,
        draft_tokens=settings.speculate,
    )


def estimate(
    settings: Settings,
    model: ModelSpec,
    dtype: str,
    shard_count: int,
    limit: MemoryLimit,
    on_gpu: bool,
) -> Budget:
    """On CPUs, of all processes together. On GPUs, of the fullest one."""
    demand, item = resolve_demand(settings, model), DTYPE_BYTES[dtype]
    model.require_shard_count(shard_count)
    ranks, combine = all_ranks(shard_count), max if on_gpu else sum
    sizes = ElementBytes(item, item, item) if on_gpu else ElementBytes(item, 4, 4)
    block = combine(layout.page_bytes for layout in model.page_layouts(shard_count, dtype))
    logits = 4 * LOGIT_ROWS * model.vocab_size * 2
    terms = {
        "weights": combine(model.weight_bytes(own, dtype) for own in ranks),
        "scratch": logits
        + combine(
            _STEP_BYTES + model.workspace_bytes(own, demand.step_tokens, sizes) for own in ranks
        ),
    }
    if on_gpu:
        terms["graphs"] = _CUDA_GRAPH_BYTES
        terms["collectives"] = _NCCL_BYTES if shard_count > 1 else 0
        terms["runtime"] = _CUDA_CONTEXT_BYTES
        return Budget(limit, terms, block)
    terms["runtime"] = _LIBRARY_BYTES + shard_count * _SHARD_BYTES
    if isinstance(model, FallbackSpec):
        terms["runtime"] += _FALLBACK_BYTES
    terms["router"] = _ROUTER_BYTES + model.vocab_size * _TOKENIZER_BYTES_PER_TOKEN
    terms["requests"] = memory.request_bytes(settings.caps, demand.longest_context)
    if not settings.disable_grammar_support:
        terms["router"] += _GRAMMAR_PROCESS_BYTES + model.vocab_size * _GRAMMAR_BYTES_PER_TOKEN
        terms["requests"] += memory.grammar_bytes(model.vocab_size, demand.batch_size)
    terms["swap"] = demand.swap_bytes
    return Budget(limit, terms, block + memory.ROUTER_BYTES_PER_PAGE)


def refuse_if_hopeless(budget: Budget, demand: Demand) -> None:
    """Leave close calls to warmup, which measures.

    That is safe: until a server is ready, what it sets aside for requests is not in use, and a GPU
    that runs out says so.
    """
    terms = budget.terms
    if "requests" in terms:
        doubt = terms["requests"] // 2
    else:
        doubt = terms["graphs"] + terms["collectives"] + terms["runtime"]
    if sum(budget.with_pool(0).values()) - doubt > budget.limit.bytes:
        budget.require(demand.shortest_context, 0)
