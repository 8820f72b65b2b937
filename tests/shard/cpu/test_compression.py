"""bfloat16 weights in 12 bits give the very bits that they give in 16."""

import pytest
import torch

from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.weights.matrix import FloatMatrix
from tests.support.operands import MAX_ROWS, empty_activations, random_activations


def any_bits(*shape):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16).view(torch.bfloat16)


WEIGHTS = {
    "trained": lambda *shape: torch.randn(shape) / 20,
    "pruned": lambda *shape: torch.randn(shape) * (torch.rand(shape) < 0.5),
    "with outliers": lambda *shape: torch.randn(shape) * 1e9 ** (torch.rand(shape) < 0.002),
    "of every size": lambda *shape: torch.randn(shape) * 10 ** (30 * torch.rand(shape) - 20),
}


@pytest.fixture
def both(instruction_set):
    compressing, plain = (CpuKernels(torch.bfloat16, instruction_set, MAX_ROWS) for _ in range(2))
    if instruction_set == "portable":
        pytest.skip("it has no byte shuffle to expand the weights with")
    plain.packer.compresses = False
    return compressing, plain


def as_matrix(weight):
    weight = weight.bfloat16()
    return FloatMatrix(*weight.shape, lambda start, stop: weight[start:stop])


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (127, 65), (1155, 200)])
def test_matmuls_give_the_same_bits(both, monkeypatch, kind, inputs, outputs):
    monkeypatch.setattr("plimsoll_shard.weights.matrix.PIECE_ELEMENTS", 100_000)
    gate, up = (as_matrix(WEIGHTS[kind](outputs, inputs)) for _ in range(2))
    built = [(each.build(Linear, gate), each.build(GatedLinear, gate, up, "silu")) for each in both]
    for rows in *range(1, 13), 101:
        x, results = random_activations(both[0], rows, inputs), []
        for linear, gated in built:
            results += torch.empty(rows, outputs), empty_activations(both[0], rows, outputs)
            linear(x, results[-2])
            gated(x, results[-1])
        assert torch.equal(results[0], results[2])
        assert torch.equal(results[1], results[3])


@pytest.mark.parametrize("make", [*WEIGHTS.values(), any_bits], ids=[*WEIGHTS, "any bits"])
def test_every_weight_is_read_back(both, make):
    weight, out = make(150, 301).bfloat16(), torch.empty(150, 301)
    both[0].build(Embedding, as_matrix(weight))(torch.arange(150, dtype=torch.int32), out)
    assert torch.equal(out.view(torch.int32) >> 16, weight.view(torch.int16).int())


@pytest.mark.parametrize(
    ("kind", "least", "most"),
    [("trained", 0.235, 0.25), ("pruned", 0.2, 0.25), ("of every size", -0.002, 0)],
)
def test_the_share_that_is_saved(both, kind, least, most):
    both[0].build(Linear, as_matrix(WEIGHTS[kind](256, 2048)))
    assert least < both[0].saved_weight_bytes / (2 * 256 * 2048) < most
