"""RMS norm."""

from collections.abc import Mapping
from dataclasses import dataclass

from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.weights import VectorWeight, Weight


@dataclass(frozen=True)
class RmsNorm(LayerSpec):
    name: str
    size: int
    epsilon: float
    # Added to the weights as they load. It is 1 for Gemma, which multiplies by 1 + weight.
    offset: float = 0

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        return {"weight": VectorWeight(f"{self.name}.weight", self.size, self.offset)}
