"""Lays weights out on the GPU as `matmul_kernels` reads them, loading a few rows at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_shard.weights.matrix import Matrix, Quantization

_DENSE_TILE_K = 64
# Each quantization group is padded to whole tiles. Larger tiles are quicker, but pad more.
_QUANTIZED_TILES_K = (128, 64, 32)
_TOLERATED_PADDING = 1.07


class PackedWeights(NamedTuple):
    """One matrix, or one for each expert."""

    weights: Tensor
    bias: Tensor | None
    k: int  # the columns, with their padding
    tile_k: int = _DENSE_TILE_K
    # The rest is for quantized weights.
    bits: int = 0
    scales_and_zeros: Tensor | None = None
    tile_groups: Tensor | None = None  # the quantization group of each tile of columns
    # For each matrix and packed column, the input that it takes, or -1. None if all are in order.
    permutations: Tensor | None = None


def pack(matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> PackedWeights:
    first = matrices[0]
    bias = None if first.bias is None else first.bias.to(device, dtype)
    if formats := [matrix.quantization for matrix in matrices if matrix.quantization]:
        return _pack_quantized(matrices, formats, device)._replace(bias=bias)
    weights = torch.empty(len(matrices), first.rows, first.columns, dtype=dtype, device=device)
    for target, matrix in zip(weights, matrices, strict=True):
        for start, piece in matrix.pieces():
            target[start : start + len(piece)] = piece
    return PackedWeights(weights, bias, first.columns)


def _pack_quantized(
    matrices: Sequence[Matrix], formats: list[Quantization], device: torch.device
) -> PackedWeights:
    bits, count, outputs = formats[0].bits, len(matrices), matrices[0].rows
    columns = matrices[0].columns
    for tile_k in _QUANTIZED_TILES_K:
        layouts = [how.sort_and_pad_groups(tile_k) for how in formats]
        k = max(len(order) for order, _ in layouts)
        if k <= _TOLERATED_PADDING * columns:
            break
    orders = torch.stack([F.pad(order, (0, k - len(order)), value=-1) for order, _ in layouts])
    tile_groups = torch.stack([F.pad(each, (0, k // tile_k - len(each))) for _, each in layouts])
    is_in_order = k == columns and bool((orders == torch.arange(k)).all())
    groups, orders = int(tile_groups.max()) + 1, orders.to(device)

    weights = torch.empty(count, outputs, k * bits // 8, dtype=torch.uint8, device=device)
    scales_and_zeros = torch.zeros(count, groups, 2, outputs, dtype=torch.float16, device=device)
    for index, (matrix, how) in enumerate(zip(matrices, formats, strict=True)):
        for start, codes in matrix.pieces():
            rows = slice(start, start + len(codes))
            pairs = torch.stack(how.read_groups(rows.start, rows.stop))
            # GPTQ's and AWQ's scales are float16. Others may need all their bits.
            if not torch.equal(pairs.half().float(), pairs):
                scales_and_zeros = scales_and_zeros.float()
            scales_and_zeros[index, : pairs.shape[2], :, rows] = pairs.permute(2, 0, 1).to(device)
            codes = codes.to(device)[:, orders[index]]
            weights[index, rows] = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    tile_groups = tile_groups.to(device, torch.int32)
    permutations = None if is_in_order else orders.int()
    return PackedWeights(
        weights, None, k, tile_k, bits, scales_and_zeros, tile_groups, permutations
    )
