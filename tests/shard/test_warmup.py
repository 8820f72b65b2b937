"""Warmup's dummy batches are legal, and as costly as real traffic can be."""

import weakref
from array import array
from collections import defaultdict

import pytest
import torch

from plimsoll_proto import MAX_HISTORY_TOKENS, TABLE_WRITE_BYTES
from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.cache_groups import most_table_writes
from plimsoll_proto.sizes import MIB
from plimsoll_shard.devices.capture import choose_shapes
from plimsoll_shard.devices.device import open_device
from plimsoll_shard.layers.experts import ExpertsLayer
from plimsoll_shard.memory.worst_steps import WorstSteps
from plimsoll_shard.runner import Runner
from plimsoll_shard.shard import Shard
from plimsoll_shard.spec.fallback import FallbackLayer
from plimsoll_shard.spec.layers.base import CostlyInput
from tests.support.capacities import full, state, window
from tests.support.checkpoints import VOCAB_SIZE, save_tiny
from tests.support.local_shard import LocalShard, request, shard_config
from tests.support.oracle import random_prompt
from tests.support.tensor_bytes import PeakTensorBytes

GROUPS = [full(1), window(100, 2), state(3)]


@pytest.mark.parametrize(("pages", "context"), [(6, 2), (6, 1000), (20, 33), (500, 1000)])
def test_every_block_that_a_dummy_batch_uses_has_pages(tiny_model, pages, context):
    config = shard_config(tiny_model, batch_size=7, draft_tokens=3)
    steps = WorstSteps(config, pb.WarmupRequest(), GROUPS, pages=pages, context=context)
    steps.add_each_size(choose_shapes([1, 3], 7, config.demand.step_tokens))
    tables_by_page = defaultdict(set)
    for plan, _ in steps:
        assert len(plan.token_ids) == sum(plan.spans[2::3]) <= 48
        assert len(plan.spans) <= 3 * 7
        written = set()
        for table, slot, index, page in zip(
            *[iter(array("i", plan.table_writes))] * 4, strict=True
        ):
            written.add((table, slot, index))
            tables_by_page[page].add(table)
        needed = set()
        for slot, start, length in zip(*[iter(plan.spans)] * 3, strict=True):
            assert start + length <= context
            needed |= {(0, slot, token // 32) for token in range(start + length)}
            in_window = range(max(0, start - 99), start + length)
            needed |= {(table, slot, token // 32) for table in (1, 2) for token in in_window}
            needed |= {(table, slot, index) for table in (3, 4, 5) for index in (0, 1)}
        assert written == needed
    assert max(tables_by_page) < pages
    assert {len(tables) for tables in tables_by_page.values()} == {1}


def test_warmup_samples_with_the_most_allowed_tokens_and_with_all(tiny_model):
    config, limits = shard_config(tiny_model, batch_size=7), pb.WarmupRequest(max_biased_tokens=9)
    steps = WorstSteps(config, limits, GROUPS, pages=500, context=100)
    full_batches = {
        frozenset((len(s.sampling.allowed_tokens), len(s.sampling.logprob_tokens)) for s in starts)
        for plan, _ in steps
        if len(starts := plan.slot_starts) == 7
    }
    assert full_batches == {frozenset([(0, VOCAB_SIZE)]), frozenset([(9, VOCAB_SIZE)])}


def test_one_plan_has_the_most_history_table_writes_and_copies(windowed_model, monkeypatch):
    plans, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *given: (plans.append(given[1]), run(*given))[1])
    limits = {"context": 2048, "max_pool_tokens": 2048, "swap_bytes": 4 * MIB}
    capacity = LocalShard(windowed_model, **limits).capacity
    plan = max(plans, key=pb.StepPlan.ByteSize)
    history = sum(len(start.token_history) for start in plan.slot_starts) // 4
    assert history == MAX_HISTORY_TOKENS + 2048
    most = most_table_writes(capacity.cache_groups, 32, 2048, 48, 48)
    assert len(plan.table_writes) == most * TABLE_WRITE_BYTES
    assert len(plan.swap_out) == len(plan.swap_in) == capacity.swap_pages > 0


def test_a_repeated_token_sends_a_whole_step_to_the_same_experts(tmp_path, monkeypatch):
    fullest = defaultdict(int)  # by layer, the most rows that went to all the same experts

    def count(layer, *arguments, call=ExpertsLayer.__call__):
        call(layer, *arguments)
        _, counts = layer.ids.tensor.sort().values.unique(dim=0, return_counts=True)
        fullest[layer] = max(fullest[layer], int(counts.max()))

    monkeypatch.setattr(ExpertsLayer, "__call__", count)
    shard = LocalShard(save_tiny(tmp_path, "qwen3_moe"), kernels="reference", batch_size=5)
    assert list(fullest.values())[-2] == 48, "the layer that a CPU's warmup runs"
    shard.run_worst_steps()
    assert list(fullest.values())[-2:] == [48, 48]


def test_the_peak_of_a_mixture_in_the_fallback_covers_real_traffic(tmp_path, monkeypatch):
    shape = {"num_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 4096}
    # With this activation transformers runs the experts, and their memory depends on the routing.
    folder = save_tiny(tmp_path, "olmoe", hidden_size=36, hidden_act="mish", **shape)
    shard = LocalShard(folder, context=64, step_tokens=64, batch_size=4)

    def peak_of_warmup():
        with PeakTensorBytes() as memory:
            shard.run_worst_steps()
        return memory.peak

    prompts = [random_prompt(63, VOCAB_SIZE), *([token] * 63 for token in (7, 8, 9))]
    with PeakTensorBytes() as traffic:
        shard.run([request(prompt, 1) for prompt in prompts])
    assert traffic.peak <= peak_of_warmup()
    monkeypatch.setattr(FallbackLayer, "costly_input", CostlyInput.LONG_CONTEXT)
    assert traffic.peak > 1.2 * peak_of_warmup(), "it is the repeated token that covers it"


def test_the_pool_shrinks_if_another_program_takes_memory_during_the_start(tiny_model):
    config = shard_config(tiny_model, context=256)
    device = open_device(config)
    shard = Shard(config, device)
    device.memory.available = lambda: 300_000
    capacity = shard.warm_up(pb.WarmupRequest()).capacity
    assert 250_000 < capacity.pages * shard.runner.layout.page_bytes <= 300_000


def test_each_pool_is_freed_before_the_next_is_allocated(tiny_model):
    config = shard_config(tiny_model)
    device, pools = open_device(config), []

    def allocate(size):
        assert not any(pool() for pool in pools)
        memory = torch.empty(size, dtype=torch.uint8)
        pools.append(weakref.ref(memory.untyped_storage()))
        return memory

    device.allocate = allocate
    assert Shard(config, device).warm_up(pb.WarmupRequest()).HasField("capacity")
    assert len(pools) == 2


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_log_names_no_operation_if_all_are_tuned_or_none_is_to_be(tiny_model, caplog, kernels):
    config = shard_config(tiny_model, kernels=kernels)
    Shard(config, open_device(config))
    assert "tuned" not in caplog.text


def test_an_untuned_operation_is_logged_and_gets_all_threads(tiny_model, caplog, monkeypatch):
    config = shard_config(tiny_model)
    device = open_device(config)
    kernels = type(device.create_kernels())
    tuned = {each: version for each, version in kernels.tuned.items() if each.name != "sampling"}
    monkeypatch.setattr(kernels, "tuned", tuned)
    assert torch.get_num_threads() == 1
    Shard(config, device)
    assert caplog.messages[-1].endswith("plain torch, which is slower: sampling.")
    assert torch.get_num_threads() == config.threads == 2
