"""From the settings and the model to the dtype and the limits that the shards are given."""

from plimsoll_launcher.settings import Settings, flag
from plimsoll_proto.errors import StartError
from plimsoll_shard.config import Demand
from plimsoll_shard.spec.model import ModelSpec

# A context that has to shrink below this is of no use to anyone.
_SHORTEST_CONTEXT = 256
# The largest batch that a draft model drafts for. Larger ones gain less and less, as verifying the
# drafts becomes compute-bound, and each sequence takes a slot of the draft model's KV cache.
_CPU_DRAFT_SLOTS, _GPU_DRAFT_SLOTS = 8, 16


def resolve_dtype(settings: Settings, model: ModelSpec, has_bfloat16: bool = True) -> str:
    dtype = model_dtype(settings, model, has_bfloat16)
    if settings.kv_cache_dtype not in ("auto", dtype) and not model.options.kv_cache_dtype:
        raise StartError(
            f"--kv-cache-dtype is {settings.kv_cache_dtype}, but the model runs in {dtype}. The "
            "cache has either the model's type or 8 bits: use auto or fp8, or set --dtype too."
        )
    return dtype


def model_dtype(settings: Settings, model: ModelSpec, has_bfloat16: bool) -> str:
    """The checkpoint's own type, unless the device lacks it or the model overflows it."""
    if settings.dtype == "float16" and model.overflows_float16:
        raise StartError(
            f"--dtype is float16, which {model.model_type} models overflow. "
            f"Use --dtype {'bfloat16' if has_bfloat16 else 'float32'}, or leave the flag out."
        )
    if settings.dtype != "auto":
        return settings.dtype
    if model.dtype not in ("bfloat16", "float16"):
        return "float32"
    works = {"bfloat16": has_bfloat16, "float16": not model.overflows_float16}
    return next((name for name in (model.dtype, *works) if works[name]), "float32")


def resolve_demand(settings: Settings, model: ModelSpec, on_gpu: bool) -> Demand:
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
    batch_size = min(settings.max_batch_size, settings.max_batch_prefill_tokens)
    draft_slots = _GPU_DRAFT_SLOTS if on_gpu else _CPU_DRAFT_SLOTS
    return Demand(
        step_tokens=settings.max_batch_prefill_tokens,
        batch_size=batch_size,
        longest_context=longest,
        shortest_context=settings.max_total_tokens or shortest,
        max_pool_tokens=pool,
        swap_bytes=settings.swap_space,
        draft_tokens=settings.draft_tokens,
        draft_slots=min(batch_size, draft_slots) if settings.draft_model_id else 0,
    )
