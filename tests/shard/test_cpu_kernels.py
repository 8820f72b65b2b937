"""Each instruction set that this machine runs, in each format, against the reference back end."""

import math
import random

import pytest
import torch

from plimsoll_proto import NO_TOKEN
from plimsoll_shard.config import BLOCK_TOKENS
from plimsoll_shard.models.architecture import Rope
from plimsoll_shard.models.rotary import Rotary
from plimsoll_shard.ops.backend import Batch, Heads, Knobs
from plimsoll_shard.ops.cpu import _kernels
from plimsoll_shard.ops.cpu.backend import CpuBackend
from plimsoll_shard.ops.reference import ReferenceBackend
from plimsoll_shard.weights.matrix import Matrix

CPU = torch.device("cpu")
EXACT = ReferenceBackend(torch.float32, CPU)


@pytest.fixture(autouse=True)
def _seeded_and_threaded():
    torch.manual_seed(0)
    _kernels.set_thread_count(3)
    yield
    _kernels.set_thread_count(1)


@pytest.fixture(params=_kernels.instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=str)
def backend(request, instruction_set):
    return CpuBackend(request.param, instruction_set, max_rows=700)


def random_matrix(backend, rows, columns, has_bias=False):
    """Its values are exact in the back end's format, so that only the arithmetic can differ."""
    weight = (torch.randn(rows, columns) / math.sqrt(columns)).to(backend.dtype)
    bias = torch.randn(rows) if has_bias else None
    return Matrix(rows, columns, lambda start, stop: weight[start:stop], bias)


def random_activations(backend, rows, width):
    return backend.rms_norm(torch.ones(width), 1e-6)(torch.randn(rows, width))


def assert_close(actual, expected, rounding=torch.float32):
    tolerance = max(2e-5, torch.finfo(rounding).eps)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


SHAPES = [(1, 1, 1), (1, 576, 960), (2, 33, 65), (5, 130, 31), (13, 1025, 129), (203, 72, 200)]


@pytest.mark.parametrize(("rows", "depth", "outputs"), SHAPES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_products(backend, rows, depth, outputs, has_bias):
    matrix, other = (random_matrix(backend, outputs, depth, has_bias) for _ in range(2))
    x = random_activations(backend, rows, depth)
    product = EXACT.linear(matrix)(x.float())
    assert_close(backend.linear(matrix)(x), product)

    gated = backend.gated_linear(matrix, other)(x)
    assert_close(gated, EXACT.gated_linear(matrix, other)(x.float()), gated.dtype)

    guarded = torch.randn(rows + 1, outputs + 3)
    expected = guarded.clone()
    expected[:rows, :outputs] += product
    backend.projection(matrix).add_to(guarded[:rows, :outputs], x)
    assert_close(guarded, expected)


def test_a_product_of_a_row_is_the_same_to_the_bit_in_any_company(backend):
    multiply = backend.linear(random_matrix(backend, 100, 300))
    x = random_activations(backend, 120, 300)
    together = multiply(x).clone()
    for rows in range(1, 15):
        assert torch.equal(multiply(x[7 : 7 + rows]), together[7 : 7 + rows])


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


def attend_in_steps(backend, heads, sequences, steps):
    """Feed each sequence's qkv rows in the lengths that `steps` gives, through scattered blocks."""
    query_heads, kv_heads, head_size = heads
    per_slot = math.ceil(max(map(len, sequences)) / BLOCK_TOKENS)
    blocks = list(range(len(sequences) * per_slot))
    random.Random(0).shuffle(blocks)
    tables = torch.tensor(blocks, dtype=torch.int32).view(-1, per_slot)
    # What an earlier request may have left behind.
    shape = kv_heads, len(blocks), backend.block_elements(head_size)
    cache = torch.full(shape, math.nan, dtype=backend.dtype)
    attend = backend.attention(Heads(*heads, scale=head_size**-0.5))
    rotary = Rotary(Rope(10_000), head_size, CPU)
    outputs = [torch.empty(0, query_heads * head_size) for _ in sequences]
    for lengths in steps:
        spans = [(slot, len(outputs[slot]), n) for slot, n in enumerate(lengths) if n]
        qkv = torch.cat([sequences[slot][start : start + n] for slot, start, n in spans])
        positions = torch.cat([torch.arange(start, start + n) for _, start, n in spans])
        batch = Batch(
            torch.tensor(spans, dtype=torch.int32), tables, positions.int(), rotary(positions)
        )
        mixed = attend(qkv, batch, cache).float().split([n for _, _, n in spans])
        for (slot, _, _), rows in zip(spans, mixed, strict=True):
            outputs[slot] = torch.cat((outputs[slot], rows))
    return torch.cat(outputs)


HEADS = [(9, 3, 64), (2, 2, 2), (4, 1, 24), (7, 1, 80), (2, 1, 128), (1, 1, 250), (64, 1, 16)]
RAGGED_STEPS = [(255, 1, 0), (1, 30, 0), (1, 1, 2), (290, 1, 1), (1, 1, 64)]


def random_sequences(heads):
    width = (heads[0] + 2 * heads[1]) * heads[2]
    return [torch.randn(sum(lengths), width) for lengths in zip(*RAGGED_STEPS, strict=True)]


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention(backend, heads):
    sequences = random_sequences(heads)
    actual = attend_in_steps(backend, heads, sequences, RAGGED_STEPS)
    expected = attend_in_steps(EXACT, heads, sequences, RAGGED_STEPS)
    tolerance = max(2e-5, 3 * torch.finfo(backend.dtype).eps)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert (actual - expected).abs().mean() < tolerance / 12


def test_attention_is_the_same_to_the_bit_however_a_prompt_is_chunked(backend):
    heads = HEADS[0]
    sequences = random_sequences(heads)
    whole = attend_in_steps(backend, heads, sequences, [tuple(map(len, sequences))])
    assert torch.equal(attend_in_steps(backend, heads, sequences, RAGGED_STEPS), whole)


def test_a_value_too_large_for_float16_saturates(instruction_set):
    backend = CpuBackend(torch.float16, instruction_set, max_rows=1)
    qkv = torch.tensor([[0, 0, 0, 0, 1e6, -3e-6]])
    expected = torch.tensor([[65504, -3e-6]]).half().float()
    assert torch.equal(attend_in_steps(backend, (1, 1, 2), [qkv], [(1,)]), expected)


def sample(backend, logits, knobs):
    logits, tokens = logits.clone(), torch.empty(len(logits), dtype=torch.int32)
    backend.sample(logits, torch.tensor(knobs, dtype=torch.float32), torch.empty(0, 0), tokens)
    return tokens.tolist(), logits


@pytest.mark.parametrize("vocabulary", [1, 5, 67, 5003])
def test_sampling(instruction_set, vocabulary):
    pick = random.Random(0)
    knobs = [
        Knobs(
            temperature=pick.choice([0, 1e-30, 1e-4, 0.7, 1, 3]),
            top_k=pick.choice([0, 0, 1, 4, 50, 10**6]),
            top_p=pick.choice([1, 1, 0, 0.3, 0.9]),
            typical_p=pick.choice([1, 1, 0.2, 0.9]),
            min_p=pick.choice([0, 0, 0.05, 1]),
            uniform=pick.randrange(1, 2**24) / 2**24,
        )
        for _ in range(200)
    ]
    logits = 3 * torch.randn(len(knobs), vocabulary)
    logits[:, 1::4] = -math.inf
    tokens, left = sample(CpuBackend(torch.float32, instruction_set, 1), logits, knobs)
    expected_tokens, expected_left = sample(EXACT, logits, knobs)
    assert tokens == expected_tokens
    torch.testing.assert_close(left, expected_left)


@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_the_ends_of_the_range_never_draw_a_banned_token(instruction_set, uniform):
    logits = torch.full((1, 100), -math.inf)
    logits[0, 20:60] = torch.randn(40)
    for backend in CpuBackend(torch.float32, instruction_set, 1), EXACT:
        assert sample(backend, logits, [Knobs(1, uniform=uniform)])[0] == [59 if uniform else 20]


def test_a_row_that_is_not_finite_fails_alone_and_ties_go_to_the_first(instruction_set):
    logits = torch.zeros(4, 70)
    logits[0, 69], logits[1, 3], logits[2], logits[3, [21, 37, 40]] = (
        math.nan,
        math.inf,
        -math.inf,
        1,
    )
    for backend in CpuBackend(torch.float32, instruction_set, 1), EXACT:
        assert sample(backend, logits, [Knobs(1)] * 3 + [Knobs()])[0] == [NO_TOKEN] * 3 + [21]


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(ValueError, match="does not run the instruction set sve9"):
        CpuBackend(torch.float32, "sve9", 1)
