"""Kernels that treat each row by itself: lookup, norm with residual, and gated activation."""

import triton
import triton.language as tl
from torch import Tensor

_PIECE = 1024


def lookup(token_ids: Tensor, weight: Tensor, out: Tensor) -> None:
    tokens, width = weight.shape
    _lookup[len(out), triton.cdiv(width, _PIECE)](token_ids, weight, out, tokens, width, _PIECE)


def add_and_norm(
    residual: Tensor, addition: Tensor | None, weight: Tensor, epsilon: float, out: Tensor
) -> None:
    rows, width = residual.shape
    side = triton.next_power_of_2(width)
    warps = min(max(side // 512, 1), 16)
    _add_and_norm[rows,](residual, addition, weight, out, epsilon, width, side, num_warps=warps)


def gate(gates_and_ups: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    _gate[rows, triton.cdiv(width, _PIECE)](gates_and_ups, out, width, _PIECE)


@triton.jit(do_not_specialize=["token_ids"])
def _lookup(
    token_ids: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.constexpr,
    width: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * piece + tl.arange(0, piece)
    token = tl.load(token_ids + row).to(tl.int64)
    is_known = (columns < width) & (token >= 0) & (token < tokens)
    values = tl.load(weight + token * width + columns, mask=is_known, other=0)
    tl.store(out + row * width + columns, values, mask=columns < width)


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    addition: tl.tensor | None,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
    side: tl.constexpr,
) -> None:
    columns = tl.arange(0, side)
    places, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(residual + places, mask=inside, other=0)
    if addition is not None:
        values += tl.load(addition + places, mask=inside, other=0).to(tl.float32)
        tl.store(residual + places, values, mask=inside)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(out + places, values * scale * tl.load(weight + columns, mask=inside), mask=inside)


@triton.jit
def _gate(
    gates_and_ups: tl.tensor, out: tl.tensor, width: tl.constexpr, piece: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * piece + tl.arange(0, piece)
    source, inside = gates_and_ups + row * 2 * width + columns, columns < width
    gates = tl.load(source, mask=inside, other=0).to(tl.float32)
    ups = tl.load(source + width, mask=inside, other=0).to(tl.float32)
    tl.store(out + row * width + columns, gates * tl.sigmoid(gates) * ups, mask=inside)
