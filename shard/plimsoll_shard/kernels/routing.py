"""From a router's logits to each token's experts."""

from torch import Tensor

from plimsoll_shard.kernels.operation import Kernels, Operation


class SoftmaxTopK(Operation):
    name = "softmax routing"

    def __init__(self, kernels: Kernels, normalises: bool) -> None:
        self._normalises = normalises

    def __call__(self, logits: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
        """Fill each row of the last two with the likeliest experts, best first.

        Ties go to the lower id. A row's ids are distinct and valid even if its logits are NaN.
        """
        ranked = logits.float().softmax(dim=1).sort(descending=True, stable=True)
        weights, ids = (part[:, : expert_ids.shape[1]] for part in ranked)
        expert_ids.copy_(ids)
        expert_weights.copy_(
            weights / weights.sum(1, keepdim=True) if self._normalises else weights
        )
