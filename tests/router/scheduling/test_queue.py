"""The work of a step, counted in function calls, does not grow with the queue."""

import pytest

from plimsoll_proto import shard_pb2 as pb
from tests.support.calls import count_calls
from tests.support.stepper import Stepper, prompt


@pytest.mark.parametrize("pool_tokens", [320, 64_000])
@pytest.mark.parametrize("waiting", [5000, pytest.param(100_000, marks=pytest.mark.soak)])
def test_a_step_takes_as_many_calls_with_a_very_long_queue_as_with_a_short_one(
    pool_tokens, waiting
):
    """They wait for blocks in the small pool, and for slots in the large one."""

    def calls_with(waiting):
        server, choices = Stepper(pool_tokens, step_tokens=64, batch_size=8), prompt(30, 9, n=2)
        for _ in range(waiting):
            server.add(choices)
        calls = count_calls(lambda: server.step(40))
        assert 10 < 2 * waiting - server.stats.queued < 100
        return calls

    assert calls_with(waiting) == calls_with(500)


def test_a_decode_step_makes_four_calls_for_each_token():
    """One takes a length, and three append: to its output and the two columns of StepOutput."""

    def calls_with(streams):
        server = Stepper(batch_size=256)
        for _ in range(streams):
            server.add(prompt(1, 1000))
        server.step(3)
        scheduler = server.scheduler

        def run_step():
            step = scheduler.in_flight[0]
            scheduler.complete(pb.StepResult(number=step.plan.number, token_ids=streams * [1]))
            scheduler.plan()

        return count_calls(run_step)

    assert calls_with(256) - calls_with(128) <= 4 * 128
