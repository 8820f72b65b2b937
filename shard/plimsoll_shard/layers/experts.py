"""A mixture of experts."""

from torch import Tensor

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.kernels.linear import Linear
from plimsoll_shard.kernels.routing import SoftmaxTopK
from plimsoll_shard.layers.base import Layer, Resources
from plimsoll_shard.spec.layers.experts import Experts


class ExpertsLayer(Layer, spec=Experts):
    def __init__(self, spec: Experts, resources: Resources) -> None:
        experts = [_load_expert(resources, index) for index in range(spec.experts)]
        build = resources.kernels.build
        self.router = build(Linear, resources.matrix("router"))
        self.route = build(SoftmaxTopK, spec.routing.normalises)
        self.experts = build(FusedExperts, experts, spec.activation, spec.routing.per_token)
        self.logits = resources.buffer("router_logits")
        self.ids, self.weights = resources.buffer("expert_ids"), resources.buffer("expert_weights")

    def __call__(self, x: Tensor, batch: Batch, cache: PagedCache | None, out: Tensor) -> None:
        self.router(x, self.logits.tensor)
        self.route(self.logits.tensor, self.ids.tensor, self.weights.tensor)
        self.experts(x, self.ids.tensor, self.weights.tensor, out)


def _load_expert(resources: Resources, index: int) -> Expert:
    return Expert(
        *(resources.matrix(name, index) for name in ("gate_proj", "up_proj", "down_proj"))
    )
