"""The Triton kernels that keep a state, under the interpreter, against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from plimsoll_launcher.gpu_check.batches import batch_of, scattered_cache
from plimsoll_launcher.gpu_check.kernels import Comparison
from plimsoll_shard.kernels.convolution import CausalConvolution
from plimsoll_shard.kernels.cuda import recurrence
from plimsoll_shard.kernels.cuda.tiles import Gpu, Tile
from plimsoll_shard.kernels.recurrence import GatedDeltaRule, StateHeads
from plimsoll_shard.spec.cache import convolution_parts, recurrent_parts
from tests.cuda.small_gpus import CPU, L4, SETUPS, create_kernels

pytestmark = pytest.mark.usefixtures("scratch_of_nan")
# Spans of whole and part chunks, on both sides of the shortest chunked one, and shorter than a
# convolution's state. The last sequence starts in a decode step.
STEPS = [(70, 1, 0), (2, 32, 0), (1, 1, 1), (1, 0, 0), (7, 8, 33), (1, 1, 2)]
RULES = pytest.mark.parametrize("is_delta_rule", [True, False], ids=["delta rule", "Mamba-2"])


@pytest.fixture
def chunked_in_float32(monkeypatch):
    """No GPU does this, but it shows errors that float16's rounding would hide."""
    monkeypatch.setattr(Gpu, "uses_tensor_cores", lambda *_: True)
    return Comparison(create_kernels(L4, torch.float32), row_gap=3)


@pytest.mark.parametrize(
    ("setup", "channels", "taps", "has_bias", "has_silu"),
    [("T4 float32", 531, 4, True, True), ("L4", 20, 3, False, False), ("L4", 64, 2, True, False)],
)
def test_convolution(setup, channels, taps, has_bias, has_silu):
    compare = Comparison(create_kernels(*SETUPS[setup]), row_gap=3)
    compare.convolution(STEPS, channels, taps, has_bias, has_silu)


def test_a_convolution_longer_than_a_tile_runs_as_its_definition():
    kernels = create_kernels(L4)
    Comparison(kernels).convolution(STEPS, 16, 33, has_bias=False, has_silu=False)
    kernels.build(CausalConvolution, torch.ones(34, 16), None, False)
    assert (kernels.untuned, kernels.is_capturable) == ({"causal convolution"}, False)


@RULES
def test_a_recurrence_token_by_token(is_delta_rule):
    compare = Comparison(create_kernels(*SETUPS["T4 float32"]), row_gap=3)
    steps = [(34, 1, 0), (2, 3, 0), (1, 1, 1)]
    compare.recurrence(StateHeads(1, 2, 12, 20, first_part=1), steps, is_delta_rule)


@RULES
def test_a_recurrence_in_chunks(chunked_in_float32, is_delta_rule, monkeypatch):
    # So that a head's state is split over two programs.
    monkeypatch.setattr(recurrence, "state_tile", lambda *_, **__: Tile(16, 16, 4, 1))
    heads = StateHeads(2, 4, 12, 20, first_part=3)
    chunked_in_float32.recurrence(heads, STEPS, is_delta_rule, step_limits=(0.5, 1.5))


@pytest.fixture
def tf32(monkeypatch):
    """Tensor cores ignore the last 13 bits of a float32, which the interpreter keeps."""
    dot = InterpreterBuilder.create_dot

    def truncated(self, a, b, total, precision, *others):
        if precision.name == "TF32" and a.data.dtype == np.float32:
            a, b = (
                replace(x, data=(x.data.view(np.int32) & -(2**13)).view(np.float32)) for x in (a, b)
            )
        return dot(self, a, b, total, precision, *others)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", truncated)


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize(
    ("heads", "is_delta_rule"),
    [(StateHeads(1, 2, 128, 128, 1), True), (StateHeads(1, 2, 256, 64, 1), False)],
    ids=["Qwen3.5", "Mamba-2"],
)
def test_heads_of_real_sizes_in_float16(heads, is_delta_rule):
    compare = Comparison(create_kernels(L4), row_gap=3)
    compare.recurrence(heads, [(70, 1), (1, 1), (9, 0)], is_delta_rule)


@pytest.mark.usefixtures("tf32")
def test_tf32_is_accurate_enough_when_a_token_is_repeated():
    heads = StateHeads(2, 4, 128, 128, 0)
    Comparison(create_kernels(L4)).recurrence(heads, [(200,)], True, repeats_keys=True)


def test_chunks_stay_accurate_when_a_token_is_repeated(chunked_in_float32):
    chunked_in_float32.recurrence(
        StateHeads(1, 2, 16, 16, 0), [(96,), (1,)], True, repeats_keys=True
    )


@pytest.mark.parametrize("definition", [CausalConvolution, GatedDeltaRule])
def test_the_rows_that_pad_a_graph_write_only_to_their_own_pages(definition):
    """They share one slot, and each is at position 0. The pool is beyond 32-bit offsets."""
    kernels, x = create_kernels(L4), torch.randn(4, 48).half()
    if definition is CausalConvolution:
        operation = kernels.build(definition, torch.ones(4, 16), None, True)
        parts, inputs = convolution_parts(16, 4), [x[:, :16]]
    else:
        heads = StateHeads(1, 1, 16, 16, first_part=0)
        operation = kernels.build(definition, heads, -torch.ones(1), torch.ones(1))
        parts, inputs = recurrent_parts(1, 16, 16), [x, x[:, :2]]
    near = scattered_cache(parts, 2, 1, CPU)
    near = near._replace(tables=near.tables.repeat(1, 1, 2))
    skipped = 2**33 // near.pool.shape[1]
    # Only the pages that are written take any memory.
    pool = torch.empty(skipped + len(near.pool), near.pool.shape[1], dtype=torch.uint8)
    pool[skipped:] = near.pool
    far, outs = near._replace(pool=pool, tables=near.tables + skipped), torch.zeros(2, 4, 16).half()
    for position in 0, 1:
        for cache, out, padding in zip((near, far), outs, (0, 3), strict=True):
            batch = batch_of([(0, position, 1), *[(1, 0, 1)] * padding], CPU)
            kernels.plan_step(batch)
            operation(*(each[: batch.rows] for each in inputs), batch, cache, out[: batch.rows])
        assert outs[0, 0].equal(outs[1, 0])
        assert outs.isfinite().all()
    changed = (pool[skipped:] != near.pool).any(dim=1).nonzero().flatten()
    assert changed.tolist() == [near.tables[0, 1, 0]]
