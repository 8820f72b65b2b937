"""RMS norm."""

from collections.abc import Mapping
from dataclasses import dataclass

from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.weights import VectorWeight, Weight
from plimsoll_shard.spec.workspace import Buffer, Element


@dataclass(frozen=True)
class RmsNorm(LayerSpec):
    name: str
    size: int
    epsilon: float
    # Added to the weights as they load. It is 1 for Gemma, which multiplies by 1 + weight.
    offset: float = 0
    gain: float = 1  # multiplies the result
    parameter: str = "weight"

    @property
    def weight(self) -> VectorWeight:
        return VectorWeight(f"{self.name}.{self.parameter}", self.size, self.offset)

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        return {"weight": self.weight}


def mean_squares(columns: int) -> Buffer:
    """What the ranks all-reduce for RMS norms over channels that are split among them."""
    return Buffer("mean_squares", columns, Element.FLOAT32)
