"""The gated MLP, split over the ranks by its intermediate channels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.weights import Weight, column_parallel, row_parallel
from plimsoll_shard.spec.workspace import Buffer, Element, ElementBytes

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Mlp(LayerSpec):
    """down(activation(gate(x)) * up(x))"""

    hidden_size: int
    intermediate_size: int
    activation: Activation = "silu"
    has_bias: bool = False
    name: str = "mlp"

    @property
    def max_shards(self) -> int:
        return self.intermediate_size

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        hidden, size, bias = self.hidden_size, self.intermediate_size, self.has_bias
        own = rank.share(size)
        gate, up = (
            column_parallel(f"{self.name}.{x}", outputs=size, inputs=hidden, own=own, has_bias=bias)
            for x in ("gate_proj", "up_proj")
        )
        down = row_parallel(
            f"{self.name}.down_proj", outputs=hidden, inputs=size, own=own, has_bias=bias
        )
        return {"gate_proj": gate, "up_proj": up, "down_proj": down}

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        return (Buffer("gated", len(rank.share(self.intermediate_size)), Element.ACTIVATION),)

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        """A GPU writes out the gate and up projections before it multiplies them."""
        inner = len(rank.share(self.intermediate_size))
        if not sizes.on_gpu:
            return sizes.permuted_input(step_tokens, max(self.hidden_size, inner))
        outputs = 2 * inner
        gate_and_up = step_tokens * outputs * sizes.output
        return gate_and_up + sizes.gpu_linear_scratch(step_tokens, self.hidden_size, outputs)
