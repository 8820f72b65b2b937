"""Each instruction set that this machine runs, in each format, against the reference back end."""

import math
import random

import pytest
import torch

from plimsoll_proto import NO_TOKEN
from plimsoll_shard.config import BLOCK_TOKENS
from plimsoll_shard.models.architecture import Rope
from plimsoll_shard.models.rotary import Rotary
from plimsoll_shard.ops.backend import Batch, Expert, HeadNorms, Heads, Knobs, Routing
from plimsoll_shard.ops.cpu import _kernels
from plimsoll_shard.ops.cpu.backend import CpuBackend
from plimsoll_shard.ops.reference import ReferenceBackend
from plimsoll_shard.weights.matrix import Matrix, Quantization

CPU = torch.device("cpu")
EXACT = ReferenceBackend(torch.float32, CPU)


@pytest.fixture(autouse=True)
def _seeded_and_threaded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # as in a shard: torch's threads would spin on the kernels' cores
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


def random_codes(rows, bits, groups, has_bias=False):
    shape = rows, int(groups.max()) + 1
    codes = torch.randint(2**bits, (rows, len(groups)), dtype=torch.uint8)
    scales = torch.randn(shape) / 2**bits / math.sqrt(len(groups))
    zeros = torch.randint(2**bits + 1, shape).float()
    zeros[::3, 0], zeros[1::3, 0] = 0, 2**bits
    how = Quantization(bits, groups, lambda start, stop: (scales[start:stop], zeros[start:stop]))
    bias = torch.randn(rows) if has_bias else None
    return Matrix(rows, len(groups), lambda start, stop: codes[start:stop], bias, how)


def shuffled(groups):
    return groups[torch.randperm(len(groups))]


GROUPINGS = {
    "one": lambda depth: torch.zeros(depth, dtype=torch.long),
    "of 64": lambda depth: torch.arange(depth) // 64,
    "cut inside a group": lambda depth: (torch.arange(depth) + 123) // 128,
    "activation order": lambda depth: shuffled(torch.arange(depth) // 21),
}


def random_weights(backend, bits, depth, *outputs):
    """Matrices that can make one product, in activation order if `bits` is not 0."""
    groups = GROUPINGS["activation order"](depth)
    return [
        random_codes(rows, bits, groups) if bits else random_matrix(backend, rows, depth)
        for rows in outputs
    ]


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
    check_products(backend, rows, matrix, other)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_products(backend, bits, grouping, monkeypatch):
    monkeypatch.setattr("plimsoll_shard.weights.matrix.PIECE_ELEMENTS", 2**16)
    for rows, depth, outputs in [*SHAPES, (3, 200, 70)]:
        groups = GROUPINGS[grouping](depth)
        matrix, other = (random_codes(outputs, bits, groups, rows % 2) for _ in range(2))
        check_products(backend, rows, matrix, other)


def check_products(backend, rows, matrix, other):
    x, outputs = random_activations(backend, rows, matrix.columns), matrix.rows
    product = EXACT.linear(matrix)(x.float())
    assert_close(backend.linear(matrix)(x), product)

    gated = backend.gated_linear(matrix, other)(x)
    assert_close(gated, EXACT.gated_linear(matrix, other)(x.float()), gated.dtype)

    guarded = torch.randn(rows + 1, outputs + 3)
    expected = guarded.clone()
    expected[:rows, :outputs] += product
    backend.projection(matrix).add_to(guarded[:rows, :outputs], x)
    assert_close(guarded, expected)


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_a_product_of_a_row_is_the_same_to_the_bit_in_any_company(backend, bits):
    groups = GROUPINGS["cut inside a group"](300).clamp(max=1)
    matrix = random_codes(100, bits, groups) if bits else random_matrix(backend, 100, 300)
    multiply = backend.linear(matrix)
    x = random_activations(backend, 120, 300)
    together = multiply(x).clone()
    for rows in range(1, 15):
        assert torch.equal(multiply(x[7 : 7 + rows]), together[7 : 7 + rows])


def random_mixture(backend, bits, width, inner, count, per_row, normalises=True):
    experts = [
        Expert(
            *random_weights(backend, bits, width, inner, inner),
            *random_weights(backend, bits, inner, width),
        )
        for _ in range(count)
    ]
    return Routing(*random_weights(backend, bits, width, count), per_row, normalises), experts


def through_experts(experts, x, is_crowded=False):
    residual = torch.ones(x.shape)
    experts.add_to(residual, x, is_crowded)
    return residual


@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize(
    ("width", "inner", "count", "per_row", "normalises"),
    [(64, 96, 8, 2, True), (33, 7, 19, 5, False), (70, 131, 2, 2, True)],
)
def test_experts(backend, bits, width, inner, count, per_row, normalises):
    mixture = random_mixture(backend, bits, width, inner, count, per_row, normalises)
    experts, exact = backend.experts(*mixture), EXACT.experts(*mixture)
    for rows, is_crowded in (700, True), (700, False), (1, False), (9, True):
        backend._workspace._bytes.fill_(255)  # NaN in any format
        x = random_activations(backend, rows, width)
        expected = through_experts(exact, x.float(), is_crowded)
        assert_close(through_experts(experts, x, is_crowded), expected, x.dtype)


def test_experts_give_a_row_the_same_bits_in_any_company_even_that_of_nan(backend):
    experts = backend.experts(*random_mixture(backend, 0, 48, 40, 6, 3))
    x = random_activations(backend, 120, 48)
    x[5] = math.nan
    together = through_experts(experts, x)
    assert together.isnan().any(dim=1).nonzero().tolist() == [[5]]
    for rows in 1, 2, 7, 30:
        assert torch.equal(through_experts(experts, x[7 : 7 + rows]), together[7 : 7 + rows])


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


def test_recorded_layers_follow_the_step_and_the_pool(backend):
    width, heads = 32, Heads(2, 1, 16, scale=0.25)
    embedding = backend.vocabulary(random_matrix(backend, 50, width))
    norm, attend = backend.rms_norm(torch.ones(width), 1e-6), backend.attention(heads)
    qkv = backend.linear(*random_weights(backend, 4, width, 64))
    output = backend.projection(random_matrix(backend, width, width))
    experts = backend.experts(*random_mixture(backend, 0, width, 20, 4, 2))
    calls = []

    def layers(residual, batch, caches):
        calls.append(len(residual))
        for cache in caches:
            output.add_to(residual, attend(qkv(norm(residual)), batch, cache))
            experts.add_to(residual, norm(residual), batch.crowds_experts)

    def run(stack, pools):
        results = []
        for pool, spans, is_crowded in [
            (0, [(0, 0, 3)], True),
            (0, [(1, 0, 20), (0, 3, 1)], False),
            (1, [(1, 0, 2)], False),
            (1, [(1, 2, 1)], True),
        ]:
            positions = torch.cat([torch.arange(at, at + n) for _, at, n in spans]).int()
            rotation = Rotary(Rope(10_000), 16, CPU)(positions)
            tables = torch.tensor([[1], [0]], dtype=torch.int32)
            batch = Batch(torch.tensor(spans).int(), tables, positions, rotation, is_crowded)
            residual = embedding.lookup(positions)
            stack(residual, batch, list(pools[pool]))
            results.append(residual.clone())
        return torch.cat(results)

    pools = torch.zeros(2, 2, 2, 1, 2, backend.block_elements(16), dtype=backend.dtype)
    replayed = run(backend.record(layers), pools[0])
    assert calls == [3, 2]
    assert torch.equal(replayed, run(layers, pools[1]))
    assert torch.equal(*pools)


def test_a_value_too_large_for_float16_saturates(instruction_set):
    backend = CpuBackend(torch.float16, instruction_set, max_rows=1)
    qkv = torch.tensor([[0, 0, 0, 0, 1e6, -3e-6]])
    expected = torch.tensor([[65504, -3e-6]]).half().float()
    assert torch.equal(attend_in_steps(backend, (1, 1, 2), [qkv], [(1,)]), expected)


def sample(backend, logits, knobs, masks=None):
    masks = torch.empty(0, 0) if masks is None else masks
    logits, tokens = logits.clone(), torch.empty(len(logits), dtype=torch.int32)
    backend.sample(logits, torch.tensor(knobs, dtype=torch.float32), masks, tokens)
    return tokens.tolist(), logits


@pytest.mark.parametrize("vocabulary", [1, 5, 67, 5003])
@pytest.mark.parametrize("has_ties", [False, True])
def test_sampling(instruction_set, vocabulary, has_ties):
    pick = random.Random(0)
    knobs = [
        Knobs(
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
    logits = 3 * torch.randn(len(knobs), vocabulary)
    logits[:, 1::4] = -math.inf
    if has_ties:
        logits = logits.mul(8).round() / 8
    masks = torch.randint(256, (2, math.ceil(vocabulary / 8)), dtype=torch.uint8)
    tokens, left = sample(CpuBackend(torch.float32, instruction_set, 1), logits, knobs, masks)
    expected_tokens, expected_left = sample(EXACT, logits, knobs, masks)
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
