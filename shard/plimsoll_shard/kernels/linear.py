"""Linear layers, plain and gated."""

from torch import Tensor

from plimsoll_shard.kernels.activation import ACTIVATIONS
from plimsoll_shard.kernels.matmul import load_matmul
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import Matrix, fuse


class Linear(Operation):
    name = "linear"

    def __init__(self, kernels: Kernels, *matrices: Matrix) -> None:
        """The outputs of several matrices follow each other. Their formats may differ."""
        self._matmuls = [load_matmul(kernels, matrix) for matrix in fuse(matrices)]

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """`x` has the activation dtype, and `out` the output dtype."""
        parts = out.split([matmul.outputs for matmul in self._matmuls], dim=1)
        for matmul, part in zip(self._matmuls, parts, strict=True):
            part.copy_(matmul(x))


class GatedLinear(Operation):
    """activation(gate(x)) * up(x)"""

    name = "gated linear"

    def __init__(self, kernels: Kernels, gate: Matrix, up: Matrix, activation: Activation) -> None:
        self._gate, self._up = load_matmul(kernels, gate), load_matmul(kernels, up)
        self._activation = ACTIVATIONS[activation]

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """Both have the activation dtype."""
        out.copy_(self._activation(self._gate(x)).mul_(self._up(x)))
