"""The experts of a mixture, applied to tokens that have been routed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plimsoll_shard.kernels.activation import activate
from plimsoll_shard.kernels.matmul import load_matmul
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import Matrix

# An expert takes this many tokens at a time, so that the routing has little effect on memory.
_ROWS = 128


class Expert(NamedTuple):
    """down(activation(gate(x)) * up(x)), or without `up` down(activation(gate(x)))"""

    gate: Matrix
    up: Matrix | None
    down: Matrix


class FusedExperts(Operation):
    name = "experts"
    is_capturable = False

    def __init__(
        self, kernels: Kernels, experts: Sequence[Expert], activation: Activation, per_token: int
    ) -> None:
        self._experts = [
            (
                load_matmul(kernels, gate),
                up and load_matmul(kernels, up),
                load_matmul(kernels, down),
            )
            for gate, up, down in experts
        ]
        self._activation = activation

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, out: Tensor) -> None:
        """Each row of `out` is the weighted sum over the `per_token` experts that its row names.

        `x` has the activation dtype, and `out` the output dtype.
        """
        total = torch.zeros_like(out, dtype=torch.float32)
        for index in expert_ids.unique().tolist():
            gate, up, down = self._experts[index]
            for choices in (expert_ids == index).nonzero().split(_ROWS):
                rows, turns = choices.T
                result = down(activate(self._activation, gate(x[rows]), up and up(x[rows])))
                total[rows] += result * expert_weights[rows, turns, None]
        out.copy_(total)
