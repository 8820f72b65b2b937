"""Random weights and activations for testing tuned operations against their definitions."""

import math
from dataclasses import replace
from itertools import cycle

import torch

from plimsoll_launcher.gpu_check import random_codes as gpu_check
from plimsoll_proto.sizes import round_up
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.experts import Expert
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.weights.matrix import FloatMatrix, layout_of

CPU = torch.device("cpu")
MAX_ROWS = 700
# Builds the definitions, in float32.
EXACT = Kernels(torch.float32, CPU, MAX_ROWS)


def random_matrix(kernels, rows, columns, has_bias=False):
    """Its values are exact in the kernels' dtype, so that only the arithmetic can differ."""
    weight = (torch.randn(rows, columns) / math.sqrt(columns)).to(kernels.dtype)
    bias = torch.randn(rows) if has_bias else None
    return FloatMatrix(rows, columns, lambda start, stop: weight[start:stop], bias)


def random_codes(rows, layout, groups, has_bias=False):
    matrix = gpu_check.random_codes(rows, gpu_check.LAYOUTS[layout], groups)
    return replace(matrix, bias=torch.randn(rows) if has_bias else None)


def shuffled(groups):
    return groups[torch.randperm(len(groups))]


GROUPINGS = {
    "one": lambda inputs: torch.zeros(inputs, dtype=torch.long),
    "of 16": lambda inputs: torch.arange(inputs) // 16,
    "of 64": lambda inputs: torch.arange(inputs) // 64,
    "cut inside a group": lambda inputs: (torch.arange(inputs) + 123) // 128,
    "activation order": lambda inputs: shuffled(torch.arange(inputs) // 21),
}


def random_weights(kernels, layout, inputs, *outputs):
    """Matrices that one matmul can take together, in activation order if they are quantized."""
    groups = GROUPINGS["activation order"](inputs)
    return [
        random_codes(rows, layout, groups) if layout else random_matrix(kernels, rows, inputs)
        for rows in outputs
    ]


def empty_activations(kernels, rows, width):
    """NaN, in rows that are padded with zeros as a layer's buffers are."""
    stride = round_up(width, kernels.row_multiple)
    return torch.zeros(rows, stride, dtype=kernels.activation_dtype)[:, :width].fill_(math.nan)


def random_activations(kernels, rows, width):
    return empty_activations(kernels, rows, width).normal_()


def integer_block(kernels, matrix):
    """The most inputs that share a scale when they are rounded for this matrix, or 0."""
    layout = layout_of(matrix)
    if not layout or not kernels.library.has_integer_inputs(_kernels.Code[layout.code.value]):
        return 0
    has_vnni = "vnni" in kernels.name or "bf16" in kernels.name
    return 32 if layout.code.bits == 4 and not has_vnni else 64


def as_multiplied(kernels, matrix, x):
    """The activations that a CPU kernel multiplies by this matrix, rounded as it rounds them."""
    x = x.float().clone()
    if size := integer_block(kernels, matrix):
        for group in matrix.groups.unique():
            for block in (matrix.groups == group).nonzero()[:, 0].split(size):
                scales = x[:, block].abs().amax(dim=1, keepdim=True).clamp(min=1e-30) * (1 / 127)
                scales = (scales.view(torch.int32) & ~3).view(torch.float32)
                x[:, block] = (x[:, block] * (1 / scales)).round() * scales
    return x


def assert_close(actual, expected, rounding=torch.float32):
    tolerance = max(2e-5, torch.finfo(rounding).eps)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def random_experts(kernels, layout, width, inner, count):
    if layout == "mixed":
        layouts = cycle(["nvfp4", None, "gptq", "gptq"])
        shapes = (width, inner), (width, inner), (inner, width)
        return [
            Expert(*(random_weights(kernels, next(layouts), *shape)[0] for shape in shapes))
            for _ in range(count)
        ]
    return [
        Expert(
            *random_weights(kernels, layout, width, inner, inner),
            *random_weights(kernels, layout, inner, width),
        )
        for _ in range(count)
    ]
