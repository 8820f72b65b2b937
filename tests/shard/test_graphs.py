"""The part of graphs that is the same on any device, here with the CPU's kernels."""

import pytest
import torch

from plimsoll_shard.devices.capture import GraphShape, choose_shapes
from plimsoll_shard.devices.cpu import CpuDevice
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.local_shard import LocalShard, request
from tests.support.oracle import random_prompt


@pytest.fixture
def replays(monkeypatch):
    """Gives the CPU graphs for 2, 4 and 7 rows. Lists the rows of each step that one has run."""
    rows = []

    def capture(step):
        return lambda: (rows.append(len(result := step())), result)[1]

    def open_with_graphs(device, config, plain=CpuDevice.__init__):
        plain(device, config)
        device.graph_shapes = [GraphShape(size, size) for size in (2, 4, 7)]

    monkeypatch.setattr(CpuDevice, "__init__", open_with_graphs)
    monkeypatch.setattr(CpuDevice, "start_graphs", lambda _: capture)
    return rows


def staggered():
    """Batches of 9 down to 1. With a penalty, since graphs have to record the token history."""
    sampling = {"temperature": 1, "frequency_penalty": -2}
    prompts = [random_prompt(3 + row % 3, VOCAB_SIZE, seed=row) for row in range(9)]
    return [request(prompt, 30 + row, **sampling) for row, prompt in enumerate(prompts)]


@pytest.mark.parametrize("model", ["tiny_model", "windowed_model"])
def test_padded_steps_give_what_plain_ones_do_to_the_bit(request, model):
    folder = request.getfixturevalue(model)
    plain = LocalShard(folder).run(staggered())
    replays = request.getfixturevalue("replays")
    shard = LocalShard(folder)
    replays.clear()
    for ours, expected in zip(shard.run(staggered()), plain, strict=True):
        assert (ours.output, ours.logprobs.logprobs) == (
            expected.output,
            expected.logprobs.logprobs,
        )
    assert replays == [7, 7, 7, 4, 4, 2, 2]


@pytest.mark.parametrize(("model", "groups"), [("tiny_model", [1]), ("windowed_model", [1, 2])])
def test_padding_writes_only_to_pages_that_no_request_can_have(request, replays, model, groups):
    shard = LocalShard(request.getfixturevalue(model))
    assert [group.pages_per_block for group in shard.capacity.cache_groups] == groups
    pages, usable = shard.runner.pool.pages, shard.capacity.pages
    assert len(pages) == usable + max(groups)
    with torch.inference_mode():
        pages.zero_()
    shard.run(staggered()[:1])
    is_written = pages.any(dim=1)
    assert is_written[usable:].all()
    assert is_written[:usable].sum() == sum(groups)  # its 32 tokens are one block


@pytest.mark.parametrize(
    ("wanted", "sizes"),
    [((), []), ((8, 1, 8), [1, 8]), ((4, 32, 64), [4, 20]), (None, [1, 2, 4, 8, 16, 20])],
)
def test_no_graph_is_wider_than_the_widest_batch(wanted, sizes):
    shapes = choose_shapes(wanted, batch_size=20, step_tokens=100)
    mixed = [(4, 3), (8, 7), (16, 15), (32, 20), (64, 20), (100, 20)] if sizes else []
    assert shapes == [(size, size) for size in sizes] + mixed


@pytest.mark.parametrize("batch_size", [256, 300, 1024, 2048])
def test_by_default_every_step_of_up_to_2048_tokens_has_a_graph(batch_size):
    shapes = choose_shapes(None, batch_size, step_tokens=2048)
    for rows in range(1, 2049):
        for spans in 1, min(rows, batch_size):
            assert any(shape.holds(GraphShape(rows, spans)) for shape in shapes), (rows, spans)
