"""The MLP."""

from torch import Tensor

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.layers.base import Layer, Resources
from plimsoll_shard.spec.layers.mlp import Mlp


class MlpLayer(Layer, spec=Mlp):
    def __init__(self, spec: Mlp, resources: Resources) -> None:
        gate, up = resources.matrix("gate_proj"), resources.optional_matrix("up_proj")
        self.gate_up_proj = resources.kernels.build(GatedLinear, gate, up, spec.activation)
        self.down_proj = resources.kernels.build(Linear, resources.matrix("down_proj"))
        self.gated = resources.buffer("gated")

    def __call__(self, x: Tensor, batch: Batch, cache: PagedCache | None, out: Tensor) -> None:
        self.gate_up_proj(x, self.gated.tensor)
        self.down_proj(self.gated.tensor, out)
