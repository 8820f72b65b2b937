"""When a draft model is used, how far it drafts, and what that gains in simulated time."""

import random
from unittest.mock import patch

import pytest

from plimsoll_launcher.bench.workloads import WORKLOADS
from plimsoll_router.engine.scheduling.speculation.draft_model import DraftModelProposer
from plimsoll_router.engine.scheduling.speculation.lengths import StepCosts
from tests.support.capacities import full, pool_of, state
from tests.support.simulated_time import (
    CPU,
    DEVICES,
    GPU,
    Device,
    DraftModel,
    Run,
    noise,
    novel_requests,
    speedup_from_draft_model,
    workload_requests,
)

on_each_device = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)


@on_each_device
@pytest.mark.parametrize("clients", [1, 6])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.65, 0.9])
def test_it_comes_close_to_the_best_fixed_length_without_being_told_it(device, clients, acceptance):
    requests = [
        (noise(8, seed), noise(max(500, 2000 // clients), seed + 99)) for seed in range(clients)
    ]

    def ms():
        return Run(device, clients, requests, 8, draft_model=DraftModel(acceptance)).ms

    def ms_with(length):
        def choose(self, slots, prefills, *_):
            return length, prefills if length else {}, False

        with patch.object(DraftModelProposer, "_choose", choose):
            return ms()

    assert ms() < 1.1 * min(map(ms_with, (0, 1, 2, 4, 8)))
    assert ms() < ms_with(0) / 0.97


@on_each_device
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize(
    "model", [DraftModel(0), DraftModel(0.65), DraftModel(0.5, share=0.5)], ids=str
)
def test_no_standard_workload_is_slowed(device, name, model):
    requests = workload_requests(name)
    assert speedup_from_draft_model(device, WORKLOADS[name].clients, requests, model) > 0.97


def test_a_long_prompt_is_prefilled_in_the_draft_model_only_for_a_long_output():
    def stats(output_tokens):
        requests = [(noise(50, 0), noise(50, 1)), (noise(1500, 2), noise(output_tokens, 3))]
        return Run(CPU, 1, requests, 8, draft_model=DraftModel(0.7)).scheduler.stats()

    assert stats(10).draft_prefill_tokens < 100
    assert 1500 < stats(400).draft_prefill_tokens < 1700


def test_a_sequence_longer_than_a_slot_is_prefilled_again_once_in_half_a_slot():
    model = DraftModel(0.7, context=256)
    run = Run(CPU, 1, [(noise(3000, 0), noise(1280, 1))], 8, draft_model=model)
    assert 1280 <= run.scheduler.stats().draft_prefill_tokens < 1600
    assert run.scheduler.stats().accepted_tokens > 700


def test_a_batch_with_more_sequences_than_slots_does_not_draft():
    def drafted(clients):
        requests = [(noise(8, seed), noise(100, seed)) for seed in range(clients)]
        run = Run(GPU, clients, requests, 8, draft_model=DraftModel(0.9))
        return run.scheduler.stats().drafted_tokens

    assert drafted(8) > 500
    assert drafted(9) == 0


def test_drafts_stop_where_verifying_them_is_compute_bound():
    device, requests = Device(512, 1, 1), novel_requests(8)
    run = Run(device, 8, requests, 8, draft_model=DraftModel(0.65))
    assert run.scheduler.stats().drafted_tokens < 0.1 * sum(len(each) for _, each in requests)
    assert speedup_from_draft_model(device, 8, requests, DraftModel(0.65)) > 0.97


def test_drafts_come_back_after_traffic_on_which_they_failed():
    bad, good = novel_requests(4), novel_requests(12)[4:]
    model = DraftModel(0.8, hopeless=range(len(bad)))
    run = Run(CPU, 1, bad + good, 8, draft_model=model)
    steps = [len(set(times)) for times in run.token_times]
    assert steps[len(bad) - 1] == len(bad[-1][1])
    assert steps[len(bad) + 1] < len(good[1][1]) / 2


def test_drafts_pay_for_a_target_with_a_recurrent_state():
    pool, model = pool_of(8192, 4096, [full(), state(8)]), DraftModel(0.75)
    assert speedup_from_draft_model(GPU, 1, novel_requests(4), model, pool) > 1.4
    assert speedup_from_draft_model(CPU, 4, novel_requests(8), model, pool) > 0.97


def test_steps_whose_times_vary_widely_still_gain():
    pick = random.Random(0)

    class Noisy(Device):
        def ms(self, tokens):
            return super().ms(tokens) * pick.choice([1, 1, 1.1, 1.3, 3])

    assert speedup_from_draft_model(Noisy(*CPU), 1, novel_requests(8), DraftModel(0.7)) > 1.35


def test_a_slowdown_of_every_step_does_not_change_the_best_length():
    costs, tokens = StepCosts(), [1, 1.6, 1.96, 2.18, 2.3]
    for length, seconds in (0, 1), (1, 1.2), (2, 1.4), (3, 1.7), (4, 2), *5 * [(2, 1.4)]:
        costs.measure(length, seconds)
    for _ in range(40):
        costs.measure(2, 14)
        assert costs.quickest(tokens) == 2
    assert costs[0] == pytest.approx(10, rel=0.01)
