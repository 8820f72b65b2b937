"""Requests that grow at random in a budget that is far too small for all of them."""

import random
from collections import Counter

import pytest

from plimsoll_proto.sizes import KIB, MIB
from plimsoll_router.errors import InvalidRequestError, OverloadedError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.output_budget import OutputBudget
from plimsoll_router.frontend.transport.connection_pool import ConnectionPool
from plimsoll_router.memory import CONNECTION_BYTES, CONNECTION_RESERVE

SIZE, STEP = 64 * MIB, 256 * KIB


def run(seed):
    pick, seen, budget = random.Random(seed), Counter(), ByteBudget(SIZE, seed % 2 * 16 * MIB)
    outputs, live, to_come = OutputBudget(budget), {}, 60
    while to_come or live:
        if to_come and pick.random() < 0.3:
            to_come -= 1
            charge = Charge(budget, caller=pick.choice("aaaabc"))
            limit = pick.choice([1, 4, 16, 60, 60, 150]) * STEP
            try:
                charge.add(pick.choice([1, 8]) * STEP)
                live[outputs.open(charge.bytes, limit, lambda: None, charge.caller)] = charge
                seen["large"] += limit > SIZE // 4
            except OverloadedError:
                assert live, "an idle server refused a legal request"
                charge.release()
        running = [output for output in live if not output.is_paused]
        assert running or not live, "deadlock"
        seen["paused"] += len(live) - len(running)
        seen["alone"] += len(running) == 1 < len(live)
        if running:
            output = pick.choice(running)
            outputs.grow(output, STEP)
            # Each may have had one step on its way when it was paused.
            assert budget.used <= SIZE - CONNECTION_RESERVE + STEP * len(live)
            assert budget.borrowed <= budget.caller_reserve
            held = sum(each.bytes + each.prepaid + other.bytes for each, other in live.items())
            assert held == budget.used + budget.borrowed
            seen["borrowed"] += output.borrowed > 0
            if output.bytes == output.limit or pick.random() < 0.005:
                outputs.close(output)
                live.pop(output).release()
    assert (budget.used, budget.reserved, outputs.paused) == (0, 0, 0)
    assert (budget.borrowed, budget.promised, budget.shares._held) == (0, 0, {})
    return seen


def test_every_accepted_request_finishes_within_the_budget(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # with torch loaded, that takes most of the time
    seen = sum(map(run, range(150)), Counter())
    assert min(seen["large"], seen["paused"], seen["alone"], seen["borrowed"]) > 20


def test_output_that_may_never_come_is_not_charged():
    budget = ByteBudget(SIZE)
    outputs = OutputBudget(budget)
    for _ in range(1000):
        outputs.open(0, 10 * MIB, None)
    assert (budget.used, budget.reserved) == (0, 10 * MIB)


def test_the_oldest_paused_request_is_the_next_to_finish():
    budget = ByteBudget(SIZE)
    outputs = OutputBudget(budget)
    first, second, third, fourth = (outputs.open(0, 16 * MIB, lambda: None) for _ in range(4))
    for output in first, second, third, fourth:
        outputs.grow(output, 10 * MIB)
    for output in first, fourth, third, second:
        outputs.grow(output, 5 * MIB)
    assert [each.is_paused for each in (first, second, third, fourth)] == [False, True, True, True]
    outputs.close(first)
    assert [each.is_paused for each in (second, third, fourth)] == [False, True, True]


def test_a_response_far_beyond_its_estimate_is_told_the_limit():
    outputs = OutputBudget(ByteBudget(SIZE))
    output = outputs.open(0, MIB, None)
    outputs.grow_response(output, 30 * MIB)
    with pytest.raises(InvalidRequestError, match="the limit is 40 MiB"):
        outputs.grow_response(output, 11 * MIB)


class IdleConnection:
    def __init__(self, pool):
        pool.add(self)
        pool.mark_evictable(self)
        pool.charge(self, CONNECTION_BYTES, may_evict=True)

    def evict(self):
        pass


@pytest.mark.parametrize("connections_come_first", [True, False])
def test_idle_connections_never_keep_the_largest_request_from_finishing(connections_come_first):
    budget = ByteBudget(SIZE)
    outputs, pool = OutputBudget(budget), ConnectionPool(budget, descriptors=10**6)
    for _ in range(3000 * connections_come_first):
        IdleConnection(pool)
    output = outputs.open(0, budget.max_request_bytes, lambda: None)
    for _ in range(3000 * (not connections_come_first)):
        IdleConnection(pool)
    while output.bytes < output.limit:
        outputs.grow(output, STEP)
        assert not output.is_paused


def test_a_probe_gets_in_even_if_outputs_that_were_on_their_way_have_filled_the_budget():
    budget = ByteBudget(SIZE)
    outputs, pool = OutputBudget(budget), ConnectionPool(budget, descriptors=10**6)
    for output in [outputs.open(0, MIB, lambda: None) for _ in range(SIZE // MIB + 1)]:
        outputs.grow(output, MIB)
    before = budget.used
    assert budget.free < 0
    for _ in range(3000):
        IdleConnection(pool)
    assert 0 < budget.used - before <= CONNECTION_RESERVE
