"""Linear layers on packed weights, dense or quantized."""

from torch import Tensor

from plimsoll_shard.kernels.cpu._kernels import Epilogue
from plimsoll_shard.kernels.cpu.arguments import rows
from plimsoll_shard.kernels.cpu.packing import Packed
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.kernels.operation import NoKernelError
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import Matrix

_GATED_EPILOGUES = {"silu": Epilogue.gated_silu, "gelu_tanh": Epilogue.gated_gelu_tanh}


class CpuLinear(Linear):
    def __init__(self, kernels: Runtime, matrix: Matrix) -> None:
        self._library, self._packed = kernels.library, _pack(kernels, matrix)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._library.linear(self._packed.matrix, Epilogue.store, rows(x), rows(out))


class CpuGatedLinear(GatedLinear):
    def __init__(self, kernels: Runtime, gate: Matrix, up: Matrix, activation: Activation) -> None:
        self._epilogue = gated_epilogue(activation)
        self._library, self._packed = kernels.library, _pack(kernels, gate, up)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._library.linear(self._packed.matrix, self._epilogue, rows(x), rows(out))


def gated_epilogue(activation: Activation) -> Epilogue:
    if activation not in _GATED_EPILOGUES:
        raise NoKernelError
    return _GATED_EPILOGUES[activation]


def _pack(kernels: Runtime, *matrices: Matrix) -> Packed:
    packed = kernels.packer.pack(*matrices)
    row_bytes = packed.permuted_width * kernels.activation_dtype.itemsize
    kernels.reserve_scratch(kernels.max_rows * row_bytes)
    return packed
