"""activation(gate) * up, for the gated linear layer and the experts."""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.operation import NoKernelError
from plimsoll_shard.spec.layers.mlp import Activation

_IMPLEMENTED = "silu", "gelu_tanh"
_TILE = 1024
_SQRT_2_OVER_PI = tl.constexpr(0.7978845608028654)


class ActivationAndMul:
    def __init__(self, activation: Activation) -> None:
        if activation not in _IMPLEMENTED:
            raise NoKernelError
        self._activation = activation

    def __call__(self, gate_up: Tensor, out: Tensor) -> None:
        """`gate_up` is contiguous. A row has the gate's outputs, and then as many of the other."""
        rows, width = out.shape
        grid = rows, triton.cdiv(width, _TILE)
        _activation_and_mul[grid](gate_up, out, out.stride(0), self._activation, width, _TILE)


@triton.jit
def _activation_and_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    activation: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    source, inside = gate_up + row * 2 * width + columns, columns < width
    gate = tl.load(source, mask=inside, other=0).to(tl.float32)
    up = tl.load(source + width, mask=inside, other=0).to(tl.float32)
    if activation == "silu":
        gate *= tl.sigmoid(gate)
    else:
        tl.static_assert(activation == "gelu_tanh")
        # (1 + tanh(y)) / 2 is sigmoid(2y).
        gate *= tl.sigmoid((gate + 0.044715 * gate * gate * gate) * (2 * _SQRT_2_OVER_PI))
    tl.store(out + row * out_stride + columns, gate * up, mask=inside)
