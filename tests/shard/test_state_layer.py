"""A recurrent layer that only this test has, through warmup, the pool and the scheduler."""

from dataclasses import dataclass, replace

import pytest
import torch

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import MIB
from plimsoll_shard.kernels.operation import Operation
from plimsoll_shard.layers.base import Layer
from plimsoll_shard.models.reading import read_spec
from plimsoll_shard.spec.cache import Cache
from plimsoll_shard.spec.decoder import Residual
from plimsoll_shard.spec.layers.base import LayerSpec
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.local_shard import LocalShard, request
from tests.support.oracle import TOLERANCE, Oracle, random_prompt

# So many that one state takes several pages.
DECAYS = torch.linspace(0.5, 0.999, 60)[:, None]


def run_averages(state, x):
    """The new state, and for each row of `x` the mean of all moving averages up to it."""
    rows = []
    for row in x:
        state = DECAYS * state + (1 - DECAYS) * row
        rows.append(8 * state.mean(dim=0))
    return state, torch.stack(rows)


@dataclass(frozen=True)
class MovingAverages(LayerSpec):
    size: int

    def cache(self, rank, item_bytes):
        return Cache(pb.CACHE_KIND_STATE, parts=(4 * self.size,) * len(DECAYS))


class UpdateAverages(Operation):
    name, is_capturable = "moving averages", False

    def __init__(self, kernels):
        pass

    def __call__(self, x, batch, cache, out):
        pool, (tables, offsets) = cache.pool.view(torch.float32), cache.places.long().T
        columns, row = offsets[:, None] // 4 + torch.arange(x.shape[1]), 0
        for slot, start, length in batch.spans.tolist():
            read, written = (cache.tables[tables, slot, index, None].long() for index in (0, 1))
            state, rows = pool[read, columns] if start else 0, slice(row, row + length)
            pool[written, columns], out[rows] = run_averages(state, x[rows])
            row += length


class MovingAveragesLayer(Layer, spec=MovingAverages):
    def __init__(self, spec, resources):
        self.update = resources.kernels.build(UpdateAverages)

    def __call__(self, x, batch, cache, out):
        self.update(x, batch, cache, out)


@pytest.fixture(scope="module")
def hybrid(tiny_model):
    """A Llama with such a block at the end of each layer, which reuses the layer's first norm."""
    spec, oracle = read_spec(tiny_model), Oracle(tiny_model)
    averages = MovingAverages(spec.vocabulary.hidden_size)
    layers = tuple((*layer, Residual(layer[0].norm, averages)) for layer in spec.layers)
    for layer in oracle.model.model.layers:
        layer.register_forward_hook(
            lambda layer, _, x: x + run_averages(0, layer.input_layernorm(x[0]))[1]
        )

    def start(**limits):
        return LocalShard(tiny_model, spec=replace(spec, layers=layers), batch_size=4, **limits)

    def run_and_check(shard, prompts, count, **sampling):
        # It is never sampled. But the scheduler admits more sequences if they might end early.
        ends = [VOCAB_SIZE - 1]
        sequences = shard.run([request(each, count, stop_at=ends, **sampling) for each in prompts])
        for prompt, sequence in zip(prompts, sequences, strict=True):
            expected = oracle.logprobs_of([*prompt, *sequence.output])[-count:]
            assert list(sequence.logprobs.logprobs) == pytest.approx(expected, abs=TOLERANCE)
        return sequences

    return start, run_and_check


def test_in_chunks_and_after_a_cached_prefix(hybrid):
    start, run_and_check = hybrid
    shard, prompt = start(), random_prompt(150, VOCAB_SIZE)
    groups = {group.kind: group.pages_per_block for group in shard.capacity.cache_groups}
    assert groups[pb.CACHE_KIND_STATE] > groups[pb.CACHE_KIND_FULL]
    first, _ = run_and_check(shard, [prompt, random_prompt(70, VOCAB_SIZE)], 20)
    (again,) = run_and_check(shard, [prompt], 5)
    (next_turn,) = run_and_check(shard, [[*prompt, *first.output, 5, 6]], 5)
    assert (again.cached_tokens, next_turn.cached_tokens) == (128, 160)


@pytest.mark.parametrize("draft_tokens", [3, 9])
def test_drafts_change_no_output_and_no_snapshot(hybrid, draft_tokens):
    start, run_and_check = hybrid
    plain, drafting = start(), start(draft_tokens=draft_tokens)
    # A negative penalty keeps an output to its prompt's few tokens, so passages recur.
    options = {"share_penalty": -60, "frequency_penalty": 0.1}
    for seed in range(3):
        prompt = random_prompt(100, 6, seed)
        (expected,) = plain.run([request(prompt, 70, **options)])
        (sequence,) = run_and_check(drafting, [prompt], 70, **options)
        assert sequence.output == expected.output
        (next_turn,) = run_and_check(drafting, [[*prompt, *sequence.output, 5]], 2)
        assert next_turn.cached_tokens == 160
    stats = drafting.scheduler.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize("swap_bytes", [0, 4 * MIB])
def test_after_preemption(hybrid, swap_bytes):
    start, run_and_check = hybrid
    shard = start(context=160, max_pool_tokens=512, swap_bytes=swap_bytes)
    run_and_check(shard, [random_prompt(20, VOCAB_SIZE, seed) for seed in range(4)], 130)
    stats = shard.scheduler.stats()
    assert stats.preemptions
    assert bool(stats.swapped_out_pages) == bool(swap_bytes)
