"""Random weights and activations for testing tuned operations against their definitions."""

import math

import torch

from plimsoll_proto.sizes import round_up
from plimsoll_shard.kernels.experts import Expert
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.weights.matrix import Matrix, Quantization

CPU = torch.device("cpu")
MAX_ROWS = 700
# Builds the definitions, in float32.
EXACT = Kernels(torch.float32, CPU, MAX_ROWS)


def random_matrix(kernels, rows, columns, has_bias=False):
    """Its values are exact in the kernels' dtype, so that only the arithmetic can differ."""
    weight = (torch.randn(rows, columns) / math.sqrt(columns)).to(kernels.dtype)
    bias = torch.randn(rows) if has_bias else None
    return Matrix(rows, columns, lambda start, stop: weight[start:stop], bias)


def random_codes(rows, bits, groups, has_bias=False):
    shape = rows, int(groups.max()) + 1
    codes = torch.randint(2**bits, (rows, len(groups)), dtype=torch.uint8)
    scales = torch.randn(shape) / 2**bits / math.sqrt(len(groups))
    zeros = torch.randint(2**bits + 1, shape).float()
    zeros[::3, 0], zeros[1::3, 0] = 0, 2**bits
    how = Quantization(bits, groups, lambda start, stop: (scales[start:stop], zeros[start:stop]))
    bias = torch.randn(rows) if has_bias else None
    return Matrix(rows, len(groups), lambda start, stop: codes[start:stop], bias, how)


def shuffled(groups):
    return groups[torch.randperm(len(groups))]


GROUPINGS = {
    "one": lambda inputs: torch.zeros(inputs, dtype=torch.long),
    "of 64": lambda inputs: torch.arange(inputs) // 64,
    "cut inside a group": lambda inputs: (torch.arange(inputs) + 123) // 128,
    "activation order": lambda inputs: shuffled(torch.arange(inputs) // 21),
}


def random_weights(kernels, bits, inputs, *outputs):
    """Matrices that one matmul can take together, in activation order if `bits` is not 0."""
    groups = GROUPINGS["activation order"](inputs)
    return [
        random_codes(rows, bits, groups) if bits else random_matrix(kernels, rows, inputs)
        for rows in outputs
    ]


def empty_activations(kernels, rows, width):
    """NaN, in rows that are padded with zeros as a layer's buffers are."""
    stride = round_up(width, kernels.row_multiple)
    return torch.zeros(rows, stride, dtype=kernels.activation_dtype)[:, :width].fill_(math.nan)


def random_activations(kernels, rows, width):
    return empty_activations(kernels, rows, width).normal_()


def assert_close(actual, expected, rounding=torch.float32):
    tolerance = max(2e-5, torch.finfo(rounding).eps)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def random_experts(kernels, bits, width, inner, count):
    return [
        Expert(
            *random_weights(kernels, bits, width, inner, inner),
            *random_weights(kernels, bits, inner, width),
        )
        for _ in range(count)
    ]
