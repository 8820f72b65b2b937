"""Weights rearranged once, at load, into the panels that the kernels stream through.

csrc/kernels.h gives the layouts.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_proto.sizes import MIB, ceil_div, round_up
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu._kernels import GROUP_ALIGNMENT, PANEL
from plimsoll_shard.kernels.cpu.arguments import address
from plimsoll_shard.kernels.cpu.huge_pages import map_pages
from plimsoll_shard.weights.matrix import Matrix, Quantization

_REGION_BYTES = 256 * MIB


class Packed(NamedTuple):
    matrix: _kernels.Matrix
    tensors: list[Tensor | None]  # what `matrix` points into
    # The width of the input once it is permuted as the weights are, or 0 if it need not be.
    permuted_width: int = 0


class Packer:
    """Lays matrices end to end in huge pages, in the order that a step reads them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pack = 2 if dtype == torch.bfloat16 else 1
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, *matrices: Matrix) -> Packed:
        """Matrices of one shape get an equal part of each panel."""
        first, bias = matrices[0], _pack_bias(matrices)
        n, inputs = first.rows, first.columns
        if (how := first.quantization) is None:
            panels = self._pack_dense(matrices)
            dense = _kernels.Matrix(inputs, address(panels), address(bias), n, inputs, 0, 0, 0, 0)
            return Packed(dense, [panels, bias])
        columns, run_groups = how.sort_and_pad_groups(GROUP_ALIGNMENT)
        group_sizes, k = (run_groups.bincount() * GROUP_ALIGNMENT).int(), len(columns)
        order = None if columns.equal(torch.arange(inputs)) else columns.int()
        panels = self._pack_quantized(matrices, how.bits, group_sizes, order)
        groups = how.bits, address(group_sizes), len(group_sizes), address(order)
        quantized = _kernels.Matrix(inputs, address(panels), address(bias), n, k, *groups)
        return Packed(quantized, [panels, bias, group_sizes, order], 0 if order is None else k)

    def _pack_dense(self, matrices: tuple[Matrix, ...]) -> Tensor:
        width = PANEL // len(matrices)
        count = ceil_div(matrices[0].rows, width)
        k = round_up(matrices[0].columns, self._pack)
        memory = self._take(count * k * PANEL * self._dtype.itemsize).view(self._dtype)
        panels = memory.view(count, -1, len(matrices), width, self._pack)
        for index, matrix in enumerate(matrices):
            for start, piece in matrix.pieces(width):
                padded = F.pad(piece, (0, k - matrix.columns, 0, -len(piece) % width))
                cut = padded.view(-1, width, k // self._pack, self._pack).transpose(1, 2)
                panels[start // width : start // width + len(cut), :, index] = cut
        return panels

    def _pack_quantized(
        self, matrices: tuple[Matrix, ...], bits: int, sizes: Tensor, order: Tensor | None
    ) -> Tensor:
        width, groups = PANEL // len(matrices), torch.arange(len(sizes))
        # In lines of a byte for each column: all scales, all zeros and all codes, sorted by group.
        counts: list[int | Tensor] = [4, bits // 4, sizes * bits // 8]
        lines = torch.cat([groups.repeat_interleave(n) for n in counts]).argsort(stable=True)
        count = ceil_div(matrices[0].rows, width)
        panels = self._take(count * len(lines) * PANEL).view(count, len(lines), PANEL)
        for pieces in zip(*(matrix.pieces(width) for matrix in matrices), strict=True):
            fields = [
                _fields(matrix.quantization, start, codes, order)
                for matrix, (start, codes) in zip(matrices, pieces, strict=True)
                if matrix.quantization is not None
            ]
            by_field = [_in_lines(parts, width) for parts in zip(*fields, strict=True)]
            unsorted, first = torch.cat(by_field, dim=1), pieces[0][0] // width
            torch.index_select(unsorted, 1, lines, out=panels[first : first + len(unsorted)])
        return panels

    def _take(self, size: int) -> Tensor:
        if size > len(self._free):
            # The part of a region that is never written takes no memory.
            self._free = map_pages(max(_REGION_BYTES, size))
        taken, self._free = self._free[:size], self._free[size:]
        return taken


def _pack_bias(matrices: tuple[Matrix, ...]) -> Tensor | None:
    width = PANEL // len(matrices)
    biases = [
        F.pad(matrix.bias.float(), (0, -matrix.rows % width)).view(-1, width)
        for matrix in matrices
        if matrix.bias is not None
    ]
    return torch.cat(biases, dim=1) if biases else None


def _fields(
    how: Quantization, start: int, codes: Tensor, order: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The scales, the zeros and the words of codes of some rows."""
    scales, zeros = how.read_groups(start, start + len(codes))
    if order is not None:
        codes = codes.index_select(1, order.clamp(min=0))  # padding meets inputs of zero
    halves = codes.unflatten(1, (-1, 16 // how.bits, 2)).mT
    if how.bits == 4:
        halves = halves[..., 0::2] | halves[..., 1::2] << 4
    words = halves.flatten(1).contiguous().view(torch.int32)
    return scales, zeros.to(torch.uint8 if how.bits == 4 else torch.int16), words


def _in_lines(parts: tuple[Tensor, ...], width: int) -> Tensor:
    """From each matrix's [row][field] to bytes [panel][line][PANEL]."""
    cut = [F.pad(part, (0, 0, 0, -len(part) % width)).unflatten(0, (-1, width)) for part in parts]
    by_column = torch.cat(cut, dim=1).mT
    return by_column.flatten().view(torch.uint8).view(len(by_column), -1, PANEL)
