"""Attention against the reference back end, and its independence of batches and threads."""

import math
import random

import pytest
import torch
from plimsoll_shard.kernels.backend import Batch, HeadNorms, Heads
from plimsoll_shard.models.rotary import Rotary

from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.backend import CpuBackend
from plimsoll_shard.spec.cache import BLOCK_TOKENS
from plimsoll_shard.spec.model import Rope
from tests.support.operands import (
    CPU,
    EXACT,
)


def attend_in_steps(backend, heads, sequences, steps, window=0, softcap=0, norms=None):
    """Feed each sequence's qkv rows in the lengths that `steps` gives, through scattered blocks."""
    query_heads, kv_heads, head_size = heads
    per_slot = math.ceil(max(map(len, sequences)) / BLOCK_TOKENS)
    blocks = list(range(len(sequences) * per_slot))
    random.Random(0).shuffle(blocks)
    tables = torch.tensor(blocks, dtype=torch.int32).view(-1, per_slot)
    # What an earlier request may have left behind.
    shape = kv_heads, len(blocks), backend.block_elements(head_size)
    cache = torch.full(shape, math.nan, dtype=backend.dtype)
    attend = backend.attention(Heads(*heads, head_size**-0.5, window, softcap), norms)
    rotary = Rotary(Rope(10_000), head_size, CPU)
    outputs = [torch.empty(0, query_heads * head_size) for _ in sequences]
    for lengths in steps:
        spans = [(slot, len(outputs[slot]), n) for slot, n in enumerate(lengths) if n]
        qkv = torch.cat([sequences[slot][start : start + n] for slot, start, n in spans])
        positions = torch.cat([torch.arange(start, start + n) for _, start, n in spans])
        batch = Batch(
            torch.tensor(spans, dtype=torch.int32), tables, positions.int(), rotary(positions)
        )
        if window and backend is not EXACT:
            for slot, start, _ in spans:
                passed = max(0, start + 1 - window) // BLOCK_TOKENS
                cache[:, tables[slot, :passed]] = math.nan
        mixed = attend(qkv, batch, cache).float().split([n for _, _, n in spans])
        for (slot, _, _), rows in zip(spans, mixed, strict=True):
            outputs[slot] = torch.cat((outputs[slot], rows))
    return torch.cat(outputs)


HEADS = [(9, 3, 64), (2, 2, 2), (4, 1, 24), (7, 1, 80), (2, 1, 128), (1, 1, 250), (64, 1, 16)]
RAGGED_STEPS = [(255, 1, 0), (1, 30, 0), (1, 1, 2), (290, 1, 1), (1, 1, 64)]


def random_sequences(heads):
    width = (heads[0] + 2 * heads[1]) * heads[2]
    return [torch.randn(sum(lengths), width) for lengths in zip(*RAGGED_STEPS, strict=True)]


def check_attention(backend, heads, **options):
    sequences = random_sequences(heads)
    actual = attend_in_steps(backend, heads, sequences, RAGGED_STEPS, **options)
    expected = attend_in_steps(EXACT, heads, sequences, RAGGED_STEPS, **options)
    tolerance = max(2e-5, 3 * torch.finfo(backend.dtype).eps)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert (actual - expected).abs().mean() < tolerance / 12
    whole = attend_in_steps(backend, heads, sequences, [tuple(map(len, sequences))], **options)
    assert torch.equal(actual, whole), "the result depends on how a prompt is chunked"


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention(backend, heads):
    check_attention(backend, heads)


@pytest.mark.parametrize("window", [1, 2, 33, 100, 256, 300])
def test_attention_sees_and_reads_nothing_before_its_window(backend, window):
    check_attention(backend, (2, 1, 24) if window % 2 else (3, 3, 16), window=window)


def test_attention_with_capped_scores(backend):
    check_attention(backend, (4, 2, 24), softcap=1.5, window=70)


def test_attention_with_norms_on_its_heads(backend):
    check_attention(backend, (4, 2, 40), norms=HeadNorms(*torch.rand(2, 40) + 0.3, epsilon=0.5))


@pytest.mark.parametrize("window", [0, 1100])
def test_sharing_a_long_context_among_threads_changes_no_bit(backend, window):
    # So many query heads that the workspace holds only a few segments at a time.
    heads, blocks = (96, 2, 256), 50
    cache = torch.randn(2, blocks, backend.block_elements(256)).to(backend.dtype)
    spans = torch.tensor([[0, 1590, 1], [1, 300, 1]], dtype=torch.int32)
    tables = torch.stack((torch.arange(blocks), torch.arange(blocks).flip(0))).int()
    batch = Batch(spans, tables, spans[:, 1], torch.randn(2, 256))
    attend, qkv = backend.attention(Heads(*heads, 1 / 16, window)), torch.randn(2, 100 * 256)
    shared = attend(qkv, batch, cache).clone()
    _kernels.set_thread_count(1)
    assert torch.equal(attend(qkv, batch, cache), shared)


def test_sequences_that_share_blocks_get_the_bits_that_each_gets_alone(backend):
    pick, width, count = random.Random(0), 28, 60
    tables = torch.arange((count + 1) * width, dtype=torch.int32).view(-1, width)
    spans = []
    for slot in range(count):
        shared = pick.choice([0, 7, 8, 16, 16, 17, 24])
        tables[slot, :shared] = tables[-1, :shared]
        spans.append(
            (slot, shared * BLOCK_TOKENS + pick.choice([0, 1, 70]), pick.choice([1, 1, 3]))
        )
    cache = torch.randn(2, tables.numel(), backend.block_elements(16)).to(backend.dtype)
    attend = backend.attention(Heads(4, 2, 16, scale=0.25))

    def run(spans, qkv):
        batch = Batch(torch.tensor(spans).int(), tables, None, torch.ones(len(qkv), 16))
        return attend(qkv, batch, cache).clone()

    qkvs = [torch.randn(length, 8 * 16) for _, _, length in spans]
    alone = [run([span], qkv) for span, qkv in zip(spans, qkvs, strict=True)]
    assert torch.equal(run(spans, torch.cat(qkvs)), torch.cat(alone))


def test_a_value_too_large_for_float16_saturates(instruction_set):
    backend = CpuBackend(torch.float16, instruction_set, max_rows=1)
    qkv = torch.tensor([[0, 0, 0, 0, 1e6, -3e-6]])
    expected = torch.tensor([[65504, -3e-6]]).half().float()
    assert torch.equal(attend_in_steps(backend, (1, 1, 2), [qkv], [(1,)]), expected)
