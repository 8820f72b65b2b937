"""The caller that fills the queue or the memory is the one to be refused."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from plimsoll_proto.sizes import KIB, MIB
from plimsoll_router.errors import OverloadedError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.output_budget import OutputBudget
from plimsoll_router.frontend.requests.shares import SharedLimit
from plimsoll_router.frontend.transport.connection_pool import ConnectionPool


def fill(limit, caller):
    count = 0
    while limit.has_room(caller):
        limit.add(caller)
        count += 1
    return count


@pytest.mark.parametrize("size", [1, 8, 1024])
def test_a_lone_caller_has_exactly_the_limit_and_the_next_ones_still_get_in(size):
    limit = SharedLimit(size, reserve=size)
    counts = [fill(limit, caller) for caller in "abcd"]
    assert counts[0] == size
    assert counts[1] >= size / 3
    assert size == 1 or min(counts) > 0
    assert sum(counts) <= 2 * size
    assert not limit.has_room(None)


def test_callers_that_hold_little_leave_their_shares_to_the_others():
    limit = SharedLimit(128, reserve=128)
    fill(limit, "flood")
    for caller in range(12):
        limit.add(str(caller))
    assert fill(limit, "modest") > 40
    assert not limit.has_room("flood")


def test_a_caller_that_retries_far_more_often_ends_up_with_no_more():
    pick, limit = random.Random(0), SharedLimit(300, reserve=300)
    live = []
    for _ in range(3000):
        live += "a" * fill(limit, "a")  # it is always first to a free place
        for caller in "bc":
            if limit.has_room(caller):
                limit.add(caller)
                live.append(caller)
        limit.remove(live.pop(pick.randrange(len(live))))
    assert max(abs(count - 100) for count in Counter(live).values()) <= 3


def flooded_budget():
    budget = ByteBudget(64 * MIB, caller_reserve=16 * MIB)
    flood = Charge(budget, caller="flood")
    with suppress(OverloadedError):
        while True:
            flood.add(64 * KIB)
    return budget, flood


def test_others_get_memory_when_one_caller_has_filled_the_budget():
    budget, flood = flooded_budget()
    assert (flood.bytes, budget.borrowed) == (48 * MIB, 0)
    with Charge(budget, caller="b") as second, Charge(budget, caller="c") as third:
        second.add(2 * MIB)
        third.add(2 * MIB)
        for refused in flood, Charge(budget):
            with pytest.raises(OverloadedError):
                refused.add(KIB)
    assert (budget.used, budget.borrowed) == (flood.bytes, 0)


def test_one_callers_outputs_do_not_pause_anothers():
    budget = ByteBudget(64 * MIB, caller_reserve=16 * MIB)
    outputs = OutputBudget(budget)
    early = outputs.open(0, MIB, None, "early")
    flood = [outputs.open(0, 4 * MIB, lambda: None, "flood") for _ in range(20)]
    outputs.grow(early, KIB)
    for each in flood:
        while each.bytes < 3 * MIB and not each.is_paused:
            outputs.grow(each, 64 * KIB)
    late = outputs.open(0, MIB, None, "late")
    for each in early, late:
        outputs.grow(each, MIB - each.bytes)
    assert (flood[-1].is_paused, early.is_paused, late.is_paused) == (True, False, False)


def test_others_get_a_descriptor_when_one_caller_has_all_that_it_may():
    pool = ConnectionPool(ByteBudget(64 * MIB, caller_reserve=MIB), descriptors=160)
    busy = Counter()
    for caller in "ab":
        with suppress(OverloadedError):
            while True:
                pool.mark_busy(object(), caller)
                busy[caller] += 1
    assert busy["a"] == 90
    assert 15 < busy["b"] < 30


def test_the_connections_of_callers_that_borrow_leave_the_probes_their_reserve():
    budget, _ = flooded_budget()
    pool, free = ConnectionPool(budget, descriptors=100_000), budget.free
    for caller in "bcdefg":
        with suppress(OverloadedError):
            while True:
                pool.add(connection := object())
                pool.charge(connection, 72 * KIB, may_evict=True)
                Charge(budget, caller=caller).add(48 * KIB)
                pool.mark_busy(connection, caller)
        pool.remove(connection)
    assert (budget.free, budget.borrowed > 12 * MIB) == (free, True)
