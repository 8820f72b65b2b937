"""A weight matrix that is read a few rows at a time, so that loading needs little spare memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PIECE_ELEMENTS = 2**20


@dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    read: Callable[[int, int], Tensor]
    bias: Tensor | None = None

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
