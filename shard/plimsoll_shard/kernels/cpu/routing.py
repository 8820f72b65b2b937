"""From a router's logits to each token's experts."""

from torch import Tensor

from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.arguments import address, rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.routing import TopK
from plimsoll_shard.spec.layers.experts import Routing


class CpuTopK(TopK):
    def __init__(
        self,
        kernels: Runtime,
        routing: Routing,
        score_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> None:
        super().__init__(kernels, routing, score_bias, expert_scales)
        self._library = kernels.library
        self._settings = _kernels.Routing(
            routing.per_token,
            routing.normalises,
            routing.scoring == "sigmoid",
            routing.groups,
            routing.top_groups,
            routing.scale,
            address(self._score_bias),
            address(self._expert_scales),
        )

    def __call__(self, logits: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
        self._library.top_k(self._settings, rows(logits), rows(expert_ids), rows(expert_weights))
