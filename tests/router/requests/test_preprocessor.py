import asyncio
import json
import threading
import tracemalloc
import weakref
from array import array

import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import MIB
from plimsoll_router.errors import InvalidRequestError, OverloadedError
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.preprocessor import Preprocessor
from plimsoll_router.frontend.requests.retained_size import retained_size
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled

LARGE, PATIENCE = 10**6, 60


class Bodies:
    def __init__(self, size=256 * MIB):
        self.budget = ByteBudget(size)
        self._preprocessor = Preprocessor(self.budget, 2 * LARGE)
        self.may_finish, self.order = threading.Event(), []

    def start(self, size, translate, caller=None):
        charge = Charge(self.budget, caller=caller)
        charge.add(size)
        return asyncio.create_task(self._preprocessor.run(bytes(size), charge, translate))

    async def occupy(self, size):
        task = self.start(size, lambda _: self.may_finish.wait(PATIENCE))
        await asyncio.sleep(0)
        return task

    def note(self, size, name, caller=None):
        return self.start(size, lambda _: self.order.append(name), caller)


def test_a_request_that_is_cancelled_while_it_waits_is_dropped_with_its_body():
    async def run():
        bodies, kept = Bodies(), {"a parsed body"}
        is_held, busy = weakref.ref(kept), await bodies.occupy(2 * LARGE)
        waiting = bodies.start(LARGE, lambda _, kept=kept: bodies.order.append("cancelled"))
        del kept
        await bodies.note(10, "small")
        assert is_held() is not None
        waiting.cancel()
        await asyncio.wait([waiting])
        del waiting
        await asyncio.sleep(0)
        was_held = is_held() is not None
        bodies.may_finish.set()
        await asyncio.gather(busy, bodies.note(LARGE, "next"))
        assert (was_held, bodies.order) == (False, ["small", "next"])

    asyncio.run(run())


def test_a_request_that_is_cancelled_on_its_thread_stops_and_only_then_makes_room():
    async def run():
        bodies, has_begun = Bodies(), threading.Event()

        def endless(_):
            has_begun.set()
            bodies.may_finish.wait(PATIENCE)
            bodies.order.append("checked")
            raise_if_cancelled()
            bodies.order.append("went on")

        first, second = bodies.start(2 * LARGE, endless), bodies.note(2 * LARGE, "next")
        await asyncio.to_thread(has_begun.wait)
        first.cancel()
        await asyncio.wait([first])
        bodies.may_finish.set()
        await second
        assert bodies.order == ["checked", "next"]

    asyncio.run(run())


def test_the_smallest_body_and_the_oldest_take_turns():
    async def run():
        bodies = Bodies()
        tasks = [await bodies.occupy(2 * LARGE)]
        tasks += [bodies.note(2 * LARGE, f"large {index}") for index in range(3)]
        tasks += [bodies.note(LARGE + 1, f"small {index}") for index in range(2)]
        await asyncio.sleep(0)
        bodies.may_finish.set()
        await asyncio.gather(*tasks)
        assert bodies.order == ["large 0", "small 0", "large 1", "small 1", "large 2"]

    asyncio.run(run())


def test_callers_take_turns():
    async def run():
        bodies = Bodies()
        tasks = [await bodies.occupy(2 * LARGE)]
        tasks += [bodies.note(2 * LARGE, caller, caller) for caller in "aaaaabb"]
        await asyncio.sleep(0)
        bodies.may_finish.set()
        await asyncio.gather(*tasks)
        assert "".join(bodies.order) == "ababaaa"

    asyncio.run(run())


def test_whatever_a_route_keeps_is_charged_or_refused():
    async def run():
        bodies = Bodies(size=64 * MIB)
        await bodies.start(1000, lambda _: [bytes(20 * MIB)])
        assert 20 * MIB < bodies.budget.used < 20 * MIB + 1000
        with pytest.raises(OverloadedError):
            await bodies.start(1000, lambda _: [bytes(30 * MIB)])
        with pytest.raises(InvalidRequestError, match="max_call_bytes"):
            await bodies.start(1000, lambda _: [bytes(41 * MIB)])

    asyncio.run(run())


class Holder:
    def __init__(self, value):
        self.value = value


def closure(value):
    return lambda: value


@pytest.mark.parametrize(
    "make",
    [
        lambda: json.loads(json.dumps([{f"key {i}": [i + 1000, "é" * i]} for i in range(500)])),
        lambda: [Holder(array("i", range(i))) for i in range(500)],
        lambda: frozenset(range(1000, 9000)),
        lambda: closure("x" * 10**5 + str(id(closure))),
        lambda: (each for each in [str(i) * 50 for i in range(2000)]),
        lambda: map(str, iter(array("i", range(10**5)))),
    ],
    ids=["parsed JSON", "objects", "a set", "a closure", "a generator", "iterators"],
)
def test_the_size_of_a_result_is_what_it_allocated_or_a_little_more(make):
    tracemalloc.start()
    try:
        value = make()
        allocated, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.95 * allocated <= retained_size(value, ()) < 2 * allocated


def test_shared_objects_are_not_counted_and_protobuf_messages_are():
    shared = Holder(bytes(MIB))
    assert retained_size([shared], {id(shared)}) < 1000
    assert retained_size(pb.Sampling(biases=[1] * 10_000), ()) > 40_000
