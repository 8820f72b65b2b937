"""The operations that keep a state, against their definitions and across chunkings."""

import math

import pytest
import torch

from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.convolution import CausalConvolution
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.kernels.recurrence import GatedDeltaRule, SelectiveScan, StateHeads
from plimsoll_shard.spec.cache import convolution_parts, recurrent_parts
from tests.support.operands import EXACT, MAX_ROWS

# How many tokens of each sequence a step takes.
STEPS = [(20, 1, 0), (1, 2, 0), (1, 1, 2), (17, 1, 1), (1, 0, 9)]
LENGTHS = [sum(each) for each in zip(*STEPS, strict=True)]


@pytest.fixture
def kernels(instruction_set):
    """A state is float32 in every format."""
    return CpuKernels(torch.bfloat16, instruction_set, MAX_ROWS)


def run_in_steps(operation, parts, inputs, width, steps):
    """Every second step leaves its state in another block, and must not touch the one it read."""
    size, count = max(parts), len(parts)
    # Each part has a page, and is followed by bytes that are another layer's.
    pages = torch.randperm(2 * count * len(LENGTHS), dtype=torch.int32).view(count, -1, 2)
    pool = torch.full((pages.numel(), size + 256), 255, dtype=torch.uint8)
    places = torch.tensor([(part, 0) for part in range(count)], dtype=torch.int32)
    current, outputs = [0] * len(LENGTHS), [torch.empty(0, width) for _ in LENGTHS]
    for number, lengths in enumerate(steps):
        spans = [(slot, len(outputs[slot]), n) for slot, n in enumerate(lengths) if n]
        tables = torch.full_like(pages, 2**31 - 1)
        for slot, _, _ in spans:
            before, current[slot] = current[slot], current[slot] ^ number % 2
            tables[:, slot] = pages[:, slot, [before, current[slot]]]
        kept = tables[:, [slot for slot, _, _ in spans], 0].flatten()
        snapshots = pool[kept]
        tensors = [torch.cat([x[slot][at : at + n] for slot, at, n in spans]) for x in inputs]
        out = torch.full((sum(lengths), width + 3), math.nan)[:, :width]
        batch = Batch(len(out), torch.tensor(spans, dtype=torch.int32), None, None, None, [])
        operation(*tensors, batch, PagedCache(pool, tables, places), out)
        assert number % 2 == 0 or torch.equal(pool[kept], snapshots)
        for (slot, _, _), rows in zip(spans, out.split([n for *_, n in spans]), strict=True):
            outputs[slot] = torch.cat((outputs[slot], rows))
    for part, part_bytes in enumerate(parts):
        assert pool[pages[part].flatten(), part_bytes:].min() == 255
    return torch.cat(outputs)


def check(kernels, definition, settings, parts, widths, width):
    inputs = [[2 * torch.randn(length, each) for length in LENGTHS] for each in widths]
    tuned, exact = (each.build(definition, *settings) for each in (kernels, EXACT))
    assert not kernels.untuned
    actual, expected = (run_in_steps(x, parts, inputs, width, STEPS) for x in (tuned, exact))
    torch.testing.assert_close(actual, expected, atol=1e-5 * expected.abs().max(), rtol=0)
    assert torch.equal(actual, run_in_steps(tuned, parts, inputs, width, [LENGTHS]))


@pytest.mark.parametrize(
    ("channels", "taps", "has_bias"), [(1100, 4, True), (512, 3, False), (5, 2, True)]
)
def test_convolution(kernels, channels, taps, has_bias):
    settings = torch.randn(taps, channels), torch.randn(channels) if has_bias else None, taps != 3
    parts = convolution_parts(channels, taps)
    check(kernels, CausalConvolution, settings, parts, [channels], channels)


@pytest.mark.parametrize("definition", [GatedDeltaRule, SelectiveScan])
@pytest.mark.parametrize("shape", [(1, 2, 128, 128), (2, 6, 13, 70), (3, 3, 32, 5)], ids=str)
def test_recurrence(kernels, definition, shape):
    heads = StateHeads(*shape, first_part=1)
    # From heads that remember everything to one that forgets at once.
    settings = [heads, -torch.logspace(-3, 2, heads.values), torch.randn(heads.values)]
    gates = 2 * heads.values
    if definition is SelectiveScan:
        settings, gates = [*settings, torch.randn(heads.values), (0.1, 3)], heads.values
    parts = 256, *recurrent_parts(heads.values, heads.key_size, heads.value_size)
    width = heads.values * heads.value_size
    widths = 2 * heads.keys * heads.key_size + width, gates
    check(kernels, definition, settings, parts, widths, width)
