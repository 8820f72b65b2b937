"""Weights rearranged once, at load, into the panels that the kernels stream through."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_proto.sizes import MIB, ceil_div, round_up
from plimsoll_shard.memory.pages import map_pages
from plimsoll_shard.ops.cpu._kernels import PANEL
from plimsoll_shard.weights.matrix import Matrix

_REGION_BYTES = 256 * MIB


class Packer:
    """Lays matrices end to end in huge pages, in the order that a step reads them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pack = 2 if dtype == torch.bfloat16 else 1
        self._room = torch.empty(0, dtype=dtype)

    def pack(self, matrices: list[Matrix]) -> tuple[Tensor, Tensor | None]:
        """Return panels and bias. Matrices of one shape get an equal part of each panel."""
        width = PANEL // len(matrices)
        count = ceil_div(matrices[0].rows, width)
        depth = round_up(matrices[0].columns, self._pack)
        panels = self._take(count * depth * PANEL).view(count, -1, len(matrices), width, self._pack)
        for index, matrix in enumerate(matrices):
            for start, piece in matrix.pieces(width):
                padded = F.pad(piece, (0, depth - matrix.columns, 0, -len(piece) % width))
                cut = padded.view(-1, width, depth // self._pack, self._pack).transpose(1, 2)
                panels[start // width : start // width + len(cut), :, index] = cut
        biases = [
            F.pad(matrix.bias, (0, -matrix.rows % width)).view(count, width)
            for matrix in matrices
            if matrix.bias is not None
        ]
        return panels, torch.cat(biases, dim=1) if biases else None

    def _take(self, elements: int) -> Tensor:
        if elements > len(self._room):
            # The part of a region that is never written takes no memory.
            size = max(_REGION_BYTES, elements * self._dtype.itemsize)
            self._room = map_pages(size).view(self._dtype)
        taken, self._room = self._room[:elements], self._room[elements:]
        return taken
