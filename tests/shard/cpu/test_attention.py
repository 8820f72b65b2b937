"""Attention against its definition, and its independence of batches and threads."""

import math
import random
from dataclasses import replace

import pytest
import torch

from plimsoll_shard.kernels.attention import Fp8Cache, HeadNorms, Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.spec.cache import BLOCK_TOKENS, kv_cache, latent_cache
from tests.support.operands import EXACT, empty_activations

# A page that is far outside the pool, so that reading it would crash.
GARBAGE = 2**31 - 1


def paged_cache(kernels, heads, slots, blocks, fp8=None):
    """Scattered pages of NaN. Each holds two heads of a block, after another layer's part."""
    sizes = heads.size, (fp8 or kernels).dtype.itemsize
    (part,) = (latent_cache(*sizes) if heads.latent_size else kv_cache(1, *sizes)).parts
    places = [(head // 2, part * (1 + head % 2)) for head in range(heads.kv)]
    shape = places[-1][0] + 1, slots, blocks
    tables = torch.randperm(math.prod(shape), dtype=torch.int32).view(shape)
    pool = torch.full((tables.numel(), 3 * part), 255, dtype=torch.uint8)
    return PagedCache(pool, tables, torch.tensor(places, dtype=torch.int32))


def random_cache(kernels, heads, slots, blocks):
    cache = paged_cache(kernels, heads, slots, blocks)
    cache.pool.view(kernels.dtype).normal_()
    return cache


def attend(kernels, attention, heads, spans, qkv, cache, rotates=True):
    """`rotates` may also be a number of channels."""
    slots = torch.tensor([slot for slot, _, n in spans for _ in range(n)], dtype=torch.int32)
    positions = torch.cat([torch.arange(start, start + n) for _, start, n in spans]).int()
    spans = torch.tensor(spans, dtype=torch.int32)
    batch = Batch(len(qkv), spans, torch.zeros_like(slots), slots, positions, [cache])
    rotated = heads.size if rotates is True else rotates
    angles = positions[:, None] * 0.8 ** torch.arange(rotated // 2, dtype=torch.float64)
    rotation = torch.cat((angles.cos(), angles.sin()), dim=1).float() if rotates else None
    out = empty_activations(kernels, len(qkv), heads.queries * heads.value_size)
    attention(qkv, rotation, batch, cache, out)
    return out.float()


def attend_in_steps(
    kernels, heads, sequences, steps, norms=None, rotates=True, fp8=None, sinks=None
):
    """Feed each sequence's qkv rows in the lengths that `steps` gives.

    Only the table entries that a step needs are valid, and blocks behind the window become NaN.
    """
    blocks = math.ceil(max(map(len, sequences)) / BLOCK_TOKENS) + 1
    whole = paged_cache(kernels, heads, len(sequences), blocks, fp8)
    attention = kernels.build(PagedAttention, heads, norms, fp8, sinks)
    outputs = [torch.empty(0, heads.queries * heads.value_size) for _ in sequences]
    for lengths in steps:
        spans = [(slot, len(outputs[slot]), n) for slot, n in enumerate(lengths) if n]
        cache = whole._replace(tables=torch.full_like(whole.tables, GARBAGE))
        for slot, start, n in spans:
            passed = max(0, start + 1 - heads.window) // BLOCK_TOKENS if heads.window else 0
            needed = slice(passed, math.ceil((start + n) / BLOCK_TOKENS))
            cache.tables[:, slot, needed] = whole.tables[:, slot, needed]
            cache.pool[whole.tables[:, slot, :passed].flatten()] = 255
        qkv = torch.cat([sequences[slot][start : start + n] for slot, start, n in spans])
        attended = attend(kernels, attention, heads, spans, qkv, cache, rotates)
        for (slot, _, _), rows in zip(spans, attended.split([n for *_, n in spans]), strict=True):
            outputs[slot] = torch.cat((outputs[slot], rows))
    other_layer = whole.pool[:, : whole.places[0, 1]]
    assert other_layer.min() == 255
    return torch.cat(outputs)


SHAPES = [(9, 3, 64), (2, 2, 2), (4, 1, 24), (7, 1, 80), (2, 1, 128), (1, 1, 250), (64, 1, 16)]
RAGGED_STEPS = [(255, 1, 0), (1, 30, 0), (1, 1, 2), (290, 1, 1), (1, 1, 64)]


def check_attention(kernels, shape, window=0, softcap=0, variant=None, **options):
    heads = Heads(*shape, shape[2] ** -0.5, window, softcap, **variant or {})
    width = (heads.queries + heads.kv_projections * heads.kv) * heads.size
    sequences = [torch.randn(sum(lengths), width) for lengths in zip(*RAGGED_STEPS, strict=True)]
    actual = attend_in_steps(kernels, heads, sequences, RAGGED_STEPS, **options)
    expected = attend_in_steps(EXACT, heads, sequences, RAGGED_STEPS, **options)
    tolerance = max(2e-5, 3 * torch.finfo(kernels.dtype).eps)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert (actual - expected).abs().mean() < tolerance / 12
    whole = attend_in_steps(kernels, heads, sequences, [tuple(map(len, sequences))], **options)
    assert torch.equal(actual, whole), "the result depends on how a prompt is chunked"
    assert not kernels.untuned


@pytest.mark.parametrize("shape", [*SHAPES, (1, 1, 512)], ids=str)
def test_attention(kernels, shape):
    check_attention(kernels, shape)


@pytest.mark.parametrize("window", [1, 2, 33, 100, 256, 300])
def test_attention_sees_and_reads_nothing_before_its_window(kernels, window):
    check_attention(kernels, (2, 1, 24) if window % 2 else (3, 3, 16), window=window)


def test_attention_with_capped_scores(kernels):
    check_attention(kernels, (4, 2, 24), softcap=1.5, window=70)


@pytest.mark.parametrize("rotates", [True, False])
def test_attention_with_norms_on_its_heads(kernels, rotates):
    norms = HeadNorms(*torch.rand(2, 40) + 0.3, epsilon=0.5)
    check_attention(kernels, (4, 2, 40), norms=norms, rotates=rotates)


def test_attention_without_rotation_takes_heads_of_odd_size(kernels):
    check_attention(kernels, (3, 1, 21), rotates=False)


def test_attention_with_sinks_partial_rotation_and_scaled_queries(kernels):
    sinks = torch.tensor([3, -200, 200, 5.5])
    variant = {"query_scaling": (0.1, 100)}
    check_attention(kernels, (4, 2, 40), window=70, variant=variant, rotates=10, sinks=sinks)


def test_attention_whose_values_are_its_keys_with_another_norm(kernels):
    norms = HeadNorms(*torch.rand(2, 40) + 0.3, epsilon=0.5, normalises_values=True)
    check_attention(kernels, (4, 2, 40), variant={"kv_projections": 1}, norms=norms)


@pytest.mark.parametrize(("queries", "rotated", "latent"), [(3, 64, 512), (50, 6, 21)])
def test_latent_attention(kernels, queries, rotated, latent):
    shape, variant = (queries, 1, rotated + latent), {"kv_projections": 1, "latent_size": latent}
    check_attention(kernels, shape, variant=variant, rotates=rotated)


def test_latent_attention_with_an_8_bit_cache(kernels):
    fp8 = Fp8Cache(torch.float8_e4m3fn, torch.tensor([[0.02], [7.0]]))
    variant = {"kv_projections": 1, "latent_size": 22}
    check_attention(kernels, (4, 1, 30), variant=variant, rotates=False, fp8=fp8)


def test_attention_to_the_cache_that_another_layer_wrote(kernels):
    writes = Heads(4, 2, 24, 0.2)
    reads, cache = replace(writes, kv_projections=0), paged_cache(kernels, writes, 1, 2)
    qkv, spans = torch.randn(50, 8 * 24), [(0, 0, 50)]
    expected = attend(kernels, kernels.build(PagedAttention, writes), writes, spans, qkv, cache)
    pool, queries = cache.pool.clone(), qkv[:, : 4 * 24]
    actual = attend(kernels, kernels.build(PagedAttention, reads), reads, spans, queries, cache)
    assert torch.equal(actual, expected)
    assert torch.equal(cache.pool, pool)


@pytest.mark.parametrize("window", [0, 1100])
def test_splitting_a_long_context_among_threads_changes_no_bit(kernels, window):
    # So many query heads that the scratch memory holds only a few segments at a time.
    heads = Heads(96, 2, 256, 1 / 16, window)
    cache, attention = random_cache(kernels, heads, 2, 50), kernels.build(PagedAttention, heads)
    inputs = [(0, 1590, 1), (1, 300, 1)], torch.randn(2, 100 * 256), cache
    split = attend(kernels, attention, heads, *inputs)
    _kernels.set_thread_count(1)
    assert torch.equal(attend(kernels, attention, heads, *inputs), split)


def test_sequences_that_share_blocks_get_the_bits_that_each_gets_alone(kernels):
    pick, count, heads = random.Random(0), 60, Heads(6, 3, 16, scale=0.25)
    cache, spans = random_cache(kernels, heads, count + 1, 28), []
    for slot in range(count):
        shared = pick.choice([0, 7, 8, 16, 16, 17, 24])
        tables = slice(pick.choice([1, 2, 2, 2]))  # now and then, only some heads' pages
        cache.tables[tables, slot, :shared] = cache.tables[tables, -1, :shared]
        start = shared * BLOCK_TOKENS + pick.choice([0, 1, 70])
        spans.append((slot, start, pick.choice([1, 1, 3])))
    attention = kernels.build(PagedAttention, heads)

    def run(spans, qkv):
        return attend(kernels, attention, heads, spans, qkv, cache, rotates=False)

    qkvs = [torch.randn(length, 12 * 16) for _, _, length in spans]
    alone = [run([span], qkv) for span, qkv in zip(spans, qkvs, strict=True)]
    assert torch.equal(run(spans, torch.cat(qkvs)), torch.cat(alone))


FP8_TYPES = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", FP8_TYPES, ids=str)
def test_an_8_bit_cache(kernels, dtype):
    for shape, options in ((9, 3, 64), {}), ((4, 2, 24), {"softcap": 1.5, "window": 70}):
        fp8 = Fp8Cache(dtype, 0.005 + torch.rand(2, shape[1]) / 50)
        # With no rotation, both sides round the same numbers to 8 bits.
        check_attention(kernels, shape, fp8=fp8, rotates=False, **options)


@pytest.mark.parametrize("dtype", FP8_TYPES, ids=str)
def test_an_8_bit_cache_rounds_as_torch_does_and_saturates(kernels, dtype):
    exact = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    exact = exact[exact.isfinite()].sort().values
    ties, largest = (exact[1:] + exact[:-1]) / 2, torch.finfo(dtype).max
    values = torch.cat((exact, ties, ties * 1.001, ties * 0.999, exact[[0, -1]] * 9))
    qkv = torch.cat((torch.zeros(2 * len(values)), values))[None]
    heads, fp8 = Heads(1, 1, len(values), 1), Fp8Cache(dtype, torch.ones(2, 1))
    actual = attend_in_steps(kernels, heads, [qkv], [(1,)], rotates=False, fp8=fp8)
    assert actual[0].equal(values.clamp(-largest, largest).to(dtype).float())


def test_a_value_too_large_for_float16_saturates(instruction_set):
    kernels = CpuKernels(torch.float16, instruction_set, max_rows=1)
    qkv = torch.tensor([[0, 0, 0, 0, 1e6, -3e-6]])
    expected = torch.tensor([[65504, -3e-6]]).half().float()
    assert torch.equal(attend_in_steps(kernels, Heads(1, 1, 2, 1), [qkv], [(1,)]), expected)
