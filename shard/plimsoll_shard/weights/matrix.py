"""A weight matrix that is read a few rows at a time, so that loading needs little spare memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PIECE_ELEMENTS = 2**20


@dataclass(frozen=True)
class Quantization:
    """weight[r, c] = (code[r, c] - zeros[r, groups[c]]) * scales[r, groups[c]]"""

    bits: int  # 4 or 8
    # int64, from 0 with none left out. Groups may be of any sizes, and their columns anywhere.
    groups: Tensor
    # Of rows `start` to `stop`: the scales, and the zeros, which are whole and from 0 to 2 ** bits.
    # Both are float32, with a column for each group.
    read: Callable[[int, int], tuple[Tensor, Tensor]]

    def in_runs(self, length: int) -> tuple[Tensor, Tensor]:
        """Sort the columns by group, and pad each group to whole runs of `length`.

        Return the column at each place, or -1 for padding, and the group of each run.
        """
        sizes = self.groups.bincount()
        runs = -(-sizes // length)
        padding = runs * length - sizes
        groups, columns = self.groups.sort(stable=True)
        order = torch.full((int(runs.sum()) * length,), -1)
        order[torch.arange(len(columns)) + (padding.cumsum(0) - padding)[groups]] = columns
        return order, torch.arange(len(sizes)).repeat_interleave(runs)


@dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    # Gives floats, or if the matrix is quantized, a uint8 code for each weight.
    read: Callable[[int, int], Tensor]
    bias: Tensor | None = None
    # Matrices that make one product (gate and up) have the same bits and groups.
    quantization: Quantization | None = None

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Yield (first row, rows). Every piece but the last has a `multiple` of rows."""
        height = max(1, PIECE_ELEMENTS // (self.columns * multiple)) * multiple
        for start in range(0, self.rows, height):
            yield start, self.read(start, min(start + height, self.rows))


def stack(parts: Sequence[Matrix]) -> Matrix:
    def read(start: int, stop: int) -> Tensor:
        pieces = []
        for part in parts:
            if start < part.rows and stop > 0:
                pieces.append(part.read(max(start, 0), min(stop, part.rows)))
            start, stop = start - part.rows, stop - part.rows
        return torch.cat(pieces)

    biases = [part.bias for part in parts if part.bias is not None]
    rows = sum(part.rows for part in parts)
    return Matrix(rows, parts[0].columns, read, torch.cat(biases) if biases else None)
