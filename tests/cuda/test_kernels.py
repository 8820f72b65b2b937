"""Every Triton kernel under the interpreter, against the reference back end.

The interpreter's bfloat16 products are wrong, so the 16-bit cases are in float16.
"""

import math
import random

import pytest
import torch
from plimsoll_shard.kernels.backend import Batch, Expert, Heads, Routing

from plimsoll_launcher.gpu_check.kernels import Codes, Comparison
from plimsoll_shard.kernels.cuda import attention, layout, products, sampling
from plimsoll_shard.kernels.cuda.backend import CudaBackend
from plimsoll_shard.kernels.cuda.tiles import Gpu
from plimsoll_shard.kernels.cuda.workspace import Workspace
from plimsoll_shard.weights.matrix import Matrix

# With few processors, so that some steps are split and some are not.
T4, L4, H100 = Gpu((7, 5), 2, 65_536), Gpu((8, 9), 3, 101_376), Gpu((9, 0), 4, 232_448)
SETUPS = {"T4 float32": (T4, torch.float32), "L4": (L4, torch.half), "H100": (H100, torch.half)}


def create_backend(gpu, dtype):
    return CudaBackend(Workspace(gpu, dtype, torch.device("cpu"), 600, lambda _: None))


@pytest.fixture(params=SETUPS)
def compare(request):
    return Comparison(create_backend(*SETUPS[request.param]))


@pytest.mark.parametrize(("tokens", "width"), [(2, 1), (130, 35), (7, 1100)])
def test_vocabulary(compare, tokens, width):
    compare.vocabulary(tokens, width)


@pytest.mark.parametrize(("width", "inner"), [(8, 7), (64, 128), (577, 1030)])
def test_norms_and_the_gated_activation(compare, width, inner):
    compare.feed_forward([1, 5], width, inner)


@pytest.mark.parametrize(
    ("codes", "width", "inner"),
    [
        (Codes(4, 128), 128, 256),
        (Codes(4, 24, is_reordered=True), 72, 41),
        (Codes(8, 10**6), 70, 64),
        (Codes(8, 32, is_reordered=True), 64, 32),
    ],
    ids=str,
)
def test_quantized_products(compare, codes, width, inner):
    compare.feed_forward([1, 3, 17], width, inner, codes)


def test_quantized_weights_are_expanded_in_parts_for_many_rows(monkeypatch):
    monkeypatch.setattr(products, "_EXPANDED_ELEMENTS", 32 * 96)
    Comparison(create_backend(T4, torch.half)).feed_forward([33], 72, 41, Codes(4, 24, True))


@pytest.mark.parametrize(
    ("count", "per_row", "codes"),
    [(4, 2, None), (5, 3, None), (1, 1, None), (3, 2, Codes(4, 16, True)), (3, 1, Codes(8, 32))],
    ids=str,
)
def test_experts(compare, count, per_row, codes):
    compare.experts([1, 9, 37], 32, 20, count, per_row, codes)


def test_a_row_of_nan_is_routed_like_any_other_and_harms_no_neighbour():
    ones = Matrix(4, 4, lambda start, stop: torch.ones(stop - start, 4))
    backend = create_backend(L4, torch.half)
    experts = backend.experts(Routing(ones, 2, True), [Expert(ones, ones, ones)] * 4)
    x, residual = torch.tensor([[math.nan] * 4, [1] * 4]).half(), torch.zeros(2, 4)
    experts.add_to(residual, x, False)
    backend.settle()
    assert residual[0].isnan().all()
    assert residual[1].tolist() == pytest.approx([64 / (1 + math.exp(-4))] * 4, rel=2e-3)


RAGGED_STEPS = [(70, 1, 0), (1, 30, 0), (1, 1, 1), (1, 0, 0), (66, 1, 2), (2, 0, 0)]


@pytest.mark.parametrize(
    ("heads", "has_norms"),
    [
        (Heads(6, 2, 64, 1 / 8), False),
        (Heads(2, 2, 2, 1), False),
        (Heads(7, 1, 80, 0.1, window=33), True),
        (Heads(1, 1, 250, 0.06, window=1), False),
        (Heads(4, 1, 24, 0.5, window=70, softcap=2), False),
        (Heads(19, 1, 16, 1 / 4), True),
    ],
    ids=str,
)
def test_attention(compare, heads, has_norms, monkeypatch):
    # So that these short contexts are split, into more parts than are merged at once.
    monkeypatch.setattr(layout, "_LEAST_SHARE", 16)
    monkeypatch.setattr(attention, "_MERGED_LINES", 2)
    compare.attention(heads, RAGGED_STEPS, has_norms)


def test_attention_over_more_spans_and_rows_than_one_piece_of_the_layout():
    compare = Comparison(create_backend(H100, torch.half))
    compare.attention(Heads(1, 1, 16, 1 / 4), [(1,) * 258 + (300, 2)])


@pytest.mark.parametrize("window", [0, 5000])
def test_jobs_cover_each_context_once_and_none_has_much_more_than_its_share(window):
    pick, division = random.Random(0), layout.Division(4, window, shares=50)
    layouts = layout.Layouts(Workspace(H100, torch.half, torch.device("cpu"), 600, None))
    layouts.reserve(division)
    spans = [(slot, pick.randrange(300), pick.choice([1, 1, 6])) for slot in range(20)]
    spans[7] = 7, 100_000, 1
    positions = [position for _, start, n in spans for position in range(start, start + n)]
    tables = torch.zeros(20, 4000, dtype=torch.int32)
    batch = Batch(torch.tensor(spans).int(), tables, torch.tensor(positions), None)
    jobs = [job for job in layouts.of(batch, division).jobs.tolist() if job[3] > 0]

    for row, position in enumerate(positions):
        own = [range(job[4], job[5]) for job in jobs if job[1] <= row < job[1] + job[3]]
        first = max(0, position + 1 - window) if window else 0
        assert [k for keys in own for k in keys if first <= k <= position] == [
            *range(first, position + 1)
        ]
    costs, parts = [job[5] - job[4] for job in jobs], [job[6] for job in jobs if job[6] >= 0]
    assert max(costs) < sum(costs) / division.shares + 128
    assert len(set(parts)) == len(parts) > 10
    assert max(parts) < 2 * division.shares


@pytest.mark.parametrize("tokens", [1, 5, 67, 300])
def test_sampling(monkeypatch, tokens):
    monkeypatch.setattr(sampling, "_LONGEST_PIECE", 128)
    Comparison(create_backend(L4, torch.half)).sampling(40, tokens)


def test_the_comparison_notices_a_window_that_is_one_too_long():
    backend = create_backend(L4, torch.half)
    plain = backend.attention
    backend.attention = lambda heads, norms: plain(Heads(2, 1, 16, 1 / 4, window=34), norms)
    with pytest.raises(AssertionError, match="are off by"):
        Comparison(backend).attention(Heads(2, 1, 16, 1 / 4, window=33), RAGGED_STEPS)
