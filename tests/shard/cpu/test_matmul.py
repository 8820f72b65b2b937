"""Linear layers and the embedding against their definitions."""

import math
from itertools import pairwise, product

import pytest
import torch

from plimsoll_launcher.gpu_check.random_codes import LAYOUTS
from plimsoll_shard.kernels.activation import activate
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.spec.quantization import QUANTIZED_HEAD, Code
from plimsoll_shard.weights.codes import PackedCodes
from plimsoll_shard.weights.matrix import FloatMatrix, Layout, QuantizedMatrix, QuantizedRows
from plimsoll_shard.weights.rounding import round_rows
from tests.support.operands import (
    EXACT,
    GROUPINGS,
    as_multiplied,
    assert_close,
    empty_activations,
    random_activations,
    random_codes,
    random_matrix,
    random_weights,
)

SHAPES = [(1, 1, 1), (1, 576, 960), (2, 33, 65), (5, 130, 31), (13, 1025, 129), (203, 72, 200)]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_dense_matmuls(kernels, rows, inputs, outputs, has_bias):
    matrix, other = (random_matrix(kernels, outputs, inputs, has_bias) for _ in range(2))
    check_matmuls(kernels, rows, matrix, other, "silu" if has_bias else "gelu_tanh")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantized_matmuls(kernels, layout, monkeypatch):
    monkeypatch.setattr("plimsoll_shard.weights.matrix.PIECE_CODES", 50_000)
    for grouping, (rows, inputs, outputs) in product(GROUPINGS.values(), [*SHAPES, (3, 200, 70)]):
        groups = grouping(inputs)
        matrix, other = (random_codes(outputs, layout, groups, rows % 2) for _ in range(2))
        check_matmuls(kernels, rows, matrix, other, "silu")


@pytest.mark.parametrize("rows", [1, 9])
def test_every_float_code_and_scale_has_its_exact_value(kernels, rows):
    e4m3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    e4m3 = e4m3.float().nan_to_num(0).to(e4m3.dtype)
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * torch.tensor([[1], [-1]])
    fp4_codes, ones = torch.arange(256, dtype=torch.uint8) % 16, torch.ones(256)
    exponents = (2.0 ** (torch.arange(256) % 64 - 40)).to(torch.float8_e8m0fnu)
    for code, codes, scales, expected in [
        (Code.FP8, e4m3, ones, e4m3.float()),
        (Code.FP4, fp4_codes, ones, e2m1.flatten().repeat(16)),
        (Code.FP4, fp4_codes * 0 + 2, e4m3, e4m3.float()),
        (Code.FP4, fp4_codes * 0 + 2, exponents, exponents.float()),
    ]:
        packed = PackedCodes.of_bytes(codes[:, None], code.bits)
        whole = [QuantizedRows(packed, scales[:, None])]
        one_group = torch.zeros(1, dtype=torch.long)
        matrix = QuantizedMatrix(256, Layout(code, scales.dtype), one_group, lambda *_, x=whole: x)
        x, out = empty_activations(kernels, rows, 1).fill_(1), torch.empty(rows, 256)
        for each in kernels, EXACT:
            each.build(Linear, matrix)(x, out)
            assert out[-1].equal(expected)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_matrices_of_different_formats_share_an_input(kernels, activation):
    layouts = "gptq", "gptq", None, "fp8"
    matrices = [random_weights(kernels, layout, 75, 71)[0] for layout in layouts]
    for gate, up in pairwise(matrices):
        check_matmuls(kernels, 8, gate, up, activation)
    x, (actual, expected) = random_activations(kernels, 3, 75), torch.empty(2, 3, 4 * 71)
    kernels.build(Linear, *matrices)(x, actual)
    for matrix, part in zip(matrices, expected.split(71, dim=1), strict=True):
        EXACT.build(Linear, matrix)(as_multiplied(kernels, matrix, x), part)
    assert_close(actual, expected)


def check_matmuls(kernels, rows, matrix, other, activation):
    x, outputs = random_activations(kernels, rows, matrix.columns), matrix.rows
    guarded = torch.randn(rows + 1, outputs + 3)  # shows a write outside the output
    expected = guarded.clone()
    kernels.build(Linear, matrix)(x, guarded[:rows, :outputs])
    EXACT.build(Linear, matrix)(as_multiplied(kernels, matrix, x), expected[:rows, :outputs])
    assert_close(guarded, expected)

    gated = empty_activations(kernels, rows, outputs)
    kernels.build(GatedLinear, matrix, other, activation)(x, gated)
    gate, up = torch.empty(2, rows, outputs)
    for each, out in (matrix, gate), (other, up):
        EXACT.build(Linear, each)(as_multiplied(kernels, each, x), out)
    assert_close(gated, activate(activation, gate, up), gated.dtype)
    assert not kernels.untuned


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu", "relu"])
def test_activations_over_their_whole_range(instruction_set, activation):
    kernels = CpuKernels(torch.float32, instruction_set, 1)
    extremes = torch.tensor([1e-30, 90, 1e4, 1e15])
    values = torch.cat((torch.linspace(-12, 12, 481), extremes, -extremes))[:, None]
    gate = FloatMatrix(len(values), 1, lambda start, stop: values[start:stop])
    up = FloatMatrix(len(values), 1, lambda start, stop: torch.ones(stop - start, 1))
    actual, expected = torch.empty(2, 1, len(values))
    kernels.build(GatedLinear, gate, up, activation)(torch.ones(1, 1), actual)
    EXACT.build(GatedLinear, gate, up, activation)(torch.ones(1, 1), expected)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)
    assert kernels.untuned == ({"gated linear"} if activation in ("gelu", "relu") else set())


@pytest.mark.parametrize("layout", [None, *LAYOUTS])
def test_a_row_gets_the_same_bits_in_any_batch(kernels, layout):
    groups = GROUPINGS["cut inside a group"](301).clamp(max=1)
    matrix = random_codes(100, layout, groups) if layout else random_matrix(kernels, 100, 301)
    linear, x = kernels.build(Linear, matrix), random_activations(kernels, 120, 301)
    x[21] = math.nan
    together, alone = torch.empty(2, 120, 100)
    linear(x, together)
    for rows in range(1, 15):
        linear(x[7 : 7 + rows], alone[:rows])
        assert torch.equal(alone[:rows], together[7 : 7 + rows])


def test_embeddings_are_exact_and_are_zeros_for_tokens_of_other_ranks(kernels):
    weight = (torch.randn(130, 35) * torch.logspace(-8, 4, 35)).to(kernels.dtype)
    matrix = FloatMatrix(130, 35, lambda start, stop: weight[start:stop])
    ids = torch.tensor([0, 63, 64, 129, -1, 130, 5000], dtype=torch.int32)
    actual, expected = torch.full((2, len(ids), 35), math.nan)
    kernels.build(Embedding, matrix)(ids, actual)
    EXACT.build(Embedding, matrix)(ids, expected)
    assert torch.equal(actual, expected)


def test_a_quantized_head_gives_embeddings_and_logits(kernels):
    matrix = round_rows(random_matrix(kernels, 130, 75), QUANTIZED_HEAD, range(75))
    ours, exact = (each.build(Embedding, matrix) for each in (kernels, EXACT))
    ids = torch.tensor([0, 21, 63, 64, 129, -1, 130], dtype=torch.int32)
    actual, expected = torch.full((2, len(ids), 76), 7.0)
    ours(ids, actual[:, :75])
    exact(ids, expected[:, :75])
    assert torch.equal(actual, expected)
    x, (actual, expected) = random_activations(kernels, 9, 75), torch.empty(2, 9, 130)
    ours.logits(x, actual)
    exact.logits(as_multiplied(kernels, matrix, x), expected)
    assert_close(actual, expected)


def test_logits(kernels):
    matrix, x = random_matrix(kernels, 130, 35), random_activations(kernels, 9, 35)
    actual, expected = torch.empty(2, 9, 130)
    kernels.build(Embedding, matrix).logits(x, actual)
    EXACT.build(Embedding, matrix).logits(x, expected)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("x", "out", "complaint"),
    [
        (torch.ones(2, 30), torch.ones(1, 8), "needs 2 x 8 4-byte elements, not 1 x 8 4-byte"),
        (torch.ones(2, 31), torch.ones(2, 8), "needs 2 x 30 4-byte elements, not 2 x 31"),
        (torch.ones(2, 30).half(), torch.ones(2, 8), "not 2 x 30 2-byte"),
        (torch.ones(30, 2).T, torch.ones(2, 8), "needs contiguous rows"),
        (torch.ones(5, 30), torch.ones(5, 8), "scratch memory for 4 rows, not 5"),
    ],
)
def test_tensors_that_a_kernel_would_overrun_are_refused(x, out, complaint):
    kernels = CpuKernels(torch.float32, "portable", max_rows=4)
    linear = kernels.build(Linear, *random_weights(kernels, "gptq", 30, 8))
    with pytest.raises(ValueError, match=complaint):
        linear(x, out)


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(ValueError, match="does not run the instruction set sve9"):
        CpuKernels(torch.float32, "sve9", 1)
