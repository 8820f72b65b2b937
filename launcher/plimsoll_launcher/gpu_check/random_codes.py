"""Random quantized matrices, in each of the layouts that the kernels read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from plimsoll_shard.spec.quantization import Code
from plimsoll_shard.spec.workspace import FP8_BLOCK
from plimsoll_shard.weights.codes import PackedCodes, decode
from plimsoll_shard.weights.matrix import Layout, QuantizedMatrix, QuantizedRows
from plimsoll_shard.weights.random import FP8_NAN

# Between them, they have every kind of code and of scale.
LAYOUTS = {
    "gptq": Layout(Code.INT4, torch.float16, has_zero_points=True),
    "gptq 8": Layout(Code.INT8, torch.float16, has_zero_points=True),
    "int4": Layout(Code.INT4, torch.bfloat16),
    "int8": Layout(Code.INT8, torch.float32),
    "fp8": Layout(Code.FP8, torch.float32),
    "w8a8": Layout(Code.FP8, torch.float32, rounds_inputs=True),
    "nvfp4": Layout(Code.FP4, torch.float8_e4m3fn, has_row_scales=True),
    "mxfp4": Layout(Code.FP4, torch.float8_e8m0fnu),
}


class Quantized(NamedTuple):
    """How a random matrix is quantized."""

    layout: str
    group_size: int
    is_reordered: bool = False


def random_codes(rows: int, layout: Layout, groups: Tensor) -> QuantizedMatrix:
    """Its outputs are a little under half as large as its inputs."""
    shape, levels = (rows, int(groups.max()) + 1), 2**layout.code.bits
    codes = torch.randint(levels, (rows, len(groups)), dtype=torch.uint8)
    if layout.code is Code.FP8:
        codes[codes & FP8_NAN == FP8_NAN] = 0
    zero_points = torch.randint(levels, shape).byte() if layout.has_zero_points else None
    values = decode(layout.code, codes, None if zero_points is None else zero_points[:, groups])
    typical = 2.5 * values.square().mean().sqrt().clamp(min=1)
    scales, row_scales = (0.5 + torch.rand(shape)) / (typical * math.sqrt(len(groups))), None
    if layout.has_row_scales:
        # Down to e4m3's subnormal numbers.
        scales, row_scales = 448 * torch.rand(shape) ** 4, scales[:, 0] / 200
    elif layout.code.is_integer:
        scales *= torch.randn(shape).sign()  # AutoRound's can be negative
    elif layout.rounds_inputs and shape[1] > 1:
        scales = scales[torch.arange(rows) // FP8_BLOCK]
    whole = QuantizedRows(
        PackedCodes.of_bytes(codes, layout.code.bits),
        scales.to(layout.scale_dtype),
        zero_points,
        row_scales,
    )
    return QuantizedMatrix(rows, layout, groups, lambda *rows: [whole.select(slice(*rows))])
