"""Admission on a realistic workload, in simulated time: 10 ms a step and 0.05 ms a token."""

import random
from array import array
from collections import deque
from functools import cache

import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.scheduling.scheduler import Scheduler
from plimsoll_router.scheduling.sequence import Prompt, Work

END_TOKEN, LONGEST_REPLY = 0, 2048


@cache
def run(seed, limits, reserves_in_full=False, later_growth=1):
    """Return tokens generated a second, and the share of all tokens that were computed again."""
    capacity = pb.Capacity(block_tokens=32, blocks=16_384 // 32, max_total_tokens=4096)
    scheduler = Scheduler(capacity, step_tokens=512, batch_size=256)
    if reserves_in_full:
        scheduler.admission._projected_peak = lambda *_: float("inf")
    pick, replies, useful = random.Random(seed), {}, 0
    for index in range(1500):
        length = max(1, min(1024, round(pick.lognormvariate(5.2, 0.8))))
        growth = later_growth if index >= 750 else 1
        reply = max(1, min(LONGEST_REPLY, round(growth * pick.lognormvariate(5.2, 0.9))))
        prompt = Prompt(array("i", [index] * length), reply if limits == "exact" else LONGEST_REPLY)
        replies[scheduler.add(Work([prompt], end_tokens=frozenset([END_TOKEN])))] = reply
        useful += length + reply

    seconds, in_flight = 0.0, deque()
    while True:
        while step := scheduler.plan():
            seconds += 0.010 + 0.00005 * len(step.token_ids)
            tokens = [int(sequence.produced < replies[sequence.call]) for sequence in step.sampled]
            in_flight.append(pb.StepResult(number=step.plan.number, token_ids=tokens))
        if not in_flight:
            break
        scheduler.complete(in_flight.popleft())
    assert scheduler.totals.generated_tokens == sum(replies.values())
    speed, waste = sum(replies.values()) / seconds, scheduler.totals.recomputed_tokens / useful
    print(f"{limits=} {reserves_in_full=}: {speed:,.0f} tokens/s, {waste:.2%} recomputed")
    return speed, waste


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 5))]


@pytest.mark.parametrize("seed", SEEDS)
def test_loose_limits_cost_little_throughput_and_little_recomputing(seed):
    speed, waste = run(seed, "loose")
    assert speed >= 2.5 * run(seed, "loose", reserves_in_full=True)[0]
    assert waste <= 0.02


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_limits_cost_no_recomputing(seed):
    speed, waste = run(seed, "exact")
    assert waste == 0
    assert speed > 1.2 * run(seed, "exact", reserves_in_full=True)[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_replies_that_triple_in_length_midway_cause_no_thrashing(seed):
    assert run(seed, "loose", later_growth=3)[1] <= 0.02
