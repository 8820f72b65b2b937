"""Linear layers on packed weights, dense or quantized."""

from torch import Tensor

from plimsoll_shard.kernels.cpu._kernels import Epilogue
from plimsoll_shard.kernels.cpu.arguments import rows
from plimsoll_shard.kernels.cpu.packing import Packed
from plimsoll_shard.kernels.cpu.runtime import Runtime
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.kernels.operation import NoKernelError
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import Matrix, can_fuse, fuse

# For a gate that is fused with its up projection, and for one that is not.
_GATE_EPILOGUES = {
    "silu": (Epilogue.gated_silu, Epilogue.silu),
    "gelu_tanh": (Epilogue.gated_gelu_tanh, Epilogue.gelu_tanh),
}


class CpuLinear(Linear):
    def __init__(self, kernels: Runtime, *matrices: Matrix) -> None:
        self._library = kernels.library
        self._parts = [_pack(kernels, matrix) for matrix in fuse(matrices)]

    def __call__(self, x: Tensor, out: Tensor) -> None:
        inputs, outputs, first = rows(x), rows(out), 0
        for part in self._parts:
            self._library.linear(
                part.matrix, Epilogue.store, inputs, outputs.columns(first, part.outputs)
            )
            first += part.outputs


class CpuGatedLinear(GatedLinear):
    def __init__(self, kernels: Runtime, gate: Matrix, up: Matrix, activation: Activation) -> None:
        self._library, is_fused = kernels.library, can_fuse(gate, up)
        epilogue = gate_epilogue(activation, is_fused)
        if is_fused:
            self._steps = [(_pack(kernels, gate, up), epilogue)]
        else:
            self._steps = [
                (_pack(kernels, gate), epilogue),
                (_pack(kernels, up), Epilogue.multiply_output),
            ]

    def __call__(self, x: Tensor, out: Tensor) -> None:
        for packed, epilogue in self._steps:
            self._library.linear(packed.matrix, epilogue, rows(x), rows(out))


def gate_epilogue(activation: Activation, is_fused: bool) -> Epilogue:
    if activation not in _GATE_EPILOGUES:
        raise NoKernelError
    fused, alone = _GATE_EPILOGUES[activation]
    return fused if is_fused else alone


def _pack(kernels: Runtime, *matrices: Matrix) -> Packed:
    packed = kernels.packer.pack(*matrices)
    row_bytes = packed.permuted_width * kernels.activation_dtype.itemsize
    kernels.reserve_scratch(kernels.max_rows * row_bytes)
    return packed
