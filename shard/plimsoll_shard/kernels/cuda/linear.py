"""Linear layers, plain and gated."""

from typing import TYPE_CHECKING

from torch import Tensor

from plimsoll_shard.kernels.cuda.activation import ActivationAndMul
from plimsoll_shard.kernels.cuda.projection import Projection
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import Matrix

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels


class CudaLinear(Linear):
    def __init__(self, kernels: "CudaKernels", *matrices: Matrix) -> None:
        self._linear = Projection(kernels, Scratch(kernels.scratch), [matrices], kernels.max_rows)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._linear(x, out)


class CudaGatedLinear(GatedLinear):
    def __init__(
        self, kernels: "CudaKernels", gate: Matrix, up: Matrix, activation: Activation
    ) -> None:
        self._activation_and_mul = ActivationAndMul(activation)
        scratch = Scratch(kernels.scratch)
        self._gate_up = Projection(kernels, scratch, [[gate, up]], kernels.max_rows)
        self._both = scratch.reserve(kernels.max_rows * self._gate_up.outputs, kernels.dtype)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        both = self._both.view(len(x), self._gate_up.outputs)
        self._gate_up(x, both)
        self._activation_and_mul(both, out)
