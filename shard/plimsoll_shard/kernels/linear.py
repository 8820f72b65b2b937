"""Linear layers, plain, gated and for each head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plimsoll_shard.kernels.activation import activate
from plimsoll_shard.kernels.matmul import DenseMatmul, load_matmul
from plimsoll_shard.kernels.operation import Kernels, Operation
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix, fuse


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


class Float32Linear(Operation):
    """Its weights, input and output are float32, whatever the model's dtype. It has no bias."""

    name = "float32 linear"

    def __init__(self, kernels: Kernels, matrix: FloatMatrix) -> None:
        assert matrix.bias is None
        self._weight = matrix.read(0, matrix.rows).to(kernels.device, torch.float32)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        torch.mm(x, self._weight.T, out=out)


class GatedLinear(Operation):
    """activation(gate(x)) * up(x), or without `up` activation(gate(x))"""

    name = "gated linear"

    def __init__(
        self, kernels: Kernels, gate: Matrix, up: Matrix | None, activation: Activation
    ) -> None:
        self._gate, self._up = load_matmul(kernels, gate), load_matmul(kernels, up) if up else None
        self._activation = activation

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """Both have the activation dtype."""
        out.copy_(activate(self._activation, self._gate(x), self._up(x) if self._up else None))


class HeadwiseLinear(Operation):
    """Each head has a matrix of its own. Its first `copied` channels pass through unchanged."""

    name = "headwise linear"

    def __init__(self, kernels: Kernels, matrices: Sequence[FloatMatrix], copied: int = 0) -> None:
        shape = len(matrices), matrices[0].rows, matrices[0].columns
        self._weights = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        for weight, matrix in zip(self._weights, matrices, strict=True):
            weight.copy_(DenseMatmul(kernels, matrix).weight)
        self._copied = copied

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """`x` has the activation dtype, and `out` the output dtype."""
        weights, copied = self._weights, self._copied
        x, out = (each.unflatten(1, (len(weights), -1)).transpose(0, 1) for each in (x, out))
        out[:, :, :copied] = x[:, :, :copied]
        out[:, :, copied:] = x[:, :, copied:].to(weights.dtype) @ weights.mT
