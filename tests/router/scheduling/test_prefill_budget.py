"""How prompts share steps with each other and with decodes. Times are simulated."""

import pytest

from tests.support.baselines import AdmitWhatFits
from tests.support.simulated_time import (
    CPU,
    DEVICES,
    run_workload,
    with_and_without_prefill_budget,
)
from tests.support.stepper import Stepper, prompt

on_each_device = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)


@on_each_device
@pytest.mark.parametrize("name", ["chat", "long", "prefix"])
def test_prompts_that_share_a_step_shorten_stalls_and_cost_little(device, name):
    shared, greedy = with_and_without_prefill_budget(device, name)
    assert shared.ms < 1.01 * greedy.ms
    assert shared.p99_gap <= (0.7 if (name, device) == ("chat", CPU) else 1.001) * greedy.p99_gap


@on_each_device
@pytest.mark.parametrize("name", ["single", "chat", "long", "prefix"])
def test_the_standard_workloads_are_as_quick_as_when_served_strictly_in_order(device, name):
    ours, in_order = run_workload(device, name), run_workload(device, name, AdmitWhatFits)
    assert ours.ms <= 1.005 * in_order.ms
    assert ours.mean_time_to_first_token <= 1.02 * in_order.mean_time_to_first_token


def test_long_prompts_of_equal_length_are_prefilled_one_after_another():
    server = Stepper()
    sequences = [server.add(prompt(8 * 510, 1)) for _ in range(4)]
    assert [server.steps_until(lambda s=s: s.output) for s in sequences] == [8, 8, 8, 8]


def test_a_long_prompt_gets_half_of_each_step_beside_a_much_longer_one():
    server = Stepper()
    server.add(prompt(100_000, 1))
    server.step(3)
    assert server.steps_to_first_token(prompt(8 * 256, 1)) == 2 + 8


@pytest.mark.parametrize("priority", [0, -1])
def test_a_long_prompt_keeps_half_of_each_step_however_many_short_ones_arrive(priority):
    server = Stepper()
    long = server.add(prompt(40 * 256, 1))
    server.step()
    while not long.output:
        for _ in range(4):
            server.add(prompt(100, 1), priority=priority)
        server.step()
    assert server.steps <= 40
    assert len(server.finished) > 70


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    server = Stepper()
    sequences = [server.add(prompt(10 + 40 * i, 5, prefix=range(2048))) for i in range(12)]
    server.finish()
    assert sum(each.cached_tokens for each in sequences) == 11 * 2048
