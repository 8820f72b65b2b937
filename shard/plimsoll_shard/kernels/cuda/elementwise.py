"""Elementwise arithmetic. Its activation also serves the gated linear layer and the experts."""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.cuda.launching import early_launch, wait_for_previous_kernel
from plimsoll_shard.kernels.elementwise import GatedMultiply, ScaledAdd
from plimsoll_shard.spec.layers.mlp import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

_TILE = 1024
_SQRT_2_OVER_PI, _SQRT_HALF = tl.constexpr(0.7978845608028654), tl.constexpr(0.5**0.5)
_SWIGLU_ALPHA, _SWIGLU_LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


class CudaGatedMultiply(GatedMultiply):
    def __call__(self, gate: Tensor, x: Tensor | None, out: Tensor) -> None:
        _activate(self._activation, gate, x, out)


class CudaScaledAdd(ScaledAdd):
    def __call__(self, x: Tensor, addend: Tensor | None, out: Tensor) -> None:
        rows, width = out.shape
        tensors = *strided(x), *strided(addend), *strided(out)
        _scaled_add[rows, triton.cdiv(width, _TILE)](
            *tensors, float(self._scale), width, _TILE, **early_launch()
        )


def activate_projection(activation: Activation, gate_up: Tensor, out: Tensor) -> None:
    """A row of `gate_up` has the gate's outputs, and then the up projection's if there is one."""
    width = out.shape[1]
    up = gate_up[:, width:] if gate_up.shape[1] > width else None
    _activate(activation, gate_up[:, :width], up, out)


def strided(rows: Tensor | None) -> tuple[Tensor | None, int]:
    """A tensor as the kernels take it: its address, and the distance between its rows."""
    return rows, 0 if rows is None else rows.stride(0)


def _activate(activation: Activation, gate: Tensor, up: Tensor | None, out: Tensor) -> None:
    rows, width = out.shape
    _activation_and_mul[rows, triton.cdiv(width, _TILE)](
        *strided(gate),
        *strided(up),
        *strided(out),
        activation,
        gate.shape[1] == 1,
        width,
        _TILE,
        **early_launch(),
    )


@triton.jit
def _activation(x: tl.tensor, name: tl.constexpr) -> tl.tensor:
    if name == "silu":
        x *= tl.sigmoid(x)
    elif name == "gelu":
        x *= (1 + tl.erf(x * _SQRT_HALF)) / 2
    elif name == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2y).
        x *= tl.sigmoid((x + 0.044715 * x * x * x) * (2 * _SQRT_2_OVER_PI))
    elif name == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif name == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif name == "sigmoid":
        x = tl.sigmoid(x)
    elif name == "clamped_swiglu":
        x = tl.where(x > _SWIGLU_LIMIT, _SWIGLU_LIMIT, x)
        x *= tl.sigmoid(x * _SWIGLU_ALPHA)
    else:
        tl.static_assert(name == "identity")
    return x


@triton.jit
def _activation_and_mul(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor | None,
    up_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    activation: tl.constexpr,
    is_gate_one_column: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < width
    gate += row * gate_stride
    values = tl.load(gate) if is_gate_one_column else tl.load(gate + columns, inside, 0)
    values = _activation(values.to(tl.float32), activation)
    if up is not None:
        factors = tl.load(up + row * up_stride + columns, inside, 0).to(tl.float32)
        if activation == "clamped_swiglu":
            factors = tl.clamp(factors, -_SWIGLU_LIMIT, _SWIGLU_LIMIT) + 1
        values = values * factors
    tl.store(out + row * out_stride + columns, values, mask=inside)


@triton.jit
def _scaled_add(
    x: tl.tensor,
    x_stride: tl.tensor,
    addend: tl.tensor | None,
    addend_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, inside, 0).to(tl.float32) * scale
    if addend is not None:
        values += tl.load(addend + row * addend_stride + columns, inside, 0).to(tl.float32)
    tl.store(out + row * out_stride + columns, values, mask=inside)
