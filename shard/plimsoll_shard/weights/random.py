"""Seeded random weights in a model's own shapes and formats, to compare kernels on.

A matrix's rows are overlapping windows of one short random vector. So it takes no time to draw and
no memory to keep, and gives the same numbers each time it is read.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from plimsoll_shard.spec.decoder import DecoderSpec
from plimsoll_shard.spec.fallback import FallbackSpec
from plimsoll_shard.spec.quantization import Code
from plimsoll_shard.spec.weights import KvScales, LinearWeight, VectorWeight
from plimsoll_shard.spec.workspace import FP8_BLOCK
from plimsoll_shard.weights.codes import PackedCodes, as_integers, decode, offsets
from plimsoll_shard.weights.constant import ConstantLoader
from plimsoll_shard.weights.matrix import FloatMatrix, Matrix, QuantizedMatrix, QuantizedRows

# Each row starts so many elements after the one before. No tile's size is a multiple of it.
_ROW_STEP = 7
FP8_NAN = 0x7F


class RandomLoader(ConstantLoader):
    """A matrix's outputs are about as large as its inputs, so nothing overflows float16."""

    def __init__(
        self,
        spec: DecoderSpec | FallbackSpec,
        dtype: torch.dtype,
        scopes: Mapping[str, str],
        device: torch.device,
    ) -> None:
        super().__init__(spec, dtype, scopes)
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def vector(self, scope: str, weight: VectorWeight) -> Tensor:
        values = self._near_one(*weight.own_shape)
        if weight.item_shape:  # a convolution's taps, whose sum should not grow
            return 2 * (values - 1)
        # A state has to fade slowly, or a kernel that loses it would go unnoticed.
        return values - 4 if weight.name.endswith("A_log") else values

    def kv_scales(self, scope: str, weight: KvScales) -> Tensor:
        return self._near_one(2, len(weight.own))

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix:
        matrix = super().matrix(scope, weight, expert)
        if matrix.bias is not None:
            matrix = replace(matrix, bias=self._near_one(matrix.rows) - 1)
        if isinstance(matrix, QuantizedMatrix):
            return self._with_random_codes(matrix)
        values = torch.randn(_ROW_STEP * matrix.rows + matrix.columns, generator=self._generator)
        whole = _windows(values.div_(math.sqrt(matrix.columns)).to(self._dtype), matrix.columns)
        return FloatMatrix(
            matrix.rows, matrix.columns, lambda start, stop: whole[start:stop].clone(), matrix.bias
        )

    def _with_random_codes(self, matrix: QuantizedMatrix) -> QuantizedMatrix:
        layout, device, groups = matrix.layout, self._device, int(matrix.groups.max()) + 1
        code, starts = layout.code, _ROW_STEP * matrix.rows
        codes = self._bytes(starts + matrix.columns, 2**code.bits)
        if code is Code.FP8:
            codes[codes & FP8_NAN == FP8_NAN] = 0
        size = float(decode(code, codes, None).square().mean().sqrt()) * math.sqrt(matrix.columns)
        # With row scales, the others are 8-bit floats, which cannot be as small.
        scales = self._near_one(starts + groups) / (1 if layout.has_row_scales else size)
        row_scales = self._near_one(matrix.rows) / size
        scale_bits = _windows(as_integers(scales.to(layout.scale_dtype)), groups)
        zero_points = _windows(self._bytes(starts + groups, 5) + (2 ** (code.bits - 1) - 2), groups)
        row_offsets = offsets(range(matrix.rows), 8 * _ROW_STEP)
        # On the device, since the definitions unpack codes wherever they are.
        packed = PackedCodes(codes, code.bits, row_offsets, offsets(range(matrix.columns), 8))
        packed = packed.to(device)

        def read(start: int, stop: int) -> list[QuantizedRows]:
            rows = slice(start, stop)
            # A GPU has a kernel of its own for FP8 whose scales are those of square blocks.
            is_blockwise = layout.rounds_inputs and groups > 1
            scale_rows = torch.arange(start, stop) // (FP8_BLOCK if is_blockwise else 1)
            piece = QuantizedRows(
                packed.select(rows),
                scale_bits[scale_rows].view(layout.scale_dtype),
                zero_points[rows].contiguous() if layout.has_zero_points else None,
                row_scales[rows] if layout.has_row_scales else None,
            )
            return [piece.to(device)]

        return replace(matrix, read=read)

    def _near_one(self, *shape: int) -> Tensor:
        return 0.5 + torch.rand(shape, generator=self._generator)

    def _bytes(self, count: int, limit: int) -> Tensor:
        return torch.randint(limit, (count,), dtype=torch.uint8, generator=self._generator)


def _windows(values: Tensor, width: int) -> Tensor:
    return values.unfold(0, width, _ROW_STEP)
