"""Linear layers, plain, gated and for each head."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from plimsoll_shard.kernels.cuda.elementwise import activate_projection
from plimsoll_shard.kernels.cuda.projection import Projection
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.linear import Float32Linear, GatedLinear, HeadwiseLinear, Linear
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels


class CudaLinear(Linear):
    def __init__(self, kernels: "CudaKernels", *matrices: Matrix) -> None:
        self._linear = Projection(kernels, Scratch(kernels.scratch), [matrices], kernels.max_rows)
        self.rounds_inputs = self._linear.rounds_inputs

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._linear(x, out)


class CudaGatedLinear(GatedLinear):
    def __init__(
        self, kernels: "CudaKernels", gate: Matrix, up: Matrix | None, activation: Activation
    ) -> None:
        self._activation, scratch = activation, Scratch(kernels.scratch)
        self._gate_up = Projection(
            kernels, scratch, [[gate, up] if up else [gate]], kernels.max_rows
        )
        self.rounds_inputs = self._gate_up.rounds_inputs
        self._both = scratch.reserve(kernels.max_rows * self._gate_up.outputs, kernels.dtype)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        both = self._both.view(len(x), self._gate_up.outputs)
        activate_projection(self._activation, self._gate_up.result(x, both), out)


class CudaFloat32Linear(Float32Linear):
    def __init__(self, kernels: "CudaKernels", matrix: FloatMatrix) -> None:
        super().__init__(kernels, matrix)
        self._cublas = kernels.cublas

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._cublas(x, self._weight, None, out)


class CudaHeadwiseLinear(HeadwiseLinear):
    def __init__(
        self, kernels: "CudaKernels", matrices: Sequence[FloatMatrix], copied: int = 0
    ) -> None:
        super().__init__(kernels, matrices, copied)
        self._cublas = kernels.cublas

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """cuBLAS takes the heads where they lie, as a strided batch."""
        weights, copied = self._weights, self._copied
        x, out = (each.unflatten(1, (len(weights), -1)).transpose(0, 1) for each in (x, out))
        if copied:
            out[:, :, :copied] = x[:, :, :copied]
        self._cublas(x[:, :, copied:], weights, None, out[:, :, copied:])
