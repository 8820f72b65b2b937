"""A weight matrix that is read a few rows at a time, so that loading needs little spare memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

PIECE_ELEMENTS = 2**20


class Part(NamedTuple):
    """What one rank takes of a stored matrix."""

    shape: tuple[int, int]  # of all of it
    rows: range
    columns: range


def as_slice(items: range) -> slice:
    return slice(items.start, items.stop)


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

    def in_floats(self) -> "Matrix":
        if (how := self.quantization) is None:
            return self

        def read(start: int, stop: int) -> Tensor:
            scales, zeros = how.read(start, stop)
            return (self.read(start, stop) - zeros[:, how.groups]) * scales[:, how.groups]

        return replace(self, read=read, quantization=None)

    def is_grouped_like(self, other: "Matrix") -> bool:
        ours, theirs = self.quantization, other.quantization
        if ours is None or theirs is None:
            return ours is theirs
        return ours.bits == theirs.bits and torch.equal(ours.groups, theirs.groups)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """One above the other. They must be grouped alike."""

    def overlaps(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        for index, part in enumerate(parts):
            if start < part.rows and stop > 0:
                yield index, max(start, 0), min(stop, part.rows)
            start, stop = start - part.rows, stop - part.rows

    def read(start: int, stop: int) -> Tensor:
        return torch.cat([parts[index].read(*rows) for index, *rows in overlaps(start, stop)])

    def read_groups(start: int, stop: int) -> tuple[Tensor, Tensor]:
        pieces = [hows[index].read(*rows) for index, *rows in overlaps(start, stop)]
        scales, zeros = zip(*pieces, strict=True)
        return torch.cat(scales), torch.cat(zeros)

    hows = [part.quantization for part in parts if part.quantization]
    biases = [part.bias for part in parts if part.bias is not None]
    return Matrix(
        sum(part.rows for part in parts),
        parts[0].columns,
        read,
        torch.cat(biases) if biases else None,
        replace(hows[0], read=read_groups) if hows else None,
    )
