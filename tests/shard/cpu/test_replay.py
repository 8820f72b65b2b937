"""Stages that are replayed from C++, and those that must run in Python between them."""

import weakref
from collections import Counter

import pytest
import torch

from plimsoll_shard.inputs import pack_inputs, unpack_inputs
from plimsoll_shard.kernels.attention import Heads, PagedAttention
from plimsoll_shard.kernels.batch import Batch, PagedCache
from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.tuned import CpuKernels
from plimsoll_shard.kernels.embedding import Embedding
from plimsoll_shard.kernels.linear import Linear
from plimsoll_shard.kernels.norm import RmsNorm
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.layers.workspace import Workspace
from plimsoll_shard.spec.workspace import Buffer, Element
from tests.support.operands import random_matrix

WIDTH = 16
# Spans, as triples of slot, first position and length.
STEPS = [[0, 0, 3], [1, 0, 20, 0, 3, 1], [0, 4, 1, 1, 20, 1], [1, 21, 3]]


class Model:
    """An embedding, the stages that a test puts in the middle, and attention."""

    def __init__(self, make_middle=lambda model: {}, replays=True):
        torch.manual_seed(0)
        self.kernels = kernels = CpuKernels(torch.float32, _kernels.instruction_sets()[0], 32)
        self.workspace = Workspace(kernels)
        self.x, rotation, out = (self.buffer(name) for name in ("x", "rotation", "out"))
        qkv = self.buffer("qkv", 3 * WIDTH)
        self.embed = kernels.build(Embedding, random_matrix(kernels, 50, WIDTH))
        self.norm = kernels.build(RmsNorm, torch.randn(WIDTH), 1e-6)
        angles = kernels.build(RotaryAngles, torch.rand(WIDTH // 2), 1)
        project = kernels.build(Linear, random_matrix(kernels, 3 * WIDTH, WIDTH))
        attend = kernels.build(PagedAttention, Heads(1, 1, WIDTH, scale=0.25))
        stages = {
            "embed": lambda batch: self.embed(batch.token_ids, self.x.tensor),
            "angles": lambda batch: angles(batch.positions, rotation.tensor),
            **make_middle(self),
            "project": lambda batch: project(self.x.tensor, qkv.tensor),
            "attend": lambda batch: attend(
                qkv.tensor, rotation.tensor, batch, batch.caches[0], out.tensor
            ),
        }
        self.python_calls, self._out = Counter(), out
        counted = [self._counted(name, stage) for name, stage in stages.items()]
        self._run = kernels.chain(counted) if replays else Kernels.chain(kernels, counted)

    def buffer(self, name, width=WIDTH, rows=None):
        return self.workspace.get(Buffer(name, width, Element.FLOAT32, rows))

    def _counted(self, name, stage):
        def run(batch):
            self.python_calls[name] += 1
            stage(batch)

        return run

    def run(self, caches, steps=STEPS):
        results = []
        for spans in steps:
            token_ids = [(7 * row + spans[1]) % 50 for row in range(sum(spans[2::3]))]
            packed = torch.from_numpy(pack_inputs(spans, token_ids))
            self.workspace.begin_step(len(token_ids))
            self._run(Batch(len(token_ids), *unpack_inputs(packed, len(spans) // 3), caches))
            results.append(self._out.tensor.clone())
        return torch.cat(results)


def new_caches():
    pool = torch.zeros(2, 2 * 32 * WIDTH * 4, dtype=torch.uint8)
    return [PagedCache(pool, torch.tensor([[[1], [0]]]).int(), torch.zeros(1, 2).int())]


def only_kernels(model):
    return {"norm": lambda batch: model.norm(model.x.tensor, model.x.tensor)}


def a_torch_definition(model):
    norm = RmsNorm(model.kernels, torch.randn(WIDTH), 1e-6)
    return {"python": lambda batch: norm(model.x.tensor, model.x.tensor)}


def torch_between_kernels(model):
    def stage(batch):
        model.norm(model.x.tensor, model.x.tensor)
        model.x.tensor.add_(1)
        model.norm(model.x.tensor, model.x.tensor)

    return {"python": stage}


def an_address_given_to_other_code(model):
    """As the all-reduce over shared memory does."""

    def stage(batch):
        model.norm(model.x.tensor, model.x.tensor)
        model.x.tensor.data_ptr()

    return {"python": stage}


def torch_only_in_later_steps(model):
    def stage(batch):
        model.norm(model.x.tensor, model.x.tensor)
        if batch.rows > 10:
            model.x.tensor.add_(1)

    return {"python": stage}


def no_tensors_at_all(model):
    return {"python": lambda batch: None}


def a_tensor_from_an_earlier_stage(model):
    made = []
    return {
        "python": lambda batch: made.append(model.x.tensor + 1),
        "python too": lambda batch: model.norm(made[-1], model.x.tensor),
    }


def a_buffer_whose_rows_are_not_tokens(model):
    fixed = model.buffer("fixed", rows=STEPS[0][2])
    return {"python": lambda batch: model.norm(fixed.tensor, fixed.tensor)}


def another_field_of_the_batch(model):
    return {"python": lambda batch: model.embed(batch.positions, model.x.tensor)}


def a_cache_of_its_own(model):
    attend = model.kernels.build(PagedAttention, Heads(1, 1, WIDTH, scale=1))
    qkv, (cache,) = model.buffer("qkv", 3 * WIDTH), new_caches()
    return {"python": lambda batch: attend(qkv.tensor, None, batch, cache, model.x.tensor)}


@pytest.mark.parametrize(
    "make_middle",
    [
        only_kernels,
        a_torch_definition,
        torch_between_kernels,
        an_address_given_to_other_code,
        torch_only_in_later_steps,
        no_tensors_at_all,
        a_tensor_from_an_earlier_stage,
        a_buffer_whose_rows_are_not_tokens,
        another_field_of_the_batch,
        a_cache_of_its_own,
    ],
)
def test_a_stage_is_replayed_only_if_nothing_would_be_left_out(make_middle):
    replayed, plain = Model(make_middle), Model(make_middle, replays=False)
    assert torch.equal(replayed.run(new_caches()), plain.run(new_caches()))
    assert replayed.python_calls == {
        name: len(STEPS) if name.startswith("python") else 1 for name in plain.python_calls
    }


def test_a_new_pool_is_recorded_again_and_the_old_one_is_not_kept():
    model, expected = Model(), Model(replays=False).run(new_caches())
    for count in 1, 2, 3:
        caches = new_caches()
        assert torch.equal(model.run(caches), expected)
        assert model.python_calls["attend"] == count
        assert caches[0].pool.any()
        tensors = list(map(weakref.ref, caches[0]))
        del caches
        assert [tensor() for tensor in tensors] == [None] * 3


def test_scratch_memory_that_has_moved_is_recorded_again():
    model, caches = Model(), new_caches()
    expected = model.run(caches)
    model.kernels.reserve_scratch(2 * len(model.kernels.scratch))
    assert torch.equal(model.run(caches), expected)
    assert model.python_calls["attend"] == 2


def test_a_step_that_fails_while_it_is_recorded_leaves_no_recording():
    failures = [MemoryError()]

    def fail_once(batch):
        if failures:
            raise failures.pop()

    model, caches = Model(lambda model: {"python": fail_once}), new_caches()
    with pytest.raises(MemoryError):
        model.run(caches)
    assert torch.equal(model.run(caches), Model(replays=False).run(new_caches()))
