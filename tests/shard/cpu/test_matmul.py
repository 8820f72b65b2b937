"""Products, experts, norms and lookups against the reference back end."""

import math

import pytest
import torch

from plimsoll_shard.kernels.cpu.backend import CpuBackend
from plimsoll_shard.weights.matrix import Matrix
from tests.support.operands import (
    EXACT,
    GROUPINGS,
    assert_close,
    random_activations,
    random_codes,
    random_matrix,
    random_mixture,
)

SHAPES = [(1, 1, 1), (1, 576, 960), (2, 33, 65), (5, 130, 31), (13, 1025, 129), (203, 72, 200)]


@pytest.mark.parametrize(("rows", "depth", "outputs"), SHAPES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_products(backend, rows, depth, outputs, has_bias):
    matrix, other = (random_matrix(backend, outputs, depth, has_bias) for _ in range(2))
    check_products(backend, rows, matrix, other)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_products(backend, bits, grouping, monkeypatch):
    monkeypatch.setattr("plimsoll_shard.weights.matrix.PIECE_ELEMENTS", 2**16)
    for rows, depth, outputs in [*SHAPES, (3, 200, 70)]:
        groups = GROUPINGS[grouping](depth)
        matrix, other = (random_codes(outputs, bits, groups, rows % 2) for _ in range(2))
        check_products(backend, rows, matrix, other)


def check_products(backend, rows, matrix, other):
    x, outputs = random_activations(backend, rows, matrix.columns), matrix.rows
    product = EXACT.linear(matrix)(x.float())
    assert_close(backend.linear(matrix)(x), product)

    gated = backend.gated_linear(matrix, other)(x)
    assert_close(gated, EXACT.gated_linear(matrix, other)(x.float()), gated.dtype)

    guarded = torch.randn(rows + 1, outputs + 3)
    expected = guarded.clone()
    expected[:rows, :outputs] += product
    backend.projection(matrix).add_to(guarded[:rows, :outputs], x)
    assert_close(guarded, expected)


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_a_product_of_a_row_is_the_same_to_the_bit_in_any_company(backend, bits):
    groups = GROUPINGS["cut inside a group"](301).clamp(max=1)
    matrix = random_codes(100, bits, groups) if bits else random_matrix(backend, 100, 301)
    multiply = backend.linear(matrix)
    x = random_activations(backend, 120, 301)
    x[21] = math.nan
    together = multiply(x).clone()
    for rows in range(1, 15):
        assert torch.equal(multiply(x[7 : 7 + rows]), together[7 : 7 + rows])


def through_experts(experts, x, is_crowded=False):
    residual = torch.ones(x.shape)
    experts.add_to(residual, x, is_crowded)
    return residual


@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize(
    ("width", "inner", "count", "per_row", "normalises"),
    [(64, 96, 8, 2, True), (33, 7, 19, 5, False), (70, 131, 2, 2, True)],
)
def test_experts(backend, bits, width, inner, count, per_row, normalises):
    mixture = random_mixture(backend, bits, width, inner, count, per_row, normalises)
    experts, exact = backend.experts(*mixture), EXACT.experts(*mixture)
    claimed = len(backend._workspace._bytes)
    backend._workspace.reserve(2 * claimed)
    for rows, is_crowded in (700, True), (700, False), (1, False), (9, True):
        backend._workspace._bytes.fill_(255)  # NaN in any format
        x = random_activations(backend, rows, width)
        expected = through_experts(exact, x.float(), is_crowded)
        assert_close(through_experts(experts, x, is_crowded), expected, x.dtype)
        assert backend._workspace._bytes[claimed:].min() == 255


def test_experts_give_a_row_the_same_bits_in_any_company_even_that_of_nan(backend):
    experts = backend.experts(*random_mixture(backend, 0, 48, 40, 6, 3))
    x = random_activations(backend, 120, 48)
    x[5] = math.nan
    together = through_experts(experts, x)
    assert together.isnan().any(dim=1).nonzero().tolist() == [[5]]
    for rows in 1, 2, 7, 30:
        assert torch.equal(through_experts(experts, x[7 : 7 + rows]), together[7 : 7 + rows])


@pytest.mark.parametrize("width", [1, 7, 64, 577])
def test_norm(backend, width):
    weight, x = torch.randn(width), 30 * torch.randn(40, width)
    normed = backend.rms_norm(weight, 1e-2)(x)
    assert_close(normed, EXACT.rms_norm(weight, 1e-2)(x), normed.dtype)


def test_lookup_is_exact_and_gives_zeros_for_tokens_of_other_ranks(backend):
    weight = (torch.randn(130, 35) * torch.logspace(-8, 4, 35)).to(backend.dtype)
    matrix = Matrix(130, 35, lambda start, stop: weight[start:stop])
    ids = torch.tensor([0, 63, 64, 129, -1, 130, 5000], dtype=torch.int32)
    assert torch.equal(backend.vocabulary(matrix).lookup(ids), EXACT.vocabulary(matrix).lookup(ids))


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(ValueError, match="does not run the instruction set sve9"):
        CpuBackend(torch.float32, "sve9", 1)
