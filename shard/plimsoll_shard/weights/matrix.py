"""A weight matrix that is read a few rows at a time, so that loading needs little spare memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plimsoll_shard.spec.quantization import Code
from plimsoll_shard.weights.codes import PackedCodes, as_integers, decode

PIECE_ELEMENTS = 2**20
# Packed codes are read in larger pieces, since a few rows of GPTQ's touch every page of the tensor.
PIECE_CODES = 2**25


class MatrixSlice(NamedTuple):
    """The rows and columns of a stored matrix that one rank loads."""

    full_shape: tuple[int, int]
    rows: range
    columns: range


class Stack(NamedTuple):
    """One expert's place in a tensor that stacks the matrices of them all."""

    experts: int
    expert: int
    is_transposed: bool = False


def as_slice(items: range) -> slice:
    return slice(items.start, items.stop)


def split_rows(rows: range, columns: int, elements: int, multiple: int = 1) -> Iterator[range]:
    """Runs of about `elements`. Each but the last has a multiple of `multiple` rows."""
    height = max(1, elements // (columns * multiple)) * multiple
    return (rows[start : start + height] for start in range(0, len(rows), height))


@dataclass(frozen=True)
class FloatMatrix:
    """A linear layer's weight, [outputs, inputs]. It stays in its file until `read` is called."""

    rows: int
    columns: int
    read: Callable[[int, int], Tensor]  # gives rows `start` to `stop`
    bias: Tensor | None = None

    def pieces(
        self, multiple: int = 1, elements: int | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield (first row, rows). Each piece but the last has a multiple of `multiple` rows."""
        for rows in split_rows(
            range(self.rows), self.columns, elements or PIECE_ELEMENTS, multiple
        ):
            yield rows.start, self.read(rows.start, rows.stop)


class Layout(NamedTuple):
    """What a quantized matrix holds in memory, on every back end."""

    code: Code
    scale_dtype: torch.dtype  # float32, float16, bfloat16, float8_e4m3fn or float8_e8m0fnu
    # Without them, an integer's zero point is the middle of its range.
    has_zero_points: bool = False
    has_row_scales: bool = False
    rounds_inputs: bool = False  # as in QuantizedFormat


class QuantizedRows(NamedTuple):
    """weight[r, c] = decode(codes[r, c], zero_points[r, g]) * scales[r, g] * row_scales[r]

    g is the group of column c.
    """

    codes: PackedCodes
    scales: Tensor  # [rows, groups]
    zero_points: Tensor | None = None  # uint8 [rows, groups]
    row_scales: Tensor | None = None  # float32 [rows]

    def select(self, rows: slice | Tensor) -> "QuantizedRows":
        zero_points, row_scales = (x if x is None else x[rows] for x in self[2:])
        scales = as_integers(self.scales)[rows].view(self.scales.dtype)
        return QuantizedRows(self.codes.select(rows), scales, zero_points, row_scales)

    def to(self, device: torch.device) -> "QuantizedRows":
        zero_points, row_scales = (x if x is None else x.to(device) for x in self[2:])
        scales = as_integers(self.scales).to(device).view(self.scales.dtype)
        return QuantizedRows(self.codes.to(device), scales, zero_points, row_scales)

    def dequantize(self, code: Code, groups: Tensor) -> Tensor:
        scales = self.scales.float()
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]
        zero_points = None if self.zero_points is None else self.zero_points[:, groups]
        return decode(code, self.codes.unpack(), zero_points) * scales[:, groups]


@dataclass(frozen=True)
class QuantizedMatrix:
    """A quantized linear layer's weight, of any format."""

    rows: int
    layout: Layout
    # Each column's group, as GPTQ's g_idx: int64, numbered from 0 with no gaps. Groups may differ
    # in size, and a group's columns need not be adjacent.
    groups: Tensor
    # Gives rows `start` to `stop`, in as many pieces as they have sources.
    read: Callable[[int, int], Sequence[QuantizedRows]]
    bias: Tensor | None = None

    @property
    def columns(self) -> int:
        return len(self.groups)

    def pieces(self, elements: int | None = None) -> Iterator[tuple[int, QuantizedRows]]:
        """Yield (first row, rows)."""
        for rows in split_rows(range(self.rows), self.columns, elements or PIECE_CODES):
            pieces = self.read(rows.start, rows.stop)
            starts = accumulate((len(piece.scales) for piece in pieces), initial=rows.start)
            yield from zip(starts, pieces, strict=False)

    def dequantize(self) -> FloatMatrix:
        def read(start: int, stop: int) -> Tensor:
            code, groups = self.layout.code, self.groups
            return torch.cat([piece.dequantize(code, groups) for piece in self.read(start, stop)])

        return FloatMatrix(self.rows, self.columns, read, self.bias)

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


Matrix = FloatMatrix | QuantizedMatrix


def as_floats(matrix: Matrix) -> FloatMatrix:
    return matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix


def select_rows(matrix: Matrix, rows: Tensor) -> Matrix:
    """The matrix that has these rows of another, in this order."""

    def read(start: int, stop: int) -> Any:
        wanted = rows[start:stop]
        first, end = int(wanted.min()), int(wanted.max()) + 1
        if isinstance(matrix, FloatMatrix):
            return matrix.read(first, end)[wanted - first]
        pieces = matrix.read(first, end)
        starts = torch.tensor([*accumulate((len(x.scales) for x in pieces), initial=first)])
        # Each run of rows that lie in one piece becomes a piece.
        owners = torch.searchsorted(starts, wanted, right=True) - 1
        owners, counts = owners.unique_consecutive(return_counts=True)
        runs = zip(owners.tolist(), wanted.split(counts.tolist()), strict=True)
        return [pieces[owner].select(run - starts[owner]) for owner, run in runs]

    bias = None if matrix.bias is None else matrix.bias[rows]
    if isinstance(matrix, FloatMatrix):
        return FloatMatrix(len(rows), matrix.columns, read, bias)
    return replace(matrix, rows=len(rows), read=read, bias=bias)


def layout_of(matrix: Matrix) -> Layout | None:
    return matrix.layout if isinstance(matrix, QuantizedMatrix) else None


def can_fuse(*matrices: Matrix) -> bool:
    """Whether one matmul can multiply them all by the same input."""
    return len(set(map(_fusion_key, matrices))) == 1


def fuse(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Concatenate the rows of neighbours that can be fused. Usually that leaves one matrix."""
    return [_concat_rows(list(alike)) for _, alike in groupby(matrices, _fusion_key)]


def _fusion_key(matrix: Matrix) -> tuple[Layout, bytes] | None:
    if isinstance(matrix, FloatMatrix):
        return None
    return matrix.layout, matrix.groups.numpy().tobytes()


def _concat_rows(parts: Sequence[Matrix]) -> Matrix:
    if len(parts) == 1:
        return parts[0]

    def read(start: int, stop: int) -> Any:
        pieces: list[Any] = []
        for part in parts:
            if start < part.rows and stop > 0:
                pieces.append(part.read(max(start, 0), min(stop, part.rows)))
            start, stop = start - part.rows, stop - part.rows
        if isinstance(parts[0], QuantizedMatrix):
            return list(chain(*pieces))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)  # which would copy it

    biases = [part.bias for part in parts if part.bias is not None]
    rows, bias = sum(part.rows for part in parts), torch.cat(biases) if biases else None
    if isinstance(first := parts[0], FloatMatrix):
        return FloatMatrix(rows, first.columns, read, bias)
    return QuantizedMatrix(rows, first.layout, first.groups, read, bias)
