"""Large dense matmuls of FP8 weights and FP8 activations, through torch's `scaled_mm`."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from plimsoll_proto.sizes import round_up
from plimsoll_shard.kernels.cuda import float8
from plimsoll_shard.kernels.cuda.packing import PackedWeights
from plimsoll_shard.kernels.cuda.scratch import Scratch
from plimsoll_shard.kernels.operation import NoKernelError
from plimsoll_shard.spec.workspace import FP8_BLOCK, SCALED_MM_ROWS

if TYPE_CHECKING:
    from plimsoll_shard.kernels.cuda.kernels import CudaKernels

# Rows are padded to a multiple of this. cuBLAS needs one of 4, and warmup has fewer sizes to try.
_ROW_MULTIPLE = 16


class ScaledMatmul:
    def __init__(self, kernels: "CudaKernels", scratch: Scratch, packed: PackedWeights) -> None:
        """Raises NoKernelError unless there is a scale for each row, or for each square block."""
        quantization, (outputs, k) = packed.quantization, packed.weights.shape[1:]
        if outputs % FP8_BLOCK or k % FP8_BLOCK:
            raise NoKernelError
        if quantization.scales is None:
            assert quantization.row_scales is not None
            self._scales, self._groups = quantization.row_scales, 1
            self._recipes = F.ScalingType.RowWise, F.ScalingType.RowWise
        else:
            by_block = quantization.scales[0].view(k // FP8_BLOCK, -1, FP8_BLOCK)
            if not torch.equal(by_block, by_block[:, :, :1].expand_as(by_block)):
                raise NoKernelError
            scales = by_block[:, :, 0].view(getattr(torch, str(quantization.scale_type))).float()
            self._groups = len(scales)
            self._scales = F.pad(scales.T, (0, -self._groups % 4)).contiguous().T
            self._recipes = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        self._weight, self._cublas = packed.weights[0].view(torch.float8_e4m3fn), kernels.cublas
        rows = round_up(min(kernels.max_rows, SCALED_MM_ROWS), _ROW_MULTIPLE)
        self._codes = scratch.reserve(rows * k, torch.uint8)
        self._input_scales = scratch.reserve(rows * self._groups, torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` has at most SCALED_MM_ROWS rows. The result is new, since torch takes no `out`."""
        rows = round_up(len(x), _ROW_MULTIPLE)
        if untried := self._cublas.untried_rows((self._weight.shape, self._groups), rows):
            # The largest goes first. torch's allocator would keep a block for each larger result.
            for each in range(rows, untried.start - 1, -_ROW_MULTIPLE):
                self._multiply(*self._inputs(each))
        codes, scales = self._inputs(rows)
        float8.quantize_rows(x, codes, scales)
        return self._multiply(codes, scales)[: len(x)]

    def _inputs(self, rows: int) -> tuple[Tensor, Tensor]:
        codes = self._codes.view(rows, self._weight.shape[1])
        return codes, self._input_scales.view(self._groups, rows)

    def _multiply(self, codes: Tensor, scales: Tensor) -> Tensor:
        (input_recipe, recipe), is_by_row = self._recipes, self._groups == 1
        return F.scaled_mm(
            codes.view(torch.float8_e4m3fn),
            self._weight.T,
            scales.view(-1, 1) if is_by_row else scales.T,
            input_recipe,
            self._scales,
            recipe,
            use_fast_accum=is_by_row,
        )
