"""The layers whose cache is a state: the gated delta net, Mamba-2 and the short convolution.

A state is float32, as the models' makers keep it, whatever the model's dtype and --kv-cache-dtype.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.spec.cache import Cache, convolution_parts, recurrent_parts
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.layers.norm import mean_squares
from plimsoll_shard.spec.partition import Rank, scaled, shifted
from plimsoll_shard.spec.weights import (
    LinearWeight,
    Source,
    VectorWeight,
    Weight,
    column_parallel,
    row_parallel,
    split_fused,
)
from plimsoll_shard.spec.workspace import Buffer, Element, ElementBytes

# A GPU takes a long span through a recurrence so many tokens at a time.
CHUNK_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class LinearAttention(LayerSpec, ABC):
    """What the delta net and Mamba-2 share. It is split over the ranks by heads.

    The input is projected to queries, keys and values, which go through a causal convolution, to an
    output gate, and to a few numbers for each head. A value head keeps a matrix of keys by values
    as its state. Several value heads may share one head of queries and keys.
    """

    name: str
    hidden_size: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    epsilon: float  # of the output's norm
    has_bias: bool = False  # in the input and output projections
    has_convolution_bias: bool = False

    @property
    def max_shards(self) -> int:
        return self.value_heads

    @abstractmethod
    def input_sources(self) -> dict[str, Source]:
        """The projections "query", "key", "value" and "gate", and then those of the numbers."""

    @abstractmethod
    def convolution_order(self) -> tuple[str, ...]:
        """The order of "query", "key" and "value" among the channels of the stored convolution."""

    def own_heads(self, rank: Rank) -> tuple[range, range]:
        """This rank's value heads, and its key heads."""
        return rank.share_heads(self.value_heads, self.key_heads)

    def own_rows(self, rank: Rank) -> dict[str, range]:
        """Of each projection, in the order that they have in the `projected` buffer."""
        value_heads, key_heads = self.own_heads(rank)
        keys, values = scaled(key_heads, self.key_size), scaled(value_heads, self.value_size)
        vectors = {"query": keys, "key": keys, "value": values, "gate": values}
        return {name: vectors.get(name, value_heads) for name in self.input_sources()}

    def channels(self, rank: Rank) -> int:
        """Of this rank's convolution."""
        own = self.own_rows(rank)
        return 2 * len(own["key"]) + len(own["value"])

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        own, whole, name = self.own_rows(rank), self.own_rows(Rank()), self.name
        weights: dict[str, Weight] = {
            key: column_parallel(
                source,
                outputs=len(whole[key]),
                inputs=self.hidden_size,
                own=own[key],
                has_bias=self.has_bias,
            )
            for key, source in self.input_sources().items()
        }
        order = self.convolution_order()
        starts = dict(zip(order, accumulate([0, *(len(whole[x]) for x in order)]), strict=False))
        channels = tuple(shifted(own[x], starts[x]) for x in ("query", "key", "value"))
        weights |= _convolution_weights(
            f"{name}.conv1d", self.channels(Rank()), channels, self.taps, self.has_convolution_bias
        )
        weights |= {key: self.head_weight(rank, key) for key in ("A_log", "dt_bias")}
        weights["out_proj"] = row_parallel(
            f"{name}.out_proj",
            outputs=self.hidden_size,
            inputs=len(whole["value"]),
            own=own["value"],
            has_bias=self.has_bias,
        )
        return weights

    def head_weight(self, rank: Rank, name: str) -> VectorWeight:
        return VectorWeight(f"{self.name}.{name}", self.value_heads, own=self.own_heads(rank)[:1])

    def cache(self, rank: Rank, item_bytes: int) -> Cache:
        heads = recurrent_parts(len(self.own_heads(rank)[0]), self.key_size, self.value_size)
        return Cache(pb.CACHE_KIND_STATE, convolution_parts(self.channels(rank), self.taps) + heads)

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        own = self.own_rows(rank)
        return (
            Buffer("projected", sum(map(len, own.values())), Element.OUTPUT),
            Buffer("convolved", self.channels(rank), Element.OUTPUT),
            Buffer("scanned", len(own["value"]), Element.OUTPUT),
            Buffer("attended", len(own["value"]), Element.ACTIVATION),
        )

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        own, hidden = self.own_rows(rank), self.hidden_size
        projected = sum(map(len, own.values()))
        return sizes.linear_scratch(step_tokens, (hidden, projected), (len(own["value"]), hidden))


@dataclass(frozen=True, kw_only=True)
class DeltaNet(LinearAttention):
    """The gated delta net. Each head's output has an RMS norm, and is then gated."""

    name: str = "linear_attn"
    # Qwen3-Next has two tensors, in which each key head is followed by its value heads.
    is_grouped_by_key_head: bool = False

    def input_sources(self) -> dict[str, Source]:
        """The numbers are the time step ("a" in the checkpoint) and the write strength ("b")."""
        group, name = self.value_heads // self.key_heads, f"{self.name}.in_proj"
        key, value = self.key_size, group * self.value_size
        if self.is_grouped_by_key_head:
            sizes = {"query": key, "key": key, "value": value, "gate": value}
            numbers = split_fused(f"{name}_ba", {"beta": group, "step": group}, self.key_heads)
            vectors = split_fused(f"{name}_qkvz", sizes, self.key_heads)
            return vectors | dict(reversed(numbers.items()))
        keys, values = self.key_heads * key, self.key_heads * value
        return split_fused(f"{name}_qkv", {"query": keys, "key": keys, "value": values}) | {
            "gate": Source(f"{name}_z"),
            "step": Source(f"{name}_a"),
            "beta": Source(f"{name}_b"),
        }

    def convolution_order(self) -> tuple[str, ...]:
        return "query", "key", "value"

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        norm = VectorWeight(f"{self.name}.norm.weight", self.value_size)
        weights = {**super().weights(rank), "norm": norm}
        # These are tiny and their errors add up in the state, so the model's makers keep them too.
        for key in "step", "beta":
            weight = weights[key]
            assert isinstance(weight, LinearWeight)
            weights[key] = replace(weight, is_quantizable=False)
        return weights

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        """A GPU keeps a square float32 matrix for each chunk and head."""
        transforms = 4 * step_tokens * len(self.own_heads(rank)[0]) * CHUNK_TOKENS
        return max(super().scratch_bytes(rank, step_tokens, sizes), transforms * sizes.on_gpu)


@dataclass(frozen=True, kw_only=True)
class Mamba2(LinearAttention):
    """Its C, B and x are the queries, keys and values, and its groups are the key heads.

    The output is gated, and then has an RMS norm over each group.
    """

    step_limits: tuple[float, float] = (0, math.inf)

    def input_sources(self) -> dict[str, Source]:
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        sizes = {"gate": values, "value": values, "key": keys, "query": keys}
        stored = split_fused(f"{self.name}.in_proj", sizes | {"step": self.value_heads})
        return {key: stored[key] for key in ("query", "key", "value", "gate", "step")}

    def convolution_order(self) -> tuple[str, ...]:
        return "value", "key", "query"

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        size, own = self.value_heads * self.value_size, self.own_rows(rank)["value"]
        norm = VectorWeight(f"{self.name}.norm.weight", size, own=(own,))
        return {**super().weights(rank), "norm": norm, "D": self.head_weight(rank, "D")}

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        return *super().workspace(rank), mean_squares(self.key_heads)


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(LayerSpec):
    """out_proj(C * convolution(B * x)), where B, C and x are projections of the input.

    It is split over the ranks by channels.
    """

    hidden_size: int
    taps: int
    has_bias: bool = False
    name: str = "conv"

    @property
    def max_shards(self) -> int:
        return self.hidden_size

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        size, own, bias = self.hidden_size, rank.share(self.hidden_size), self.has_bias
        sources = split_fused(f"{self.name}.in_proj", dict.fromkeys("BCx", size))
        weights: dict[str, Weight] = {
            key: column_parallel(source, outputs=size, inputs=size, own=own, has_bias=bias)
            for key, source in sources.items()
        }
        weights["out_proj"] = row_parallel(
            f"{self.name}.out_proj", outputs=size, inputs=size, own=own, has_bias=bias
        )
        return weights | _convolution_weights(f"{self.name}.conv", size, (own,), self.taps, bias)

    def cache(self, rank: Rank, item_bytes: int) -> Cache:
        channels = len(rank.share(self.hidden_size))
        return Cache(pb.CACHE_KIND_STATE, convolution_parts(channels, self.taps))

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        channels = len(rank.share(self.hidden_size))
        return (
            Buffer("projected", 3 * channels, Element.OUTPUT),
            Buffer("convolved", channels, Element.OUTPUT),
            Buffer("attended", channels, Element.ACTIVATION),
        )

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        channels = len(rank.share(self.hidden_size))
        return sizes.linear_scratch(step_tokens, (self.hidden_size, 3 * channels))


def _convolution_weights(
    name: str, channels: int, own: tuple[range, ...], taps: int, has_bias: bool
) -> dict[str, Weight]:
    weights: dict[str, Weight] = {
        "taps": VectorWeight(f"{name}.weight", channels, own=own, item_shape=(1, taps))
    }
    if has_bias:
        weights["taps_bias"] = VectorWeight(f"{name}.bias", channels, own=own)
    return weights
