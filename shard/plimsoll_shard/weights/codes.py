"""Quantized weights as a checkpoint packs them, and what their codes mean."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from plimsoll_shard.spec.quantization import Code

_INTEGER_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PackedCodes(NamedTuple):
    """Code [r, c] starts at bit `row_offsets[r] + column_offsets[c]` of `data`, lowest bit first.

    That describes the packing of every format, so a back end can repack them all in one pass.
    """

    data: Tensor  # uint8, flat
    bits: int
    row_offsets: Tensor  # int32
    column_offsets: Tensor  # int32

    @classmethod
    def of_rows(cls, rows: Tensor, bits: int | None = None, columns: range | None = None) -> Self:
        """Each row of the tensor holds a row's codes in order. By default, each element is one."""
        bits, row_bits = bits or 8 * rows.itemsize, 8 * rows.itemsize * rows.shape[1]
        columns = columns or range(row_bits // bits)
        data = rows.contiguous().view(-1).view(torch.uint8)
        return cls(data, bits, offsets(range(len(rows)), row_bits), offsets(columns, bits))

    @classmethod
    def of_bytes(cls, rows: Tensor, bits: int) -> Self:
        """Each byte holds one code, in its lowest bits."""
        return cls.of_rows(rows)._replace(bits=bits)

    def to(self, device: torch.device) -> Self:
        data, bits, rows, columns = self
        return type(self)(data.to(device), bits, rows.to(device), columns.to(device))

    def select(
        self, rows: slice | Tensor = slice(None), columns: slice | Tensor = slice(None)
    ) -> Self:
        data, bits, row_offsets, column_offsets = self
        return type(self)(data, bits, row_offsets[rows], column_offsets[columns])

    def unpack(self) -> Tensor:
        """A uint8 for each code of 4 or 8 bits."""
        starts = self.row_offsets[:, None] + self.column_offsets
        codes = self.data[starts >> 3]
        return codes if self.bits == 8 else codes >> (starts & 4).byte() & 15


def offsets(items: range, stride: int) -> Tensor:
    return torch.arange(items.start, items.stop, dtype=torch.int32) * stride


def as_integers(floats: Tensor) -> Tensor:
    """The same bits. torch can index and copy these on any device, unlike 8-bit floats."""
    return floats.view(_INTEGER_TYPES[floats.itemsize])


def decode(code: Code, codes: Tensor, zero_points: Tensor | None) -> Tensor:
    """The float32 value of each uint8 code, before it is scaled."""
    if code is Code.FP8:
        return codes.view(torch.float8_e4m3fn).float()
    if code is Code.FP4:
        # With its sign, exponent and mantissa in place, it is an e4m3 of 2 ** -6 times the value.
        return decode(Code.FP8, (codes & 8) << 4 | (codes & 7) << 2, None) * 64
    return codes.float() - (2 ** (code.bits - 1) if zero_points is None else zero_points)
