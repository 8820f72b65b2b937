"""Grouped-query attention."""

from torch import Tensor

from plimsoll_shard.kernels.attention import HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.linear import Linear
from plimsoll_shard.layers.base import Layer, Resources
from plimsoll_shard.spec.layers.attention import Attention


class AttentionLayer(Layer, spec=Attention):
    def __init__(self, spec: Attention, resources: Resources) -> None:
        build, (queries, kv) = resources.kernels.build, spec.own_heads(resources.rank)
        scale = spec.scale or spec.head_size**-0.5
        heads = Heads(len(queries), len(kv), spec.head_size, scale, spec.window, spec.softcap)
        norms = spec.qk_norms and HeadNorms(
            resources.vector("q_norm"), resources.vector("k_norm"), spec.qk_norms[0].epsilon
        )
        self.qkv_proj = build(Linear, *map(resources.matrix, ("q_proj", "k_proj", "v_proj")))
        self.attention = build(PagedAttention, heads, norms, resources.fp8_cache("kv_scales"))
        self.o_proj = build(Linear, resources.matrix("o_proj"))
        self.rotation = resources.rotations.of(spec.rope) if spec.rope else None
        self.qkv, self.attended = resources.buffer("qkv"), resources.buffer("attended")

    def __call__(self, x: Tensor, batch: Batch, cache: PagedCache | None, out: Tensor) -> None:
        assert cache is not None
        qkv, attended = self.qkv.tensor, self.attended.tensor
        self.qkv_proj(x, qkv)
        rotation = self.rotation.tensor if self.rotation else None
        self.attention(qkv, rotation, batch, cache, attended)
        self.o_proj(attended, out)
