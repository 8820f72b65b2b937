"""Every Triton kernel under the interpreter, against its definition in torch.

The interpreter's bfloat16 matmuls are wrong, so the 16-bit cases are in float16.
"""

import math
import random
from dataclasses import replace
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from torch.nn.functional import ScalingType

from plimsoll_launcher.gpu_check.batches import batch_of, scattered_cache
from plimsoll_launcher.gpu_check.kernels import Comparison
from plimsoll_launcher.gpu_check.random_codes import LAYOUTS, Quantized, random_codes
from plimsoll_shard.kernels.attention import Heads, PagedAttention
from plimsoll_shard.kernels.cuda import (
    attention,
    attention_plan,
    experts,
    lora_kernels,
    matmul,
    sampling,
)
from plimsoll_shard.kernels.cuda.kernels import CudaKernels
from plimsoll_shard.kernels.cuda.span_tiles import SpanTiles
from plimsoll_shard.kernels.experts import Expert, FusedExperts
from plimsoll_shard.kernels.linear import GatedLinear, Linear
from plimsoll_shard.kernels.routing import TopK
from plimsoll_shard.spec.cache import kv_cache
from plimsoll_shard.spec.layers.experts import Routing
from plimsoll_shard.spec.layers.mlp import Activation
from plimsoll_shard.weights.matrix import FloatMatrix
from tests.cuda.small_gpus import CPU, H100, L4, SETUPS, T4, create_kernels

pytestmark = pytest.mark.usefixtures("scratch_of_nan")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ONES = FloatMatrix(4, 4, lambda start, stop: torch.ones(stop - start, 4))


@pytest.fixture(params=SETUPS)
def compare(request):
    return Comparison(create_kernels(*SETUPS[request.param]), row_gap=3)


@pytest.mark.parametrize(("vocab_size", "width"), [(2, 1), (130, 35), (7, 1100)])
def test_embedding(compare, vocab_size, width):
    compare.embedding(vocab_size, width)


@pytest.mark.parametrize("width", [1, 64, 577])
def test_norms(compare, width):
    compare.norms(5, width)
    compare.split_norm(5, 2 * width)


@pytest.mark.parametrize(("groups", "size"), [(3, 20), (11, 128), (2, 1100)])
def test_grouped_norm(compare, groups, size):
    compare.grouped_norm(3, groups, size)


@pytest.mark.parametrize("size", [2, 80, 256])
def test_rotary_angles(size):
    Comparison(create_kernels(L4), row_gap=3).rotary_angles(size)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(("width", "inner"), [(8, 7), (64, 128), (577, 1030)])
def test_mlp(compare, width, inner, activation):
    compare.mlp([1, 5], width, inner, activation=activation)


@pytest.mark.parametrize(("inputs", "outputs"), [(77, [45, 3]), (1168, [264])])
def test_lora(compare, inputs, outputs):
    compare.lora([1, 21], inputs, outputs)


def test_lora_sorts_more_rows_than_it_reads_at_once(monkeypatch):
    monkeypatch.setattr(lora_kernels, "_LANES", tl.constexpr(2))
    Comparison(create_kernels(L4), row_gap=3).lora([35], 8, [8])


def test_an_mlp_without_a_gate(compare):
    compare.mlp([1, 5], 64, 41, [None, Quantized("nvfp4", 16)], "relu2", is_gated=False)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_gated_multiply(activation):
    for setup in SETUPS["T4 float32"], SETUPS["L4"]:
        Comparison(create_kernels(*setup), row_gap=3).gated_multiply(3, 1030, activation)


def test_scaled_add(compare):
    compare.scaled_add(3, 1030)


@pytest.mark.parametrize("copied", [0, 6])
def test_headwise_linear(compare, copied):
    for rows in 1, 7:
        compare.headwise_linear(rows, 5, 14, 22, copied)


@pytest.mark.parametrize(
    ("formats", "width", "inner"),
    [
        ([Quantized("gptq", 128)], 128, 256),
        ([Quantized("gptq", 24, is_reordered=True)], 72, 41),
        ([Quantized("int8", 10**6)], 70, 64),
        ([Quantized("gptq 8", 32, is_reordered=True)], 64, 32),
        ([Quantized("fp8", 128)], 144, 40),
        ([Quantized("nvfp4", 16)], 128, 48),
        ([Quantized("mxfp4", 32), None, Quantized("int4", 32)], 64, 96),
    ],
    ids=str,
)
def test_quantized_matmuls(compare, formats, width, inner):
    compare.mlp([1, 3, 17], width, inner, formats)


@pytest.mark.parametrize("group_size", [128, 10**6])
def test_fp8_activations(group_size):
    compare = Comparison(create_kernels(H100), row_gap=3)
    compare.mlp([1, 17], 384, 128, [Quantized("w8a8", group_size)])
    compare.experts([17], 128, 128, 2, 2, [Quantized("w8a8", group_size)])


@pytest.mark.parametrize(
    ("gpu", "layout", "rows", "is_rounded"),
    [
        (L4, "w8a8", 17, True),
        (L4, "w8a8", 16, False),
        (L4, "fp8", 17, False),
        (T4, "w8a8", 17, False),
    ],
)
def test_only_large_steps_of_w8a8_weights_round_their_inputs(gpu, layout, rows, is_rounded):
    matrix = random_codes(32, LAYOUTS[layout], torch.zeros(64).long())
    x, out = torch.randn(rows, 64).half(), torch.empty(rows, 32).half()
    create_kernels(gpu).build(Linear, matrix)(x, out)
    exact = x.float() @ matrix.dequantize().read(0, 32).T
    error = (out - exact).norm() / exact.norm()
    assert 0.01 < error < 0.04 if is_rounded else error < 0.001


def scaled_mm(a, b, a_scales, a_recipe, b_scales, b_recipe, use_fast_accum):
    """torch's, which on a CPU has no scales for blocks. It demands the layouts that CUDA's does."""
    (rows, k), outputs = a.shape, b.shape[1]
    assert (a.stride(), b.stride(), rows % 4) == ((k, 1), (1, k), 0)
    if (a_recipe, b_recipe) == (ScalingType.RowWise, ScalingType.RowWise):
        assert (a_scales.shape, b_scales.shape) == ((rows, 1), (1, outputs))
    else:
        assert (a_recipe, b_recipe) == (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128)
        padded = -(-k // 512) * 4
        assert (a_scales.stride(), b_scales.stride()) == ((1, rows), (1, padded))
        assert b_scales.shape == (padded, outputs // 128)
        a_scales = a_scales.repeat_interleave(128, 1)
        b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k]
    return ((a.float() * a_scales) @ (b.float() * b_scales)).half()


@pytest.mark.parametrize("group_size", [128, 10**6])
def test_large_fp8_steps_go_through_torch_in_sizes_that_have_run(group_size, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        F, "scaled_mm", lambda *x, **y: sizes.append(len(x[0])) or scaled_mm(*x, **y)
    )
    monkeypatch.setattr(matmul, "uses_scaled_mm", lambda *_: True)
    monkeypatch.setattr(matmul, "MIN_SCALED_MM_ROWS", 17)
    monkeypatch.setattr(matmul, "SCALED_MM_ROWS", 48)
    compare = Comparison(create_kernels(H100), row_gap=3)
    compare.mlp([53, 17], 384, 256, [Quantized("w8a8", group_size)])
    assert sizes == 2 * [48, 32, 16, 48] + 2 * [32]

    weights = random_codes(128, LAYOUTS["w8a8"], torch.arange(256) // group_size)
    x, outs = torch.randn(20, 256).half(), torch.empty(2, 20, 128).half()
    for bias, out in zip((None, torch.zeros(128)), outs, strict=True):
        create_kernels(H100).build(GatedLinear, replace(weights, bias=bias), None, "relu")(x, out)
    assert outs[0].equal(outs[1])  # only the second was copied


def test_fp8_scales_that_differ_within_a_block_stay_with_our_kernel(monkeypatch):
    monkeypatch.setattr(matmul, "uses_scaled_mm", lambda *_: True)
    monkeypatch.setattr(matmul, "MIN_SCALED_MM_ROWS", 17)
    monkeypatch.setattr("plimsoll_launcher.gpu_check.random_codes.FP8_BLOCK", 64)
    Comparison(create_kernels(H100)).mlp([17], 256, 256, [Quantized("w8a8", 128)])


def test_fp8_activations_keep_zeros_and_nan_in_their_rows():
    matrix = random_codes(32, LAYOUTS["w8a8"], torch.arange(256) // 128)
    x, out = torch.randn(17, 256).half(), torch.empty(17, 32).half()
    x[0], x[1, 200] = 0, math.nan
    create_kernels(L4).build(Linear, matrix)(x, out)
    assert not out[0].any()
    assert not out[1].isfinite().any()
    assert out[2:].isfinite().all()


@pytest.mark.parametrize(
    "quantized", [Quantized("gptq", 24, True), Quantized("nvfp4", 16)], ids=str
)
def test_for_many_rows_weights_are_dequantized_a_slice_at_a_time(monkeypatch, quantized):
    monkeypatch.setattr("plimsoll_shard.weights.matrix.PIECE_CODES", 2000)
    monkeypatch.setattr("plimsoll_shard.kernels.cuda.packing._UNPACKED_CODES", 700)
    monkeypatch.setattr(matmul, "DEQUANTIZED_ELEMENTS", 32 * 96)
    Comparison(create_kernels(T4), row_gap=3).mlp([33], 72, 41, [quantized])


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (5, 3), (128, 8)])
def test_routing(count, top_k, normalises):
    Comparison(create_kernels(L4), row_gap=3).routing(9, count, Routing(top_k, normalises))


@pytest.mark.parametrize("has_vectors", [False, True])
@pytest.mark.parametrize(
    ("count", "routing"),
    [
        (7, Routing(3, True, scale=1.5)),
        (15, Routing(4, False, "sigmoid", groups=5, top_groups=2)),
        (6, Routing(4, True, groups=3, top_groups=1)),  # more than its best group has
        (256, Routing(8, True, "sigmoid", groups=8, top_groups=4, scale=2.5)),
        (512, Routing(22, True, "sigmoid", scale=5)),
    ],
    ids=str,
)
def test_routing_by_sigmoid_bias_and_groups(count, routing, has_vectors):
    Comparison(create_kernels(L4), row_gap=3).routing(9, count, routing, has_vectors)


@pytest.mark.parametrize(
    ("count", "top_k", "formats", "activation"),
    [
        (4, 2, [None], "silu"),
        (5, 3, [None], "gelu_tanh"),
        (1, 1, [None], "silu"),
        (3, 2, [Quantized("gptq", 16, True)], "silu"),
        (3, 1, [Quantized("gptq 8", 32)], "silu"),
        (2, 1, [Quantized("nvfp4", 16)], "silu"),
        # One expert in floats, two alike, and one whose gate and up differ.
        (4, 2, [*[None] * 3, *[Quantized("gptq", 16, True)] * 7, Quantized("fp8", 32)], "silu"),
    ],
    ids=str,
)
def test_experts(compare, count, top_k, formats, activation, monkeypatch):
    monkeypatch.setattr(experts, "_TILE", 64)  # so that the sort takes more than one pass
    compare.experts([1, 9, 37], 32, 20, count, top_k, formats, activation)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu2", "is_gated": False},
        {"activation": "clamped_swiglu", "has_bias": True},
        {"activation": "clamped_swiglu", "has_bias": True, "formats": [Quantized("mxfp4", 32)]},
        {"has_bias": True, "formats": [*[None] * 3, *[Quantized("mxfp4", 32)] * 6]},
    ],
    ids=str,
)
def test_experts_without_a_gate_or_with_biases(options):
    Comparison(create_kernels(L4), row_gap=3).experts([1, 9], 32, 20, 3, 2, **options)


@pytest.mark.parametrize("routing", [Routing(2, True), Routing(2, True, "sigmoid", 2, 1)], ids=str)
def test_a_row_of_nan_is_routed_like_any_other_and_harms_no_neighbour(routing):
    kernels, x = create_kernels(L4), torch.tensor([[math.nan] * 4, [1] * 4]).half()
    ids, weights, out = torch.full((2, 2), -1).int(), torch.empty(2, 2), torch.empty_like(x)
    kernels.build(TopK, routing)(x, ids, weights)
    assert ids.tolist() == [[0, 1], [0, 1]]
    kernels.build(FusedExperts, [Expert(ONES, ONES, ONES)] * 4, "silu", 2)(x, ids, weights, out)
    assert out[0].isnan().all()
    assert out[1].tolist() == pytest.approx([64 / (1 + math.exp(-4))] * 4, rel=2e-3)


RAGGED_STEPS = [(70, 1, 0), (1, 30, 0), (1, 1, 1), (1, 0, 0), (66, 1, 2), (2, 0, 0)]


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (Heads(6, 2, 64, 1 / 8), {}),
        (Heads(3, 3, 2, 1), {}),
        (Heads(7, 1, 80, 0.1, window=33), {"has_norms": True}),
        (Heads(1, 1, 250, 0.06, window=1), {}),
        (Heads(4, 1, 24, 0.5, window=70, softcap=2), {}),
        (Heads(19, 1, 15, 1 / 4), {"has_norms": True, "rotated": 0}),
        # With no rotation, both sides round the same numbers to 8 bits.
        (Heads(4, 2, 24, 0.2, softcap=2), {"cache_dtype": E4M3, "rotated": 0}),
        (Heads(4, 2, 24, 0.2, window=40), {"cache_dtype": E5M2, "rotated": 0}),
    ],
    ids=str,
)
def test_attention(compare, heads, options, monkeypatch):
    # So that these short contexts are split, into more chunks than are merged at once.
    monkeypatch.setattr(attention_plan, "_MIN_CHUNK", 16)
    monkeypatch.setattr(attention, "_MERGE_ROWS", 2)
    compare.attention(heads, RAGGED_STEPS, **options)


LATENT = {"kv_projections": 1, "latent_size": 22}


@pytest.mark.parametrize(
    ("setup", "heads", "options"),
    [
        ("T4 float32", Heads(4, 2, 20, 0.2), {"rotated": 6, "has_norms": True}),
        ("T4 float32", Heads(3, 1, 12, 0.3, query_scaling=(0.3, 16)), {"has_sinks": True}),
        (
            "L4",
            Heads(4, 2, 12, 0.3, window=40),
            {"has_sinks": True, "cache_dtype": E4M3, "rotated": 0},
        ),
        ("L4", Heads(2, 1, 24, 0.2, kv_projections=0), {"has_norms": True}),
        (
            "L4",
            Heads(2, 2, 512, 0.04, kv_projections=1),
            {"has_norms": True, "normalises_values": True},
        ),
        ("T4 float32", Heads(5, 1, 34, 0.2, **LATENT), {"rotated": 12}),
        ("L4", Heads(5, 1, 34, 0.2, **LATENT), {"rotated": 0, "cache_dtype": E4M3}),
    ],
    ids=str,
)
def test_attention_options(setup, heads, options, monkeypatch):
    monkeypatch.setattr(attention_plan, "_MIN_CHUNK", 16)
    compare = Comparison(create_kernels(*SETUPS[setup]), row_gap=3)
    compare.attention(heads, [(37, 1), (1, 1), (1, 0), (9, 2), (2, 0)], **options)


@pytest.mark.parametrize(
    ("setup", "heads", "options"),
    [
        ("H100", Heads(35, 1, 576, 0.04, kv_projections=1, latent_size=512), {"rotated": 64}),
        ("T4 float32", Heads(70, 2, 8, 0.3), {"has_sinks": True}),
    ],
    ids=str,
)
def test_more_query_heads_than_a_tile_has_rows(setup, heads, options, monkeypatch):
    monkeypatch.setattr(attention_plan, "_MIN_CHUNK", 2)
    compare = Comparison(create_kernels(*SETUPS[setup]), row_gap=3)
    compare.attention(heads, [(3, 1), (1, 0)], **options)


def test_attention_over_more_spans_and_rows_than_the_plan_takes_at_once():
    Comparison(create_kernels(H100)).attention(Heads(1, 1, 16, 1 / 4), [(1,) * 258 + (300, 2)])


@pytest.mark.parametrize("seed", range(4))
def test_empty_spans_and_rows_in_no_span_get_no_tiles(seed):
    pick, tiles = random.Random(seed), SpanTiles(4, 64, CPU)
    spans = [(slot, 7, pick.choice([1, 1, 4, 9])) for slot in range(pick.randint(1, 5))]
    tiles.table.fill_(3)  # as an earlier step may have left it
    real = batch_of(spans, CPU)
    padded = batch_of(spans + [(9, 0, 0)] * (seed % 2 * 3), CPU)._replace(rows=real.rows + 11)
    tiles.compute(padded)
    rows = [
        (slot, row + token, position + token)
        for slot, row, position, count, *_ in tiles.table[: tiles.count(padded)].tolist()
        for token in range(count)
    ]
    assert rows == list(zip(real.slots.tolist(), range(99), real.positions.tolist(), strict=False))


def test_attention_reaches_pages_beyond_32_bit_offsets():
    kernels, heads = create_kernels(L4), Heads(2, 2, 16, 1 / 4)
    attend, batch = kernels.build(PagedAttention, heads), batch_of([(0, 0, 40)], CPU)
    near = scattered_cache(kv_cache(2, 16, 2).parts, 1, 2, CPU)
    pages, page_bytes = near.pool.shape
    skipped = 2**31 * kernels.dtype.itemsize // page_bytes
    # Only the pages that are written take any memory.
    pool = torch.empty(skipped + pages, page_bytes, dtype=torch.uint8)
    pool[skipped:] = near.pool
    far = near._replace(pool=pool, tables=near.tables + skipped)
    qkv, outs = torch.randn(40, 6 * 16).half(), torch.zeros(2, 40, 2 * 16).half()
    kernels.plan_step(batch)
    for cache, out in zip((near, far), outs, strict=True):
        attend(qkv, None, batch, cache, out)
    assert outs[0].equal(outs[1])
    assert pool[skipped:].equal(near.pool)


@pytest.mark.parametrize("window", [0, 5000])
def test_work_items_cover_each_context_once_and_none_is_much_above_the_average(window):
    pick, tiling = random.Random(0), attention_plan.Tiling(4, window, chunks=50)
    plan = attention_plan.AttentionPlan(tiling, 600, CPU)
    spans = [(slot, pick.randrange(300), pick.choice([1, 1, 6])) for slot in range(20)]
    spans[7] = 7, 100_000, 1
    batch = batch_of(spans, CPU)
    plan.compute(batch)
    items = [item for item in plan.work_items(batch).tolist() if item[3] > 0]

    for row, position in enumerate(batch.positions.tolist()):
        own = [range(item[4], item[5]) for item in items if item[1] <= row < item[1] + item[3]]
        first = max(0, position + 1 - window) if window else 0
        assert [k for keys in own for k in keys if first <= k <= position] == [
            *range(first, position + 1)
        ]
    if window:
        assert all(item[4] > item[2] - window for item in items)
    costs = [item[5] - item[4] for item in items]
    partials = [item[6] for item in items if item[6] >= 0]
    assert max(costs) < sum(costs) / tiling.chunks + 128
    assert len(set(partials)) == len(partials) > 10
    assert max(partials) < 2 * tiling.chunks


@pytest.mark.parametrize("vocab_size", [1, 5, 67, 300])
def test_sampling(monkeypatch, vocab_size):
    monkeypatch.setattr(sampling, "_MAX_TILE", 128)
    Comparison(create_kernels(L4), row_gap=3).sampling(40, vocab_size)


def test_the_comparison_notices_a_window_that_is_one_too_long(monkeypatch):
    def too_long(kernels, heads, *others):
        return attention.CudaPagedAttention(kernels, replace(heads, window=34), *others)

    monkeypatch.setitem(CudaKernels.tuned, PagedAttention, too_long)
    with pytest.raises(AssertionError, match="are off by"):
        Comparison(create_kernels(L4)).attention(Heads(2, 1, 16, 1 / 4, window=33), RAGGED_STEPS)


def test_the_comparison_refuses_to_compare_a_definition_with_itself(monkeypatch):
    monkeypatch.delitem(CudaKernels.tuned, GatedLinear)
    with pytest.raises(AssertionError, match="gated linear has no tuned version"):
        Comparison(create_kernels(L4)).mlp([1], 8, 8)
