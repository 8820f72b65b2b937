"""The caches of two real models whose kinds differ in size, in bfloat16, for each rank."""

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.spec.cache import Cache, kv_cache
from plimsoll_shard.spec.partition import all_ranks


def _attention(rank, query_heads, kv_heads, head_size, window=0):
    _, own = rank.share_heads(query_heads, kv_heads)
    return kv_cache(len(own), head_size, 2, window)


def _gemma4(layers, query_heads, window_heads, full_heads):
    """A window layer's block is twice a full layer's."""

    def caches(rank):
        windows = 5 * [_attention(rank, query_heads, window_heads, 256, window=1024)]
        return layers // 6 * [*windows, _attention(rank, query_heads, full_heads, 512)]

    return caches


def _qwen35_27b(rank):
    """A delta net has a float32 matrix for each value head, and 3 inputs of its convolution."""
    key_heads, value_heads = len(rank.share(16)), len(rank.share(48))
    convolution = 3 * (2 * key_heads + value_heads) * 128 * 2
    delta_net = Cache(pb.CACHE_KIND_STATE, (*value_heads * [128 * 128 * 4], convolution))
    return 16 * [*3 * [delta_net], _attention(rank, 24, 4, 256)]


REAL_MODELS = {
    "gemma-4-26B-A4B": _gemma4(30, 16, 8, 2),
    "gemma-4-31B": _gemma4(60, 32, 16, 4),
    "Qwen3.5-27B": _qwen35_27b,
}


def caches_by_rank(model, ranks):
    return [REAL_MODELS[model](rank) for rank in all_ranks(ranks)]
