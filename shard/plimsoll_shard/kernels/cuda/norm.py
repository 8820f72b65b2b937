"""RMS norm: alone, across shards, and fused with the addition to the residual stream."""

import triton
import triton.language as tl
from torch import Tensor

from plimsoll_shard.kernels.cuda.elementwise import strided
from plimsoll_shard.kernels.cuda.launching import early_launch, wait_for_previous_kernel
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm, SplitRmsNorm
from plimsoll_shard.kernels.operation import Kernels

# A program takes one group of one row, or as many narrow groups as have this many elements.
_TILE = 1024


class CudaRmsNorm(RmsNorm):
    def __call__(self, x: Tensor, out: Tensor) -> None:
        _launch(x, self._weight, self._epsilon, out, groups=self._groups)


class CudaSplitRmsNorm(SplitRmsNorm):
    def mean_square(self, x: Tensor, out: Tensor) -> None:
        rows, width = x.shape
        _mean_square[rows,](*strided(x), *strided(out), self._size, width, _TILE)

    def __call__(self, x: Tensor, mean_squares: Tensor, out: Tensor) -> None:
        _launch(x, self._weight, self._epsilon, out, mean_squares=mean_squares)


class CudaAddRmsNorm(AddRmsNorm):
    def __init__(self, kernels: Kernels, weight: Tensor, epsilon: float) -> None:
        self._weight, self._epsilon = weight.to(kernels.device), epsilon

    def __call__(self, residual: Tensor, x: Tensor, out: Tensor) -> None:
        _launch(residual, self._weight, self._epsilon, out, addend=x)


def _launch(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    out: Tensor,
    addend: Tensor | None = None,
    mean_squares: Tensor | None = None,
    groups: int = 1,
) -> None:
    rows, width = len(x), x.shape[1] // groups
    padded_width = triton.next_power_of_2(width)
    tile_groups = min(triton.next_power_of_2(groups), max(1, _TILE // padded_width))
    _rms_norm[rows, triton.cdiv(groups, tile_groups)](
        *strided(x),
        *strided(addend),
        *strided(mean_squares),
        weight,
        float(epsilon),
        *strided(out),
        groups,
        tile_groups,
        width,
        padded_width,
        num_warps=min(max(tile_groups * padded_width // 512, 1), 16),
        **early_launch(),
    )


@triton.jit
def _rms_norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    addend: tl.tensor | None,
    addend_stride: tl.tensor,
    mean_squares: tl.tensor | None,
    mean_squares_stride: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    groups: tl.constexpr,
    tile_groups: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    """x += addend; out = norm(x). `out` may be `x`, since a whole group is read first."""
    wait_for_previous_kernel()
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, padded_width)[None, :]
    group = tl.program_id(1) * tile_groups + tl.arange(0, tile_groups)[:, None]
    columns, inside = group * width + channels, (group < groups) & (channels < width)
    values = tl.load(x + row * x_stride + columns, mask=inside, other=0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + row * addend_stride + columns, inside, 0).to(tl.float32)
        tl.store(x + row * x_stride + columns, values, mask=inside)
    if mean_squares is None:
        mean_square = tl.sum(values * values, axis=1, keep_dims=True) / width
    else:
        mean_square = tl.load(mean_squares + row * mean_squares_stride)
    values = values * tl.rsqrt(mean_square + epsilon) * tl.load(weight + columns, mask=inside)
    tl.store(out + row * out_stride + columns, values, mask=inside)


@triton.jit
def _mean_square(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row, squares = tl.program_id(0).to(tl.int64), tl.zeros((tile,), tl.float32)
    for first in range(0, width, tile):
        columns = first + tl.arange(0, tile)
        values = tl.load(x + row * x_stride + columns, columns < width, 0).to(tl.float32)
        squares += values * values
    tl.store(out + row * out_stride, tl.sum(squares) / size)
