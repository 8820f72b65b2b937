"""Conversions of 8-bit floats, in integer arithmetic so that they run on any GPU.

Triton has no e4m3 type before Ada. Decoding goes through float16, which holds every value exactly.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from plimsoll_shard.kernels.cuda.launching import early_launch, wait_for_previous_kernel

# Decoding leaves out the change of the exponent's bias. This puts it back.
E4M3_FACTOR = tl.constexpr(2.0**8)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)


@triton.jit
def decode_e5m2(codes: tl.tensor) -> tl.tensor:
    return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def encode(values: tl.tensor, is_e4m3: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest e4m3 or e5m2, as uint8. It saturates."""
    dropped: tl.constexpr = 20 if is_e4m3 else 21
    bias: tl.constexpr = 7 if is_e4m3 else 15
    magnitudes = tl.minimum(tl.abs(values), 448.0 if is_e4m3 else 57344.0)
    bits = magnitudes.to(tl.int32, bitcast=True)
    half = (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)
    normal = (bits - ((127 - bias) << 23) + half) >> dropped
    # The last place of this float is the type's least subnormal, so the addition does the rounding.
    rounder: tl.constexpr = 2.0 ** (1 - bias + dropped)
    tiny = (magnitudes + rounder).to(tl.int32, bitcast=True) - ((128 - bias + dropped) << 23)
    signs = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(bits < (128 - bias) << 23, tiny, normal) | signs).to(tl.uint8)


def quantize_rows(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Round to e4m3, in uint8. `scales` is [group][row], and makes each group's largest 448."""
    (rows, k), groups = x.shape, len(scales)
    shape = next_power_of_2(groups), next_power_of_2(k // groups)
    warps = min(16, cdiv(shape[0] * shape[1], 512))
    _quantize_rows[rows,](
        x,
        x.stride(0),
        codes,
        scales,
        scales.stride(0),
        k,
        groups,
        *shape,
        num_warps=warps,
        **early_launch(),
    )


@triton.jit(do_not_specialize=["scales_stride"])
def _quantize_rows(
    x: tl.tensor,
    x_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    k: tl.constexpr,
    groups: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_group_size: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, padded_groups)[:, None]
    members = tl.arange(0, padded_group_size)[None, :]
    columns, inside = group * (k // groups) + members, (group < groups) & (members < k // groups)
    values = tl.load(x + row * x_stride + columns, inside, 0).to(tl.float32)
    # A maximum would hide a NaN, so it counts as infinite. Then no result of the row is finite.
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    scale = tl.maximum(tl.max(sizes, axis=1, keep_dims=True), 1e-20) / 448
    tl.store(codes + row * k + columns, encode(values * (1 / scale), True), inside)
    tl.store(scales + group * scales_stride + row, scale, group < groups)
