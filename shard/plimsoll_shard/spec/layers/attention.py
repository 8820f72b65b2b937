"""Grouped-query attention, split over the ranks by heads."""

from collections.abc import Mapping
from dataclasses import dataclass

from plimsoll_proto.sizes import MIB
from plimsoll_shard.spec.cache import Cache, kv_cache
from plimsoll_shard.spec.layers.base import CostlyInput, LayerSpec
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.partition import Rank, scaled
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.weights import KvScales, Source, Weight, column_parallel, row_parallel
from plimsoll_shard.spec.workspace import Buffer, Element, ElementBytes

# A GPU keeps six float32 tiles of partial results for each SM, of at most 128 by 128. This is for
# an H100, and smaller cards need less.
_GPU_PARTIAL_TILES = 6 * 132


@dataclass(frozen=True, kw_only=True)
class Attention(LayerSpec):
    hidden_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None  # None gives the layer no position embedding
    window: int = 0  # how many tokens a token sees, itself included; 0 is all
    scale: float | None = None  # of the scores; None is head_size ** -0.5
    softcap: float = 0  # scaled scores become softcap * tanh(score / softcap); 0 is off
    # Over each query head and each key head, before the rotation.
    qk_norms: tuple[RmsNorm, RmsNorm] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    name: str = "self_attn"
    fused_qkv: str | None = None  # the name of the checkpoint's fused QKV tensor, if it has one

    @property
    def max_shards(self) -> int:
        return self.query_heads

    @property
    def costly_input(self) -> CostlyInput:
        return CostlyInput.LONG_CONTEXT

    def own_heads(self, rank: Rank) -> tuple[range, range]:
        return rank.share_heads(self.query_heads, self.kv_heads)

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        own_queries, own_kv = (scaled(heads, self.head_size) for heads in self.own_heads(rank))
        queries, kv = self.query_heads * self.head_size, self.kv_heads * self.head_size
        weights: dict[str, Weight] = {}
        for key, first_row, outputs, own in (
            ("q_proj", 0, queries, own_queries),
            ("k_proj", queries, kv, own_kv),
            ("v_proj", queries + kv, kv, own_kv),
        ):
            source = Source(f"{self.name}.{key}")
            if self.fused_qkv:
                source = Source(f"{self.name}.{self.fused_qkv}", first_row, queries + 2 * kv)
            weights[key] = column_parallel(
                source, outputs=outputs, inputs=self.hidden_size, own=own, has_bias=self.qkv_bias
            )
        for key, norm in zip(("q_norm", "k_norm"), self.qk_norms or (), strict=False):
            weights[key] = norm.weights(rank)["weight"]
        weights["o_proj"] = row_parallel(
            f"{self.name}.o_proj",
            outputs=self.hidden_size,
            inputs=queries,
            own=own_queries,
            has_bias=self.output_bias,
        )
        weights["kv_scales"] = KvScales(self.kv_heads, self.own_heads(rank)[1])
        return weights

    def cache(self, rank: Rank, item_bytes: int) -> Cache:
        _, kv_heads = self.own_heads(rank)
        return kv_cache(len(kv_heads), self.head_size, item_bytes, self.window)

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        queries, kv = (len(heads) * self.head_size for heads in self.own_heads(rank))
        return (
            Buffer("qkv", queries + 2 * kv, Element.OUTPUT),
            Buffer("attended", queries, Element.ACTIVATION),
            *([self.rope.buffer] if self.rope else []),
        )

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        """The bytes of split-KV attention's partial results, and of a GPU's rotated queries."""
        queries, kv = (len(heads) * self.head_size for heads in self.own_heads(rank))
        if sizes.on_gpu:
            rotated = step_tokens * queries * sizes.activation
            partial_results = 4 * _GPU_PARTIAL_TILES * 128 * min(self.head_size, 128)
            return max(
                sizes.gpu_linear_scratch(step_tokens, self.hidden_size, queries + 2 * kv),
                rotated + partial_results,
                sizes.gpu_linear_scratch(step_tokens, queries, self.hidden_size),
            )
        permuted = sizes.permuted_input(step_tokens, max(self.hidden_size, queries))
        # On a CPU, a MiB of partial softmaxes and 32 bytes of task list for each row.
        return max(MIB + 32 * step_tokens, permuted)
