"""When every request's `max_new_tokens` is exact, the scheduler preempts nobody."""

import random
from array import array

import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Prompt, Work
from tests.support.simulated_time import CPU, Run, noise, run_steps


@pytest.mark.parametrize("seed", range(12))
def test_exact_limits_preempt_nobody_though_prompts_are_slowed_and_drafts_hurry(seed):
    pick, requests = random.Random(seed), []
    for index in range(60):
        prompt = noise(pick.choice([3, 3, 3, 120]), index)
        requests.append((prompt, (60 * prompt)[: pick.choice([1, pick.randint(1, 90)])]))
    pool = pb.Capacity(block_tokens=1, blocks=pick.randint(210, 400), max_total_tokens=210)
    device, draft_tokens = (CPU, 8) if seed % 2 else (CPU._replace(step_tokens=24), 0)
    run = Run(device, pick.randint(4, 8), requests, draft_tokens, pool)
    assert run.scheduler.totals.parked == 0


def test_one_that_arrives_during_a_draft_preempts_nobody_however_closely_it_fits():
    for blocks in range(40, 60):
        capacity = pb.Capacity(block_tokens=1, blocks=blocks, max_total_tokens=40)
        scheduler = Scheduler(capacity, 512, 2, caches_prefixes=False, draft_tokens=8)
        scheduler.add(Work([Prompt(array("i", 4 * [1]), 36)]))
        while not scheduler.totals.drafted_tokens:
            run_steps(scheduler, 1)
        assert scheduler.plan().drafts
        call = scheduler.add(Work([Prompt(array("i", range(2, 30)), 3)]))
        while call.unfinished:
            run_steps(scheduler, 1)
        assert scheduler.totals.parked == 0
