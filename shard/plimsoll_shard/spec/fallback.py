"""A model of no family here: transformers runs it, with Plimsoll's attention and KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.cache import Cache, kv_cache
from plimsoll_shard.spec.layers.base import CostlyInput, LayerSpec
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.workspace import DTYPE_BYTES, Buffer, Element, ElementBytes

# How many results of one size transformers' layers hold at a time.
_COPIES = 4


@dataclass(frozen=True, kw_only=True)
class FallbackLayer(LayerSpec):
    """What one of transformers' layers asks of attention, and how wide it is."""

    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    softcap: float = 0

    @property
    def max_shards(self) -> int:
        return 1

    @property
    def costly_input(self) -> CostlyInput:
        return CostlyInput.LONG_CONTEXT | CostlyInput.REPEATED_TOKEN  # it may have experts

    def cache(self, rank: Rank, item_bytes: int) -> Cache:
        return kv_cache(self.kv_heads, self.head_size, item_bytes, self.window)

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        return (
            Buffer("qkv", (self.query_heads + 2 * self.kv_heads) * self.head_size, Element.OUTPUT),
            Buffer("attended", self.query_heads * self.head_size, Element.ACTIVATION),
        )

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        width = self.hidden_size + self.query_heads * self.head_size + self.intermediate_size
        return _COPIES * step_tokens * width * sizes.weight


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(ModelSpec):
    layers: tuple[FallbackLayer, ...]
    parameters: int

    def all_layers(self) -> Sequence[LayerSpec]:
        return self.layers

    def weight_bytes(self, rank: Rank, dtype: str) -> int:
        return self.parameters * DTYPE_BYTES[dtype]

    def require_shard_count(self, shard_count: int) -> None:
        if shard_count > 1:
            raise StartError(
                f"{self.model_type} models run through transformers, on one shard. "
                "Use --num-shard 1."
            )
