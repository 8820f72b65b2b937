"""The work of a step, counted in function calls, does not grow with the queue."""

import sys
from array import array

import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Prompt, Work
from tests.support.simulated_time import run_steps


def count_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event.endswith("call")))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(calls)


@pytest.mark.parametrize("blocks", [20, pytest.param(2000, marks=pytest.mark.soak)])
def test_a_step_takes_as_many_calls_with_100_000_waiting_as_with_100(blocks):
    """They wait for blocks in the small pool, and for slots in the large one."""

    def calls_with(waiting):
        capacity = pb.Capacity(block_tokens=4, blocks=blocks, max_total_tokens=64)
        scheduler = Scheduler(capacity, step_tokens=64, batch_size=8)
        work = Work([Prompt(array("i", range(3)), 9)], choices=2)
        for _ in range(waiting):
            scheduler.add(work)
        calls = count_calls(lambda: run_steps(scheduler, 40))
        assert 20 < 2 * waiting - scheduler.queued < 100
        return calls

    assert calls_with(100_000) == calls_with(100)
