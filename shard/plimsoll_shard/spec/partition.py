"""Which heads, channels and tokens each rank owns. Importing this does not load torch."""

from dataclasses import dataclass

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.model import ModelSpec


@dataclass(frozen=True)
class Partition:
    query_heads: range
    kv_heads: range
    intermediate: range
    expert_intermediate: range  # of every expert
    vocabulary: range


def share(items: range, parts: int, index: int) -> range:
    """One of `parts` consecutive runs. The first ones are longer by one where it is uneven."""
    size, extra = divmod(len(items), parts)
    start = index * size + min(index, extra)
    return items[start : start + size + (index < extra)]


def max_shards(model: ModelSpec) -> int:
    if model.fallback:
        return 1
    widths = [model.mixture.intermediate_size] if model.mixture else []
    return min(model.query_heads, model.intermediate_size, model.vocab_size, *widths)


def partition(model: ModelSpec, shard_count: int, rank: int) -> Partition:
    if model.fallback and shard_count > 1:
        raise StartError(
            f"{model.model_type} models run through transformers, on one shard. Use --num-shard 1."
        )
    if shard_count > max_shards(model):
        raise StartError(
            f"--num-shard is {shard_count}, but a model with {model.query_heads} attention heads "
            f"runs on at most {max_shards(model)} shards."
        )
    group = model.query_heads // model.kv_heads
    if shard_count <= model.kv_heads:
        kv_heads = share(range(model.kv_heads), shard_count, rank)
        query_heads = range(kv_heads.start * group, kv_heads.stop * group)
    else:
        # Several ranks hold a copy of each KV head, and divide its query heads.
        teams = [share(range(shard_count), model.kv_heads, i) for i in range(model.kv_heads)]
        head, team = next((i, team) for i, team in enumerate(teams) if rank in team)
        kv_heads = range(head, head + 1)
        query_heads = share(range(head * group, (head + 1) * group), len(team), team.index(rank))
    expert_size = model.mixture.intermediate_size if model.mixture else 0
    return Partition(
        query_heads=query_heads,
        kv_heads=kv_heads,
        intermediate=share(range(model.intermediate_size), shard_count, rank),
        expert_intermediate=share(range(expert_size), shard_count, rank),
        vocabulary=share(range(model.vocab_size), shard_count, rank),
    )
