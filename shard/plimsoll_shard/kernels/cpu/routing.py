"""From a router's logits to each token's experts."""

from torch import Tensor

from plimsoll_shard.kernels.cpu.arguments import rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.routing import SoftmaxTopK


class CpuSoftmaxTopK(SoftmaxTopK):
    def __init__(self, kernels: Runtime, normalises: bool) -> None:
        self._library, self._normalises = kernels.library, normalises

    def __call__(self, logits: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
        self._library.softmax_top_k(
            self._normalises, rows(logits), rows(expert_ids), rows(expert_weights)
        )
