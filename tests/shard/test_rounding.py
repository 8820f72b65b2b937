"""Quantizing at load."""

import math

import pytest
import torch

from plimsoll_shard.spec.quantization import FP8, INT4, INT8, QUANTIZED_HEAD
from plimsoll_shard.weights.matrix import FloatMatrix
from plimsoll_shard.weights.rounding import round_rows

FORMATS = {"int4": INT4, "int8": INT8, "fp8": FP8, "head": QUANTIZED_HEAD}


def rounded(weight, quantized, columns=None):
    matrix = FloatMatrix(*weight.shape, lambda start, stop: weight[start:stop])
    columns = columns or range(matrix.columns)
    return round_rows(matrix, quantized, columns).dequantize().read(0, matrix.rows)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", FORMATS)
def test_a_slice_is_rounded_as_the_whole_matrix_is(name):
    weight = normal(9, 150)
    whole = rounded(weight, FORMATS[name])
    assert torch.equal(weight, normal(9, 150))
    for first, end in (0, 75), (75, 150), (33, 40), (64, 128):
        assert torch.equal(rounded(weight, FORMATS[name], range(first, end)), whole[:, first:end])


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_int4_is_closer_than_a_scale_from_the_largest_weight(size):
    weight = normal(3000, 32)
    scales = weight.gather(1, weight.abs().argmax(dim=1, keepdim=True)) / -8
    simple = (weight / scales).round().clamp(-8, 7) * scales
    error = (rounded(weight * size, INT4) / size - weight).square().mean()
    assert error < 0.95 * (simple - weight).square().mean()


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros_and_a_weight_that_is_not_finite_is_not_hidden(name):
    weight = normal(4, 64)
    weight[0], weight[1, 5], weight[2, 5] = 0, math.nan, math.inf
    result = rounded(weight, FORMATS[name])
    assert not result[0].any()
    assert result.isfinite().all(dim=1).tolist() == [True, False, False, True]
