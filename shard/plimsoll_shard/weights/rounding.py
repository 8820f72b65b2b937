"""Quantizes floats as they load: symmetric, rounded to nearest, and with no calibration."""

import torch
from torch import Tensor

from plimsoll_proto.sizes import round_up
from plimsoll_shard.spec.quantization import Code, QuantizedFormat
from plimsoll_shard.weights.codes import PackedCodes
from plimsoll_shard.weights.matrix import (
    PIECE_ELEMENTS,
    FloatMatrix,
    Layout,
    QuantizedMatrix,
    QuantizedRows,
    split_rows,
)

_LARGEST = {Code.INT8: 127, Code.FP8: torch.finfo(torch.float8_e4m3fn).max}
_SCALE_DTYPES = {2: torch.bfloat16, 4: torch.float32}
# The levels at which a 4-bit group's most extreme weight is tried. The range is -8 to 7.
_EXTREME_LEVELS = (-7.5, -8, -8.5)
# The search passes over its weights many times, so it takes as many as stay in the L2 cache.
_SEARCHED_GROUPS = 2048


def round_rows(matrix: FloatMatrix, quantized: QuantizedFormat, columns: range) -> QuantizedMatrix:
    """Only `columns` are kept. A scale is that of a whole group, on any shard count."""
    code, size = quantized.code, quantized.group_size or matrix.columns
    layout = Layout(
        code, _SCALE_DTYPES[quantized.scale_bytes], rounds_inputs=quantized.rounds_inputs
    )
    first, end = columns.start // size * size, round_up(columns.stop, size)
    kept = slice(columns.start - first, columns.stop - first)

    def round_piece(rows: range, floats: Tensor) -> QuantizedRows:
        stored = matrix.read(rows.start, rows.stop)[:, first:end]
        floats[:, : stored.shape[1]], floats[:, stored.shape[1] :] = stored, 0
        groups = floats.view(-1, size)
        scales = _choose_scales(groups, code).to(layout.scale_dtype)
        levels = groups.div_(scales).view_as(floats)[:, kept]
        if code is Code.FP8:
            codes = levels.to(torch.float8_e4m3fn)
        else:
            middle = 2 ** (code.bits - 1)
            codes = levels.round_().clamp_(-middle, middle - 1).add_(middle).byte()
        return QuantizedRows(PackedCodes.of_bytes(codes, code.bits), scales.view(len(rows), -1))

    def read(start: int, stop: int) -> list[QuantizedRows]:
        pieces = list(split_rows(range(start, stop), matrix.columns, PIECE_ELEMENTS))
        # One buffer serves all pieces, since faulting in new pages takes longer than the rounding.
        floats = torch.empty(max(map(len, pieces), default=0), end - first)
        return [round_piece(rows, floats[: len(rows)]) for rows in pieces]

    return QuantizedMatrix(matrix.rows, layout, torch.arange(kept.start, kept.stop) // size, read)


def _choose_scales(groups: Tensor, code: Code) -> Tensor:
    """For each row of `groups`. A NaN weight gives a NaN scale, and so is not hidden."""
    if code is Code.INT4:
        parts = groups.split(_SEARCHED_GROUPS)
        buffers = torch.empty(4, *parts[0].T.shape)
        scales = torch.cat([_search_scales(part, buffers[:, :, : len(part)]) for part in parts])
    else:
        largest = torch.maximum(groups.amax(dim=1, keepdim=True), -groups.amin(dim=1, keepdim=True))
        scales = largest / _LARGEST[code]
    return torch.where(scales == 0, 1, scales)


def _search_scales(groups: Tensor, buffers: Tensor) -> Tensor:
    """Round in a few ways, fit a scale to each by least squares, and take the closest.

    Errors count in proportion to a weight's size, since clipping the largest does the most harm.
    """
    weights, importance, codes, weighted = buffers
    weights.copy_(groups.T)  # torch reduces over rows much faster than along short ones
    lowest, highest = weights.amin(dim=0), weights.amax(dim=0)
    extreme = torch.where(highest > -lowest, highest, lowest)
    torch.abs(weights.div_(torch.where(extreme == 0, 1, extreme)), out=importance)
    scales, fits = [], []
    for level in _EXTREME_LEVELS:
        torch.mul(weights, level, out=codes).round_().clamp_(-8, 7)
        torch.mul(importance, codes, out=weighted)
        norm, overlap = codes.mul_(weighted).sum(dim=0), weighted.mul_(weights).sum(dim=0)
        scales.append(overlap / norm.clamp_(min=1))
        fits.append(scales[-1] * overlap)
    best = torch.stack(fits).max(dim=0, keepdim=True).indices
    return (torch.stack(scales).gather(0, best) * extreme).T
