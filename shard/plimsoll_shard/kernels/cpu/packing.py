"""Weights rearranged once, at load, into the panels that the kernels stream through.

csrc/kernels.h gives the layouts.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_proto.sizes import MIB, ceil_div, round_up
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu._kernels import PANEL
from plimsoll_shard.kernels.cpu.arguments import address, dtype_name
from plimsoll_shard.kernels.cpu.huge_pages import map_pages
from plimsoll_shard.kernels.cpu.quantized_panel import QuantizedPanel
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix, QuantizedMatrix

_REGION_BYTES = 256 * MIB


class Packed(NamedTuple):
    matrix: _kernels.Matrix
    outputs: int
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
        """Several must have one shape and format. Each gets an equal part of each panel."""
        first, bias = matrices[0], _pack_bias(matrices)
        if isinstance(first, QuantizedMatrix):
            return self._pack_quantized(cast(Sequence[QuantizedMatrix], matrices), bias)
        panels = self._pack_dense(cast(Sequence[FloatMatrix], matrices))
        matrix = _kernels.Matrix(first.columns, address(panels), address(bias), first.rows)
        return Packed(matrix, first.rows, [panels, bias])

    def _pack_dense(self, matrices: Sequence[FloatMatrix]) -> Tensor:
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

    def _pack_quantized(self, matrices: Sequence[QuantizedMatrix], bias: Tensor | None) -> Packed:
        first, width = matrices[0], PANEL // len(matrices)
        layout, panel, count = first.layout, QuantizedPanel(first), ceil_div(first.rows, width)
        panels = self._take(count * panel.bytes)
        row_scales = torch.zeros(count, PANEL) if layout.has_row_scales else None
        for index, each in enumerate(matrices):
            for start, piece in each.pieces():
                rows = torch.arange(start, start + len(piece.scales))
                numbers, columns = rows // width, index * width + rows % width
                panel.write(piece, panels, numbers, columns)
                if row_scales is not None and piece.row_scales is not None:
                    row_scales[numbers, columns] = piece.row_scales
        sizes, permutation = panel.group_sizes, panel.permutation
        matrix = _kernels.Matrix(first.columns, address(panels), address(bias), first.rows)
        matrix.set_quantization(
            panel.k,
            _kernels.Code[layout.code.value],
            _kernels.ScaleType[dtype_name(layout.scale_dtype)],
            layout.has_zero_points,
            address(row_scales),
            address(sizes),
            len(sizes),
            address(permutation),
        )
        tensors = [panels, bias, row_scales, sizes, permutation]
        return Packed(matrix, first.rows, tensors, 0 if permutation is None else panel.k)

    def _take(self, size: int) -> Tensor:
        if size > len(self._free):
            # The part of a region that is never written takes no memory.
            self._free = map_pages(max(_REGION_BYTES, size))
        taken, self._free = self._free[:size], self._free[size:]
        return taken


def _pack_bias(matrices: Sequence[Matrix]) -> Tensor | None:
    width = PANEL // len(matrices)
    biases = [
        F.pad(matrix.bias.float(), (0, -matrix.rows % width)).view(-1, width)
        for matrix in matrices
        if matrix.bias is not None
    ]
    return torch.cat(biases, dim=1) if biases else None
