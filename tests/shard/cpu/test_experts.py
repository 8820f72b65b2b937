"""Routing and experts against their definitions."""

import math

import pytest
import torch

from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.kernels.routing import TopK
from plimsoll_shard.spec.layers.experts import Routing
from tests.support.operands import (
    EXACT,
    MAX_ROWS,
    assert_close,
    empty_activations,
    integer_block,
    random_activations,
    random_experts,
    random_matrix,
)


def route(kernels, logits, top_k, normalises=True, vectors=(), **settings):
    ids = torch.empty(len(logits), top_k + 1, dtype=torch.int32)[:, :top_k]
    weights = torch.empty(len(logits), top_k + 2)[:, :top_k]
    kernels.build(TopK, Routing(top_k, normalises, **settings), *vectors)(logits, ids, weights)
    return ids, weights


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (8, 2), (19, 19), (128, 8)])
def test_routing(kernels, count, top_k, normalises):
    logits = torch.randn(50, count).mul(8).round() / 4  # with many ties
    logits[0, 1:] = -math.inf
    given = logits.clone()
    ids, weights = route(kernels, logits, top_k, normalises)
    assert torch.equal(logits, given)
    expected_ids, expected_weights = route(EXACT, logits, top_k, normalises)
    assert torch.equal(ids, expected_ids)
    assert_close(weights, expected_weights)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("count", "top_k", "groups", "top_groups"), [(256, 8, 8, 4), (512, 22, 1, 1), (6, 4, 3, 2)]
)
def test_routing_by_groups_with_a_bias_and_scales(
    kernels, scoring, count, top_k, groups, top_groups
):
    # The bias takes most scores below zero, where a masked expert must still lose.
    logits, vectors = torch.randn(50, count), (torch.randn(count) / 4 - 1, torch.rand(count))
    settings = {"scoring": scoring, "groups": groups, "top_groups": top_groups, "scale": 2.5}
    ids, weights = route(kernels, logits, top_k, vectors=vectors, **settings)
    expected_ids, expected_weights = route(EXACT, logits, top_k, vectors=vectors, **settings)
    assert torch.equal(ids, expected_ids)
    assert_close(weights, expected_weights)


@pytest.mark.parametrize("settings", [{}, {"scoring": "sigmoid", "groups": 6, "top_groups": 2}])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_still_name_distinct_experts(kernels, value, settings):
    logits = torch.randn(4, 12)
    logits[0], logits[1, 0], logits[2, 5], logits[3, 1:] = value, value, value, value
    for each in kernels, EXACT:
        for row in route(each, logits, 4, **settings)[0].tolist():
            assert len(set(row) & set(range(12))) == 4


def apply(experts, x, ids, weights):
    out = torch.full(x.shape, math.nan)
    experts(x, ids, weights, out)
    return out


def as_separate_matmuls(kernels, experts, activation):
    build = kernels.build
    built = [
        (build(GatedLinear, *each[:2], activation), build(Linear, each.down)) for each in experts
    ]

    def run(x, ids, weights):
        total, out = torch.zeros(x.shape), torch.empty(x.shape)
        hidden = empty_activations(kernels, len(x), experts[0].down.columns)
        for index, (gated, down) in enumerate(built):
            gated(x, hidden)
            down(hidden, out)
            total += out * (weights * (ids == index)).sum(dim=1, keepdim=True)
        return total

    return run


@pytest.mark.parametrize("layout", [None, "gptq", "int8", "fp8", "mixed"])
@pytest.mark.parametrize(
    ("width", "inner", "count", "top_k", "activation"),
    [(64, 96, 8, 2, "silu"), (33, 7, 19, 5, "gelu_tanh"), (70, 131, 2, 2, "silu")],
)
def test_experts_stay_within_their_scratch_memory_for_any_routing(
    kernels, layout, width, inner, count, top_k, activation
):
    settings = random_experts(kernels, layout, width, inner, count), activation, top_k
    experts, exact = (each.build(FusedExperts, *settings) for each in (kernels, EXACT))
    assert not kernels.untuned
    reserved = len(kernels.scratch)
    # The definition does not round activations, so such experts are compared with the matmuls.
    is_rounded = any(integer_block(kernels, matrix) for each in settings[0] for matrix in each)
    one_at_a_time = as_separate_matmuls(kernels, *settings[:2])
    kernels.reserve_scratch(2 * reserved)
    for rows, all_alike in (MAX_ROWS, True), (MAX_ROWS, False), (1, False), (9, True):
        kernels.scratch.fill_(255)  # NaN in any format
        logits = torch.randn(1 if all_alike else rows, count).expand(rows, -1)
        inputs = random_activations(kernels, rows, width), *route(EXACT, logits, top_k)
        actual = apply(experts, *inputs)
        assert kernels.scratch[reserved:].min() == 255
        if is_rounded:
            assert_close(actual, one_at_a_time(*inputs))
        else:
            assert_close(actual, apply(exact, *inputs), kernels.activation_dtype)


@pytest.mark.parametrize("activation", ["relu2", "clamped_swiglu"])
def test_experts_with_biases_that_are_clamped_or_not_gated(kernels, activation):
    def expert():
        gate, up = (random_matrix(kernels, 37, 50, has_bias=True) for _ in range(2))
        down = random_matrix(kernels, 50, 37, has_bias=True)
        return Expert(gate, None if activation == "relu2" else up, down)

    settings = [expert() for _ in range(5)], activation, 2
    x = random_activations(kernels, 40, 50).mul_(4)  # some of it passes the clamp
    inputs = x, *route(EXACT, torch.randn(40, 5), 2)
    actual, expected = (apply(e.build(FusedExperts, *settings), *inputs) for e in (kernels, EXACT))
    assert not kernels.untuned
    assert_close(actual / 32, expected / 32, kernels.activation_dtype)


def test_a_row_gets_the_same_bits_in_any_batch_even_beside_nan(kernels):
    experts = kernels.build(FusedExperts, random_experts(kernels, None, 48, 40, 6), "silu", 3)
    x, logits = random_activations(kernels, 120, 48), torch.randn(120, 6)
    x[5] = logits[5] = math.nan
    together = apply(experts, x, *route(kernels, logits, 3))
    assert together.isnan().any(dim=1).nonzero().tolist() == [[5]]
    for count in 1, 2, 7, 30:
        rows = slice(7, 7 + count)
        alone = apply(experts, x[rows], *route(kernels, logits[rows], 3))
        assert torch.equal(alone, together[rows])
