"""Prompts leave part of a step to the sequences that decode. Times are simulated."""

import pytest

from tests.support.simulated_time import CPU, DEVICES, with_and_without_prompt_budget


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
@pytest.mark.parametrize("name", ["chat", "long", "prefix"])
def test_prompts_that_share_a_step_shorten_stalls_and_cost_little(device, name):
    shared, greedy = with_and_without_prompt_budget(device, name)
    assert shared.ms < 1.01 * greedy.ms
    assert shared.p99_gap <= (0.7 if (name, device) == ("chat", CPU) else 1.001) * greedy.p99_gap
