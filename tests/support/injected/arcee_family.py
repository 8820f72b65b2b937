"""A family that Plimsoll lacks, with a layer that it lacks: Arcee's MLP is down(relu(up(x))²)."""

from dataclasses import dataclass
from typing import Annotated

from plimsoll_shard.kernels.linear import Linear
from plimsoll_shard.layers.base import Layer
from plimsoll_shard.spec.decoder import Residual
from plimsoll_shard.spec.family import Family
from plimsoll_shard.spec.layers.attention import Attention
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.schema import only
from plimsoll_shard.spec.weights import column_parallel, row_parallel
from plimsoll_shard.spec.workspace import Buffer, Element


@dataclass(frozen=True)
class UngatedMlp(LayerSpec):
    hidden: int
    size: int

    def weights(self, rank):
        hidden, size, own = self.hidden, self.size, rank.share(self.size)
        return {
            "up": column_parallel("mlp.up_proj", outputs=size, inputs=hidden, own=own),
            "down": row_parallel("mlp.down_proj", outputs=hidden, inputs=size, own=own),
        }

    def workspace(self, rank):
        width = len(rank.share(self.size))
        return Buffer("up", width, Element.OUTPUT), Buffer("squared", width, Element.ACTIVATION)


class UngatedMlpLayer(Layer, spec=UngatedMlp):
    def __init__(self, spec, resources):
        self.up_proj = resources.kernels.build(Linear, resources.matrix("up"))
        self.down_proj = resources.kernels.build(Linear, resources.matrix("down"))
        self.up, self.squared = resources.buffer("up"), resources.buffer("squared")

    def __call__(self, x, batch, cache, out):
        self.up_proj(x, self.up.tensor)
        self.squared.tensor.copy_(self.up.tensor.relu_().square_())
        self.down_proj(self.squared.tensor, out)


class Arcee(Family, model_type="arcee"):
    classes = ("ArceeForCausalLM",)
    hidden_act: Annotated[str, only("relu2")] = "relu2"

    def layer(self, index, rope):
        mlp = UngatedMlp(self.hidden_size, self.intermediate_size)
        return (
            Residual(self.norm("input_layernorm"), Attention(**self.heads, rope=rope)),
            Residual(self.norm("post_attention_layernorm"), mlp),
        )
