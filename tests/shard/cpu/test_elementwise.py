"""The small operations between matmuls, against their definitions."""

import math

import pytest
import torch

from plimsoll_shard.kernels.elementwise import GatedMultiply, ScaledAdd
from plimsoll_shard.kernels.linear import Float32Linear, HeadwiseLinear
from plimsoll_shard.kernels.norm import RmsNorm
from tests.support.operands import (
    EXACT,
    assert_close,
    empty_activations,
    random_activations,
    random_matrix,
)

ROWS, WIDTH = 21, 75


def check(kernels, definition, settings, inputs, out):
    expected = torch.empty(out.shape)
    EXACT.build(definition, *settings)(*inputs, expected)
    kernels.build(definition, *settings)(*inputs, out)
    assert not kernels.untuned
    assert_close(out, expected, out.dtype)


def columns(width=WIDTH):
    """Of a wider buffer, from an odd offset."""
    return torch.randn(ROWS, width + 8)[:, 3 : 3 + width]


@pytest.mark.parametrize("activation", ["identity", "sigmoid", "silu", "gelu_tanh"])
def test_gated_multiply(kernels, activation):
    x = random_activations(kernels, ROWS, WIDTH)
    check(kernels, GatedMultiply, [activation], [columns().mul_(4), x], x)
    check(kernels, GatedMultiply, [activation], [columns(1), columns()], columns())


def test_scaled_add(kernels):
    x = columns()
    check(kernels, ScaledAdd, [0.3], [x, random_activations(kernels, ROWS, WIDTH)], x)
    check(kernels, ScaledAdd, [1], [x, None], empty_activations(kernels, ROWS, WIDTH))


@pytest.mark.parametrize("groups", [3, 25])
def test_rms_norm_by_groups(kernels, groups):
    x, settings = columns(), (torch.rand(WIDTH), 0.1, groups)
    check(kernels, RmsNorm, settings, [x], empty_activations(kernels, ROWS, WIDTH))
    check(kernels, RmsNorm, settings, [x], x)


def test_a_float32_linear_rounds_neither_its_weights_nor_its_input(kernels):
    check(
        kernels,
        Float32Linear,
        [random_matrix(EXACT, 70, WIDTH)],
        [columns()],
        torch.empty(ROWS, 70),
    )


@pytest.mark.parametrize("copied", [0, 6])
def test_headwise_linear(kernels, copied):
    matrices = [random_matrix(kernels, 70, 22) for _ in range(3)]
    x = random_activations(kernels, ROWS, 3 * (copied + 22))
    out = columns(3 * (copied + 70)).fill_(math.nan)
    check(kernels, HeadwiseLinear, (matrices, copied), [x], out)
