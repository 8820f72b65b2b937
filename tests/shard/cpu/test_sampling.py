"""The sampling kernel against its definition."""

import math
import random

import pytest
import torch

from plimsoll_proto import NO_TOKEN
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.kernels.sampling import Sample, SamplingParameters
from tests.support.operands import EXACT


def sample(kernels, logits, parameters, masks=None):
    masks = torch.empty(0, 0) if masks is None else masks
    logits, tokens = logits.clone(), torch.empty(len(logits), dtype=torch.int32)
    kernels.build(Sample)(logits, torch.tensor(parameters, dtype=torch.float32), masks, tokens)
    return tokens.tolist(), logits


@pytest.mark.parametrize("vocab_size", [1, 5, 67, 5003])
@pytest.mark.parametrize("has_ties", [False, True])
def test_sampling(instruction_set, vocab_size, has_ties):
    pick = random.Random(0)
    parameters = [
        SamplingParameters(
            temperature=pick.choice([0, 1e-30, 1e-4, 0.7, 1, 3]),
            top_k=pick.choice([0, 0, 1, 4, 50, 10**6]),
            top_p=pick.choice([1, 1, 0, 0.3, 0.9]),
            typical_p=pick.choice([1, 1, 0.2, 0.9]),
            min_p=pick.choice([0, 0, 0.05, 1]),
            uniform=pick.randrange(1, 2**24) / 2**24,
            mask=pick.choice([-1, 0, 1]),
        )
        for _ in range(200)
    ]
    logits = 3 * torch.randn(len(parameters), vocab_size)
    logits[:, 1::4] = -math.inf
    if has_ties:
        logits = logits.mul(8).round() / 8
    masks = torch.randint(256, (2, math.ceil(vocab_size / 8)), dtype=torch.uint8)
    tokens, left = sample(CpuKernels(torch.float32, instruction_set, 1), logits, parameters, masks)
    expected_tokens, expected_left = sample(EXACT, logits, parameters, masks)
    assert tokens == expected_tokens
    torch.testing.assert_close(left, expected_left)


@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_the_ends_of_the_range_never_draw_a_banned_token(instruction_set, uniform):
    logits = torch.full((1, 100), -math.inf)
    logits[0, 20:60] = torch.randn(40)
    for kernels in CpuKernels(torch.float32, instruction_set, 1), EXACT:
        assert sample(kernels, logits, [SamplingParameters(1, uniform=uniform)])[0] == [
            59 if uniform else 20
        ]


def test_a_row_that_is_not_finite_fails_alone_and_ties_go_to_the_first(instruction_set):
    logits = torch.zeros(4, 70)
    logits[0, 69], logits[1, 3], logits[2], logits[3, [21, 37, 40]] = (
        math.nan,
        math.inf,
        -math.inf,
        1,
    )
    for kernels in CpuKernels(torch.float32, instruction_set, 1), EXACT:
        assert sample(kernels, logits, [SamplingParameters(1)] * 3 + [SamplingParameters()])[0] == [
            NO_TOKEN
        ] * 3 + [21]
