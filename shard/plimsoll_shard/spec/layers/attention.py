"""Grouped-query attention, split over the ranks by heads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from plimsoll_proto.sizes import MIB
from plimsoll_shard.spec.cache import Cache, kv_cache
from plimsoll_shard.spec.layers.base import CostlyInput, LayerSpec
from plimsoll_shard.spec.layers.norm import RmsNorm, mean_squares
from plimsoll_shard.spec.partition import Rank, scaled
from plimsoll_shard.spec.rope import Rope
from plimsoll_shard.spec.weights import (
    KvScales,
    Source,
    VectorWeight,
    Weight,
    column_parallel,
    row_parallel,
    split_fused,
)
from plimsoll_shard.spec.workspace import Buffer, Element, ElementBytes

# A GPU keeps six float32 tiles of partial results for each SM, of at most 64 by 256. This is for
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
    norms_span_heads: bool = False  # those norms are over all query heads and all key heads instead
    normalises_values: bool = False  # like the keys, but with no weight
    values_are_keys: bool = False  # one projection gives both, before their norms and the rotation
    # If set, it has no keys or values of its own, and attends to those of this decoder layer.
    kv_source: int | None = None
    # Each head has a learned score that takes part in the softmax, and has no value.
    has_sinks: bool = False
    # The result is multiplied by sigmoid(gate). In `q_proj`, each head is followed by its gate.
    has_output_gate: bool = False
    # (beta, period): queries are multiplied by 1 + beta * ln(1 + position // period).
    query_scaling: tuple[float, int] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    name: str = "self_attn"
    output_name: str = "o_proj"
    fused_qkv: str | None = None  # the name of the checkpoint's fused QKV tensor, if it has one

    @property
    def max_shards(self) -> int:
        return self.query_heads

    @property
    def costly_input(self) -> CostlyInput:
        return CostlyInput.LONG_CONTEXT

    @property
    def cache_source(self) -> int | None:
        return self.kv_source

    @property
    def kv_projections(self) -> int:
        return 0 if self.kv_source is not None else 1 if self.values_are_keys else 2

    def own_heads(self, rank: Rank) -> tuple[range, range]:
        return rank.share_heads(self.query_heads, self.kv_heads)

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        own_queries, own_kv = (scaled(heads, self.head_size) for heads in self.own_heads(rank))
        queries, kv = self.query_heads * self.head_size, self.kv_heads * self.head_size
        weights: dict[str, Weight] = {}
        for key, source in self.input_sources().items():
            outputs, own = (kv, own_kv) if key in ("k_proj", "v_proj") else (queries, own_queries)
            weights[key] = column_parallel(
                source, outputs=outputs, inputs=self.hidden_size, own=own, has_bias=self.qkv_bias
            )
        shares = {"q_norm": own_queries} | ({"k_norm": own_kv} if self.kv_projections else {})
        for (key, own), norm in zip(shares.items(), self.qk_norms or (), strict=False):
            weights[key] = replace(norm.weight, own=(own,) if self.norms_span_heads else ())
        if self.has_sinks:
            own_heads = self.own_heads(rank)[:1]
            weights["sinks"] = VectorWeight(f"{self.name}.sinks", self.query_heads, own=own_heads)
        weights["o_proj"] = row_parallel(
            f"{self.name}.{self.output_name}",
            outputs=self.hidden_size,
            inputs=queries,
            own=own_queries,
            has_bias=self.output_bias,
        )
        weights["kv_scales"] = KvScales(self.kv_heads, self.own_heads(rank)[1])
        return weights

    def input_sources(self) -> dict[str, Source]:
        """The projections of the layer's input, in the order that they have in the `qkv` buffer."""
        size, keys = self.head_size, ("q_proj", "k_proj", "v_proj")[: 1 + self.kv_projections]
        queries, kv = self.query_heads * size, self.kv_heads * size
        if self.fused_qkv:
            sizes = dict(zip(keys, (queries, kv, kv), strict=True))
            return split_fused(f"{self.name}.{self.fused_qkv}", sizes)
        sources = {key: Source(f"{self.name}.{key}") for key in keys}
        if self.has_output_gate:
            sizes = {"q_proj": size, "gate": size}
            sources |= split_fused(f"{self.name}.q_proj", sizes, self.query_heads)
        return sources

    def cache(self, rank: Rank, item_bytes: int) -> Cache | None:
        if self.kv_source is not None:
            return None
        _, kv_heads = self.own_heads(rank)
        return kv_cache(len(kv_heads), self.head_size, item_bytes, self.window)

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        queries, projected = self._widths(rank)
        return (
            Buffer("qkv", projected, Element.OUTPUT),
            Buffer("attended", queries, Element.ACTIVATION),
            *([self.rope.buffer] if self.rope else []),
            *([mean_squares(2)] if self.norms_span_heads else []),
        )

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        queries, projected = self._widths(rank)
        shapes = (self.hidden_size, projected), (queries, self.hidden_size)
        attention = attention_scratch(step_tokens, queries, self.head_size, sizes)
        return max(attention, sizes.linear_scratch(step_tokens, *shapes))

    def for_probe(self) -> "Attention":
        """The probe has each distinct layer once, so the source of the keys may not be there.

        With random weights, a large scale would magnify the rounding of the queries.
        """
        return replace(self, kv_source=None, scale=None)

    def _widths(self, rank: Rank) -> tuple[int, int]:
        """Of this rank's queries, and of all that it projects from the input."""
        queries, kv = (len(heads) * self.head_size for heads in self.own_heads(rank))
        return queries, queries * (1 + self.has_output_gate) + kv * self.kv_projections


def attention_scratch(step_tokens: int, queries: int, head_size: int, sizes: ElementBytes) -> int:
    """The bytes of split-KV attention's partial results, and of a GPU's rotated queries."""
    if sizes.on_gpu:
        rotated = step_tokens * queries * sizes.activation
        return rotated + 4 * _GPU_PARTIAL_TILES * 64 * min(head_size, 256)
    # On a CPU, a MiB of partial softmaxes and 32 bytes of task list for each row.
    return MIB + 32 * step_tokens
