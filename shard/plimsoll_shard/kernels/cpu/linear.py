"""Linear layers on packed weights, dense or quantized."""

from collections.abc import Sequence

from torch import Tensor

from plimsoll_shard.kernels.cpu._kernels import Epilogue, HeadMatrices
from plimsoll_shard.kernels.cpu.arguments import rows
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.linear import Float32Linear, GatedLinear, HeadwiseLinear, Linear
from plimsoll_shard.kernels.operation import NoKernelError
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix, can_fuse, fuse


class CpuLinear(Linear):
    def __init__(self, kernels: Runtime, *matrices: Matrix) -> None:
        self._library = kernels.library
        self._parts = [kernels.pack(matrix) for matrix in fuse(matrices)]

    def __call__(self, x: Tensor, out: Tensor) -> None:
        inputs, outputs, first = rows(x), rows(out), 0
        for part in self._parts:
            self._library.linear(
                part.matrix, Epilogue.store, inputs, outputs.columns(first, part.outputs)
            )
            first += part.outputs


class CpuFloat32Linear(Float32Linear):
    def __init__(self, kernels: Runtime, matrix: FloatMatrix) -> None:
        self._library, self._packed = kernels.float32_library, kernels.float32_packer.pack(matrix)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._library.linear(self._packed.matrix, Epilogue.store, rows(x), rows(out))


class CpuGatedLinear(GatedLinear):
    def __init__(
        self, kernels: Runtime, gate: Matrix, up: Matrix | None, activation: Activation
    ) -> None:
        self._library = kernels.library
        if up and can_fuse(gate, up):
            epilogue = gate_epilogue(activation, is_fused=True)
            self._steps = [(kernels.pack(gate, up), epilogue)]
        else:
            epilogue = gate_epilogue(activation, is_fused=False)
            self._steps = [(kernels.pack(gate), epilogue)]
            self._steps += [(kernels.pack(up), Epilogue.multiply_output)] if up else []

    def __call__(self, x: Tensor, out: Tensor) -> None:
        for packed, epilogue in self._steps:
            self._library.linear(packed.matrix, epilogue, rows(x), rows(out))


class CpuHeadwiseLinear(HeadwiseLinear):
    def __init__(self, kernels: Runtime, matrices: Sequence[FloatMatrix], copied: int = 0) -> None:
        if matrices[0].columns % kernels.row_multiple:  # the next head is where a zero has to be
            raise NoKernelError
        self._library, self._packed = kernels.library, list(map(kernels.packer.pack, matrices))
        self._matrices = HeadMatrices([each.matrix for each in self._packed], copied)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._library.headwise_linear(self._matrices, rows(x), rows(out))


def gate_epilogue(activation: Activation, is_fused: bool) -> Epilogue:
    """`is_fused` is whether the gate and the up projection are one matmul."""
    name = f"gated_{activation}" if is_fused else activation
    if name not in Epilogue.__members__:
        raise NoKernelError
    return Epilogue[name]
