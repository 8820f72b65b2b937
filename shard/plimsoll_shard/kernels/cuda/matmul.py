"""Matmuls with packed weights: through torch where it is as quick, and otherwise Triton."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from plimsoll_shard.kernels.cuda import dequantization, float8, matmul_kernels
from plimsoll_shard.kernels.cuda.launching import early_launch
from plimsoll_shard.kernels.cuda.matmul_tiles import (
    MIN_SCALED_MM_ROWS,
    MOST_EXACT_ROWS,
    choose_tile,
    min_rows_to_dequantize,
    uses_scaled_mm,
)
from plimsoll_shard.kernels.cuda.packing import pack
from plimsoll_shard.kernels.cuda.scaled_mm import ScaledMatmul
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.operation import NoKernelError
from plimsoll_shard.spec.workspace import DEQUANTIZED_ELEMENTS, FP8_BLOCK, SCALED_MM_ROWS
from plimsoll_shard.weights.matrix import Matrix, layout_of

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels

_DEQUANTIZE_TILE, _DEQUANTIZE_TILE_K = 32, 128
# So many tiles of rows run side by side.
_ROW_TILE_GROUP = 8
_PERMUTE_TILE = 1024


class ExpertRows(NamedTuple):
    """Which rows of a grouped GEMM's result go through which expert's matrix."""

    counts: Tensor  # for each expert, how many rows it has
    sorted_rows: Tensor  # [experts, most tokens]: each expert's rows, and then unused entries
    row_experts: Tensor  # for each row, its expert
    first_expert: int = 0  # the one that `counts` and `sorted_rows` start with

    def of(self, experts: range) -> "ExpertRows":
        own = slice(experts.start, experts.stop)
        return ExpertRows(self.counts[own], self.sorted_rows[own], self.row_experts, experts.start)


class Matmul:
    def __init__(
        self, kernels: "CudaKernels", scratch: Scratch, matrices: Sequence[Matrix], max_rows: int
    ) -> None:
        """With several matrices it is a grouped GEMM."""
        self._gpu, self._cublas, dtype = kernels.gpu, kernels.cublas, kernels.dtype
        self._packed = packed = pack(matrices, dtype, kernels.device, self._gpu)
        self.outputs = matrices[0].rows
        if packed.permutations is not None:
            self._permuted = scratch.reserve(max_rows * packed.k, dtype)
        self._split_k_buffers = kernels.split_k_buffers
        layout, quantization = layout_of(matrices[0]), packed.quantization
        has_blocks = quantization.run == FP8_BLOCK and quantization.run_groups is None
        self.rounds_inputs = (
            bool(layout and layout.rounds_inputs)
            and (quantization.scales is None or has_blocks)
            and self._gpu.has_fp8
            and self._gpu.uses_tensor_cores(dtype)
        )
        self._scaled: ScaledMatmul | None = None
        if self.rounds_inputs:
            shared = copy(scratch)  # a call rounds its input for one or the other
            self._input_codes = scratch.reserve(max_rows * packed.k, torch.uint8)
            self._input_scales = scratch.reserve(max_rows, torch.float32)
            if len(matrices) == 1 and uses_scaled_mm(self._gpu, dtype):
                with suppress(NoKernelError):
                    self._scaled = ScaledMatmul(kernels, shared, packed)
                scratch.used = max(scratch.used, shared.used)
        elif quantization.bits and len(matrices) == 1:
            # Whole tiles keep each slice of the result aligned, which cuBLAS is much quicker for.
            outputs = DEQUANTIZED_ELEMENTS // packed.k // _DEQUANTIZE_TILE * _DEQUANTIZE_TILE
            self._dequantized_outputs = min(self.outputs, outputs)
            self._dequantized = scratch.reserve(self._dequantized_outputs * packed.k, dtype)

    @property
    def weight(self) -> Tensor:
        return self._packed.weights[0]

    def __call__(self, x: Tensor, out: Tensor, experts: ExpertRows | None = None) -> None:
        """With `experts`, `out` may have several consecutive rows for each row of `x`."""
        packed = self._packed
        if packed.permutations is not None:
            x = self._permute(x, len(out), experts)
        if experts is None and not packed.quantization.bits:
            self._cublas(x, self.weight, packed.bias, out)
        elif self.rounds_inputs and self._rows_of_a_matrix(len(out)) > MOST_EXACT_ROWS:
            self._multiply_in_fp8(x, out, experts)
        elif experts is None and len(out) >= min_rows_to_dequantize(self._gpu, out.dtype):
            self._dequantize_for_cublas(x, out)
        else:
            self._triton(x, out, experts)

    def result(self, x: Tensor, buffer: Tensor) -> Tensor:
        """The same for a dense layer. It leaves `buffer` alone where that saves a copy."""
        is_plain = self._packed.bias is None and self._packed.permutations is None
        if self._scaled and is_plain and MIN_SCALED_MM_ROWS <= len(x) <= SCALED_MM_ROWS:
            return self._scaled(x)
        self(x, buffer)
        return buffer

    def _rows_of_a_matrix(self, rows: int) -> int:
        """Routing is uneven, so an expert is expected to have up to twice the average."""
        return min(rows, cdiv(2 * rows, len(self._packed.weights)))

    def _permute(self, x: Tensor, rows: int, experts: ExpertRows | None) -> Tensor:
        packed = self._packed
        out = self._permuted.view(rows, packed.k)
        matmul_kernels.permute_columns[rows, cdiv(packed.k, _PERMUTE_TILE)](
            x,
            x.stride(0),
            packed.permutations,
            experts and experts.row_experts,
            experts.first_expert if experts else 0,
            len(packed.weights),
            out,
            packed.k,
            rows // len(x),
            _PERMUTE_TILE,
            **early_launch(),
        )
        return out

    def _multiply_in_fp8(self, x: Tensor, out: Tensor, experts: ExpertRows | None) -> None:
        scaled = self._scaled if experts is None and len(x) >= MIN_SCALED_MM_ROWS else None
        if scaled and len(x) > SCALED_MM_ROWS:
            for part, own in zip(x.split(SCALED_MM_ROWS), out.split(SCALED_MM_ROWS), strict=True):
                self._multiply_in_fp8(part, own, None)
        elif scaled and self._packed.bias is not None:
            torch.add(scaled(x), self._packed.bias, out=out)
        elif scaled:
            out.copy_(scaled(x))
        else:
            codes, scales = self._input_codes.view(*x.shape), self._input_scales.view(1, len(x))
            float8.quantize_rows(x, codes, scales)
            self._triton(codes.view(torch.float8_e4m3fn), out, experts, scales)

    def _triton(
        self, x: Tensor, out: Tensor, experts: ExpertRows | None, x_scales: Tensor | None = None
    ) -> None:
        packed, rows, gpu = self._packed, len(out), self._gpu
        matrices = len(packed.weights)
        bits, is_grouped = packed.quantization.bits or 16, experts is not None
        tile = choose_tile(gpu, x.dtype, bits, self._rows_of_a_matrix(rows), is_grouped)
        # However the rows are routed, an expert that has any wastes less than one tile.
        in_use = min(matrices, rows)
        row_tiles = in_use + (rows - in_use) // tile.rows
        column_tiles, group = cdiv(self.outputs, tile.columns), min(row_tiles, _ROW_TILE_GROUP)
        splits = tile.splits(gpu, row_tiles * column_tiles, packed.k)
        matmul_kernels.matmul[group, column_tiles * splits, cdiv(row_tiles, group)](
            x,
            x.stride(0),
            x_scales,
            rows,
            experts and experts.counts,
            experts and experts.sorted_rows,
            packed.weights if x_scales is None else packed.weights.view(x.dtype),
            *packed.quantization,
            gpu.has_fp8,
            packed.bias,
            out,
            out.stride(0),
            *self._split_k_buffers,
            splits,
            self.outputs,
            packed.k,
            matrices,
            next_power_of_2(matrices),
            experts.sorted_rows.shape[1] if experts else 0,
            rows // len(x),
            tile.rows,
            tile.columns,
            tile.depth,
            tile.stages,
            num_warps=tile.warps,
            # On an H100, an early launch makes a grouped GEMM slower.
            **({} if is_grouped else early_launch()),
        )

    def _dequantize_for_cublas(self, x: Tensor, out: Tensor) -> None:
        packed = self._packed
        for first in range(0, self.outputs, self._dequantized_outputs):
            stop = min(first + self._dequantized_outputs, self.outputs)
            weight = self._dequantized.view(stop - first, packed.k)
            grid = cdiv(packed.k, _DEQUANTIZE_TILE_K), cdiv(stop - first, _DEQUANTIZE_TILE)
            dequantization.dequantize[grid](
                packed.weights,
                *packed.quantization,
                self._gpu.has_fp8,
                weight,
                first,
                stop,
                self.outputs,
                packed.k,
                _DEQUANTIZE_TILE,
                _DEQUANTIZE_TILE_K,
            )
            bias = None if packed.bias is None else packed.bias[first:stop]
            self._cublas(x, weight, bias, out[:, first:stop])
