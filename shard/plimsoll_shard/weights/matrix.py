"""A weight matrix that is read a few rows at a time, so that loading needs little spare memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

PIECE_ELEMENTS = 2**20


class MatrixSlice(NamedTuple):
    """The rows and columns of a stored matrix that one rank loads."""

    full_shape: tuple[int, int]
    rows: range
    columns: range


def as_slice(items: range) -> slice:
    return slice(items.start, items.stop)


@dataclass(frozen=True)
class Quantization:
    """weight[r, c] = (code[r, c] - zeros[r, groups[c]]) * scales[r, groups[c]]"""

    bits: int  # 4 or 8
    # Each column's group, as GPTQ's g_idx: int64, numbered from 0 with no gaps. Groups may differ
    # in size, and a group's columns need not be adjacent.
    groups: Tensor
    # Gives the scales and the zero points of rows `start` to `stop`. Both are float32, with a
    # column for each group. Zero points are whole numbers from 0 to 2 ** bits.
    read_groups: Callable[[int, int], tuple[Tensor, Tensor]]

    def sort_and_pad_groups(self, length: int) -> tuple[Tensor, Tensor]:
        """Order the columns so that each run of `length` columns is within one group.

        Return the columns in that order, with -1 for padding, and the group of each run.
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
    """A linear layer's weight, [outputs, inputs]. It stays in its file until `read` is called."""

    rows: int
    columns: int
    # Gives rows `start` to `stop`: floats, or a uint8 code for each weight if it is quantized.
    read: Callable[[int, int], Tensor]
    bias: Tensor | None = None
    # Matrices that are fused into one matmul, such as gate and up, have the same bits and groups.
    quantization: Quantization | None = None

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
        """Yield (first row, rows). Each piece but the last has a multiple of `multiple` rows."""
        height = max(1, PIECE_ELEMENTS // (self.columns * multiple)) * multiple
        for start in range(0, self.rows, height):
            yield start, self.read(start, min(start + height, self.rows))

    def dequantize(self) -> "Matrix":
        if (quantization := self.quantization) is None:
            return self

        def read(start: int, stop: int) -> Tensor:
            scales, zeros = quantization.read_groups(start, stop)
            groups = quantization.groups
            return (self.read(start, stop) - zeros[:, groups]) * scales[:, groups]

        return replace(self, read=read, quantization=None)

    def has_same_groups(self, other: "Matrix") -> bool:
        ours, theirs = self.quantization, other.quantization
        if ours is None or theirs is None:
            return ours is theirs
        return ours.bits == theirs.bits and torch.equal(ours.groups, theirs.groups)


def concat_rows(parts: Sequence[Matrix]) -> Matrix:
    """Fuse matrices that have the same inputs. If quantized, they must have the same groups."""

    def overlaps(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each part that has some of these rows: its index, and the start and stop within it."""
        for index, part in enumerate(parts):
            if start < part.rows and stop > 0:
                yield index, max(start, 0), min(stop, part.rows)
            start, stop = start - part.rows, stop - part.rows

    def read(start: int, stop: int) -> Tensor:
        return torch.cat([parts[index].read(*rows) for index, *rows in overlaps(start, stop)])

    def read_groups(start: int, stop: int) -> tuple[Tensor, Tensor]:
        pieces = [quantizations[index].read_groups(*rows) for index, *rows in overlaps(start, stop)]
        scales, zeros = zip(*pieces, strict=True)
        return torch.cat(scales), torch.cat(zeros)

    quantizations = [part.quantization for part in parts if part.quantization]
    biases = [part.bias for part in parts if part.bias is not None]
    return Matrix(
        sum(part.rows for part in parts),
        parts[0].columns,
        read,
        torch.cat(biases) if biases else None,
        replace(quantizations[0], read_groups=read_groups) if quantizations else None,
    )
