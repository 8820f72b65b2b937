"""Made-up weights in a model's own shapes and formats, for the check of its kernels at startup."""

from collections.abc import Mapping

import torch
from torch import Tensor

from plimsoll_shard.spec.decoder import DecoderSpec
from plimsoll_shard.spec.fallback import FallbackSpec
from plimsoll_shard.spec.quantization import QuantizedFormat
from plimsoll_shard.spec.weights import KvScales, LinearWeight, VectorWeight
from plimsoll_shard.weights.codes import PackedCodes
from plimsoll_shard.weights.groups import count_groups
from plimsoll_shard.weights.matrix import (
    FloatMatrix,
    Layout,
    Matrix,
    QuantizedMatrix,
    QuantizedRows,
    as_slice,
)


class ConstantLoader:
    def __init__(
        self, spec: DecoderSpec | FallbackSpec, dtype: torch.dtype, scopes: Mapping[str, str]
    ) -> None:
        """`scopes` maps each layer that is loaded to the layer whose formats it takes."""
        self._spec, self._dtype, self._scopes = spec, dtype, scopes

    def has(self, scope: str, weight: LinearWeight) -> bool:
        return False

    def vector(self, scope: str, weight: VectorWeight) -> Tensor:
        return torch.ones(weight.own_shape)

    def kv_scales(self, scope: str, weight: KvScales) -> Tensor:
        return torch.ones(2, len(weight.own))

    def matrix(self, scope: str, weight: LinearWeight, expert: int = 0) -> Matrix:
        rows, columns = len(weight.rows), len(weight.columns)
        bias = torch.zeros(rows) if weight.has_bias else None
        if quantized := self._spec.format_of(self._scopes.get(scope, scope), weight, expert):
            return self._quantized(weight, quantized, bias)

        def read(start: int, stop: int) -> Tensor:
            return torch.full((stop - start, columns), 1 / weight.inputs, dtype=self._dtype)

        return FloatMatrix(rows, columns, read, bias)

    def _quantized(
        self, weight: LinearWeight, quantized: QuantizedFormat, bias: Tensor | None
    ) -> QuantizedMatrix:
        own = torch.arange(weight.inputs)[as_slice(weight.columns)]
        in_order = own // (quantized.group_size or weight.inputs)
        scattered = own % count_groups(quantized, weight.inputs)
        own_groups, groups = (scattered if quantized.is_reordered else in_order).unique(
            return_inverse=True
        )
        has_zero_points, has_row_scales = quantized.has_zero_points, quantized.has_global_scale
        layout = Layout(
            quantized.code,
            self._scale_dtype(quantized),
            has_zero_points,
            has_row_scales,
            quantized.rounds_inputs,
        )
        # Every weight is zero.
        is_offset = quantized.code.is_integer and not has_zero_points
        code = torch.tensor([2 ** (quantized.code.bits - 1) * is_offset], dtype=torch.uint8)

        def read(start: int, stop: int) -> list[QuantizedRows]:
            shape = stop - start, len(own_groups)
            offsets = (torch.zeros(size, dtype=torch.int32) for size in (shape[0], len(groups)))
            codes = PackedCodes(code, quantized.code.bits, *offsets)
            scales = torch.ones(shape).to(layout.scale_dtype)
            zero_points = torch.zeros(shape, dtype=torch.uint8) if has_zero_points else None
            row_scales = torch.ones(shape[0]) if has_row_scales else None
            return [QuantizedRows(codes, scales, zero_points, row_scales)]

        return QuantizedMatrix(len(weight.rows), layout, groups, read, bias)

    def _scale_dtype(self, quantized: QuantizedFormat) -> torch.dtype:
        """The usual one. Only the checkpoint's tensors tell for sure."""
        if quantized.scale_bytes == 1:
            return torch.float8_e4m3fn if quantized.has_global_scale else torch.float8_e8m0fnu
        if quantized.scale_bytes == 4:
            return torch.float32
        if self._spec.quantization.is_at_load:
            return torch.bfloat16
        is_half = self._spec.dtype == "float16" or self._spec.quantization.method in ("gptq", "awq")
        return torch.float16 if is_half else torch.bfloat16
