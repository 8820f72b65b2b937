"""Lays weights out on the GPU as `dequantization` reads them, loading a few rows at a time."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_proto.sizes import round_up
from plimsoll_shard.kernels.cuda.dequantization import NIBBLE_BLOCK
from plimsoll_shard.kernels.cuda.matmul_tiles import adjacent_columns
from plimsoll_shard.kernels.cuda.tiles import Gpu
from plimsoll_shard.weights.codes import as_integers
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix, QuantizedMatrix, split_rows

# Each quantization group is padded to whole runs of columns. Longer ones are quicker, but pad more.
_RUNS = (128, 64, 32, 16)
_TOLERATED_PADDING = 1.07
# Codes go to the GPU packed, and are unpacked there so many at a time.
_UNPACKED_CODES = 2**22
# Most of the time that a piece takes goes to page faults, unless it is large enough for huge pages.
_COPIED_FLOATS = 2**23


class Quantization(NamedTuple):
    """The kernels' arguments for quantized weights, in their order. All are None for floats."""

    scales: Tensor | None = None  # None if each row has one, which is then among `row_scales`
    zero_points: Tensor | None = None
    row_scales: Tensor | None = None
    # The quantization group of each run of columns. None if each run is a group, in order.
    run_groups: Tensor | None = None
    group_count: int = 0
    bits: int | None = None
    is_integer: bool | None = None
    scale_type: str | None = None
    run: int | None = None
    adjacent: int | None = None  # for 4 bits: see `adjacent_columns`


class PackedWeights(NamedTuple):
    """One matrix, or one for each expert."""

    weights: Tensor
    bias: Tensor | None  # those of all the matrices, end to end
    k: int  # the columns, with their padding
    quantization: Quantization = Quantization()
    # For each matrix and packed column, the input that it takes, or -1. None if all are in order.
    permutations: Tensor | None = None


def pack(
    matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device, gpu: Gpu
) -> PackedWeights:
    """All must have one shape and layout. Their groups may differ."""
    first, bias = matrices[0], None
    if any(matrix.bias is not None for matrix in matrices):
        biases = [torch.zeros(m.rows) if m.bias is None else m.bias for m in matrices]
        bias = torch.cat(biases).to(device, dtype)
    if isinstance(first, QuantizedMatrix):
        return _pack_quantized(cast(Sequence[QuantizedMatrix], matrices), bias, device, gpu)
    weights = torch.empty(len(matrices), first.rows, first.columns, dtype=dtype, device=device)
    for target, matrix in zip(weights, cast(Sequence[FloatMatrix], matrices), strict=True):
        for start, piece in matrix.pieces(elements=_COPIED_FLOATS):
            target[start : start + len(piece)] = piece
    return PackedWeights(weights, bias, first.columns)


def _pack_quantized(
    matrices: Sequence[QuantizedMatrix], bias: Tensor | None, device: torch.device, gpu: Gpu
) -> PackedWeights:
    layout, count, outputs = matrices[0].layout, len(matrices), matrices[0].rows
    run, orders, run_groups = _choose_runs(matrices)
    k, bits, groups = orders.shape[1], layout.code.bits, int(run_groups.max()) + 1
    is_in_order = k == matrices[0].columns and bool((orders == torch.arange(k)).all())
    orders = orders.to(device)

    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(count, *shape, dtype=dtype, device=device)

    weights = zeros(torch.uint8, outputs, k * bits // 8)
    scale_bits = as_integers(torch.empty(1, dtype=layout.scale_dtype)).dtype
    scales = zeros(scale_bits, groups, outputs) if groups > 1 else None
    zero_points = zeros(torch.uint8, groups, outputs) if layout.has_zero_points else None
    has_row_scales = layout.has_row_scales or scales is None
    row_scales = zeros(torch.float32, outputs).fill_(1) if has_row_scales else None
    reads_bytes = any(x is not None and x.itemsize == 1 for x in (scales, zero_points))
    adjacent = adjacent_columns(gpu, reads_bytes)
    for index, matrix in enumerate(matrices):
        for start, stored in matrix.pieces():
            piece = stored.to(device)
            height, own_groups = piece.scales.shape
            rows = slice(start, start + height)
            if scales is not None:
                scales[index, :own_groups, rows] = as_integers(piece.scales).T
            elif row_scales is not None:
                row_scales[index, rows] = piece.scales[:, 0].float()
            if zero_points is not None and piece.zero_points is not None:
                zero_points[index, :own_groups, rows] = piece.zero_points.T
            if row_scales is not None and piece.row_scales is not None:
                row_scales[index, rows] *= piece.row_scales
            for part in split_rows(range(height), k, _UNPACKED_CODES):
                own = slice(part.start, part.stop)
                codes = piece.codes.select(own, orders[index]).unpack()
                weights[index, rows][own] = _pack_nibbles(codes, adjacent) if bits == 4 else codes
    needs_groups = scales is not None or zero_points is not None
    is_one_run_each = bool((run_groups == torch.arange(k // run)).all())
    quantization = Quantization(
        scales,
        zero_points,
        row_scales,
        run_groups.to(device, torch.int32) if needs_groups and not is_one_run_each else None,
        groups,
        bits,
        layout.code.is_integer,
        str(layout.scale_dtype).removeprefix("torch."),
        run,
        adjacent if bits == 4 else None,
    )
    weights = weights.view(torch.int32) if bits == 4 else weights
    return PackedWeights(weights, bias, k, quantization, None if is_in_order else orders.int())


def _pack_nibbles(codes: Tensor, adjacent: int) -> Tensor:
    # To [nibble of a byte][row][block][word][half of a word][byte of a half].
    if adjacent == 2:
        low, high = codes.view(len(codes), -1, 2, 2, 4, 2).permute(3, 0, 1, 4, 5, 2)
    elif adjacent == 4:
        low, high = codes.view(len(codes), -1, 2, 4, 2, 2).permute(4, 0, 1, 3, 5, 2)
    else:
        low, high = codes.view(len(codes), -1, 4, 2, 2, 2).permute(4, 0, 1, 2, 5, 3)
    return torch.flatten(low | high << 4, 1)


def _choose_runs(matrices: Sequence[QuantizedMatrix]) -> tuple[int, Tensor, Tensor]:
    """The length of a run, and for each matrix the order of its columns and each run's group."""
    sizes = [matrix.groups.bincount() for matrix in matrices]
    widths = {run: run * max(int((-(-each // run)).sum()) for each in sizes) for run in _RUNS}
    columns = matrices[0].columns
    # Any padding costs a copy of the input, so a shorter run that needs none is better.
    tolerated = columns if columns in widths.values() else _TOLERATED_PADDING * columns
    run = next((run for run in _RUNS if widths[run] <= tolerated), _RUNS[-1])
    k = round_up(widths[run], NIBBLE_BLOCK) if matrices[0].layout.code.bits == 4 else widths[run]
    layouts = [matrix.sort_and_pad_groups(run) for matrix in matrices]
    orders = torch.stack([F.pad(order, (0, k - len(order)), value=-1) for order, _ in layouts])
    return run, orders, torch.stack([F.pad(each, (0, k // run - len(each))) for _, each in layouts])
