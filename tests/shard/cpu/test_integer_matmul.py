"""What is particular to matmuls in integers. test_matmul.py has their shapes and groupings."""

import math

import pytest
import torch

from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.kernels.linear import Linear
from plimsoll_shard.spec.quantization import Code
from plimsoll_shard.weights.codes import PackedCodes
from plimsoll_shard.weights.matrix import Layout, QuantizedMatrix, QuantizedRows
from tests.support.operands import EXACT, GROUPINGS, random_activations, random_codes


def multiply(kernels, matrix, x):
    out = torch.empty(len(x), matrix.rows)
    kernels.build(Linear, matrix)(x, out)
    return out


def test_which_weights_get_integer_activations(kernels):
    expected = {"cpu (portable)": set(), "cpu (avx512)": {"int4"}}.get(
        kernels.name, {"int4", "int8"}
    )
    found = {code.name for code in _kernels.Code if kernels.library.has_integer_inputs(code)}
    assert found == (set() if kernels.dtype == torch.float32 else expected)


@pytest.mark.parametrize("code", [Code.INT4, Code.INT8])
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("rows", [2, 14])
def test_the_largest_products_do_not_saturate(kernels, code, has_zero_points, rows):
    top, inputs = 2**code.bits - 1, 512
    codes = torch.tensor([0, 0, top, top], dtype=torch.uint8)[:, None].expand(-1, inputs)
    zero_points = torch.tensor([[0], [top], [0], [top]]).byte() if has_zero_points else None
    whole = [QuantizedRows(PackedCodes.of_bytes(codes, code.bits), torch.ones(4, 1), zero_points)]
    layout = Layout(code, torch.float32, has_zero_points)
    matrix = QuantizedMatrix(4, layout, GROUPINGS["one"](inputs), lambda *_: whole)
    x = random_activations(kernels, rows, inputs).fill_(1)
    x[1::2] = -1
    actual, expected = multiply(kernels, matrix, x), multiply(EXACT, matrix, x)
    torch.testing.assert_close(actual, expected, atol=0, rtol=2e-6)


@pytest.mark.parametrize("layout", ["gptq", "int8"])
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_the_error_is_small_at_any_size_and_beside_an_outlier(instruction_set, layout, size):
    kernels = CpuKernels(torch.bfloat16, instruction_set, 8)
    matrix = random_codes(64, layout, torch.arange(2048) // 128)
    x = random_activations(kernels, 8, 2048).mul_(size)
    x[4:, 1000] = 100 * size
    actual, expected = (multiply(each, matrix, x) / size for each in (kernels, EXACT))
    errors = (actual - expected).square().mean(dim=1).sqrt() / expected[:4].std()
    # With one scale for the whole row, the outlier would make it 0.23.
    assert errors[:4].max() < 0.01
    assert errors[4:].max() < 0.07


@pytest.mark.parametrize("layout", ["int4", "gptq 8"])
def test_zeros_give_zeros_and_what_is_not_finite_stays_so(kernels, layout):
    x = random_activations(kernels, 4, 96)
    x[0], x[1, 70], x[2, 3] = 0, math.nan, -math.inf
    out = multiply(kernels, random_codes(20, layout, GROUPINGS["of 64"](96)), x)
    assert not out[0].any()
    assert not out[1:3].isfinite().any()
    assert out[3].isfinite().all()
