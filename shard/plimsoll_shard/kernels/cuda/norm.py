"""RMS norm, alone and fused with the addition to the residual stream. A program takes one row."""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm
from plimsoll_shard.kernels.operation import Kernels


class CudaRmsNorm(RmsNorm):
    def __call__(self, x: Tensor, out: Tensor) -> None:
        _launch(x, None, self._weight, self._epsilon, out)


class CudaAddRmsNorm(AddRmsNorm):
    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float) -> None:
        self._weight, self._epsilon = weight.to(kernels.device), epsilon

    def __call__(self, residual: Tensor, x: Tensor, out: Tensor) -> None:
        _launch(residual, x, self._weight, self._epsilon, out)


def _launch(x: Tensor, addend: Tensor | None, weight: Tensor, epsilon: float, out: Tensor) -> None:
    rows, width = x.shape
    padded_width = triton.next_power_of_2(width)
    _rms_norm[rows,](
        x,
        x.stride(0),
        addend,
        0 if addend is None else addend.stride(0),
        weight,
        float(epsilon),
        out,
        out.stride(0),
        width,
        padded_width,
        num_warps=min(max(padded_width // 512, 1), 16),
    )


@triton.jit
def _rms_norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    addend: tl.tensor | None,
    addend_stride: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    """x += addend; out = norm(x). `out` may be `x`, since the whole row is read first."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, padded_width)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, mask=inside, other=0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + row * addend_stride + columns, inside, 0).to(tl.float32)
        tl.store(x + row * x_stride + columns, values, mask=inside)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    values = values * scale * tl.load(weight + columns, mask=inside)
    tl.store(out + row * out_stride + columns, values, mask=inside)
