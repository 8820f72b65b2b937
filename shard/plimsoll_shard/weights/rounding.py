"""Quantizes floats as they load: round-to-nearest, symmetric, with one scale for each row."""

import torch

from plimsoll_shard.spec.quantization import Code
from plimsoll_shard.weights.codes import PackedCodes
from plimsoll_shard.weights.matrix import (
    PIECE_ELEMENTS,
    FloatMatrix,
    Layout,
    QuantizedMatrix,
    QuantizedRows,
    as_slice,
    split_rows,
)

_LARGEST = {Code.INT8: 127, Code.FP8: torch.finfo(torch.float8_e4m3fn).max}


def round_rows(matrix: FloatMatrix, code: Code, columns: range) -> QuantizedMatrix:
    """Only `columns` are kept. The scale is the whole row's, and so the same on any shard count."""

    def round_piece(rows: range) -> QuantizedRows:
        floats = matrix.read(rows.start, rows.stop)
        largest = floats.abs().amax(dim=1, keepdim=True).float()
        scales = torch.where(largest > 0, largest / _LARGEST[code], 1)
        levels = floats[:, as_slice(columns)] / scales
        if code is Code.FP8:
            return QuantizedRows(PackedCodes.of_rows(levels.to(torch.float8_e4m3fn)), scales)
        return QuantizedRows(PackedCodes.of_rows(levels.round_().add_(128).byte()), scales)

    def read(start: int, stop: int) -> list[QuantizedRows]:
        return list(
            map(round_piece, split_rows(range(start, stop), matrix.columns, PIECE_ELEMENTS))
        )

    one_group = torch.zeros(len(columns), dtype=torch.int64)
    return QuantizedMatrix(matrix.rows, Layout(code, torch.float32), one_group, read)
