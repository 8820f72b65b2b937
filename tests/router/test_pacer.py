import asyncio
from collections import Counter

import pytest

from plimsoll_router.frontend.requests.pacer import Pacer


class Turns(Counter):
    def take(self, stream):
        self[stream] += 1
        return stream != "unary"


@pytest.mark.parametrize("count", [1, 100])
def test_news_that_comes_during_a_round_gets_the_next_and_is_timed_as_its_own(count):
    async def run():
        turns, rounds = Turns(), asyncio.Queue()
        pacer = Pacer(turns.take)
        for method in "prefill", "decode":
            pacer.add(range(count), lambda _, method=method: rounds.put_nowait(method))
            await asyncio.sleep(0)
        assert [await rounds.get(), await rounds.get()] == ["prefill", "decode"]
        assert turns == dict.fromkeys(range(count), 2)

    asyncio.run(run())


def test_news_that_gathers_before_a_round_shares_one_turn():
    async def run():
        turns, has_ended = Turns(), asyncio.Event()
        pacer = Pacer(turns.take)
        for news in "ab", "bc", "b":
            pacer.add(news, lambda _: has_ended.set())
        await has_ended.wait()
        assert turns == {"a": 1, "b": 1, "c": 1}

    asyncio.run(run())


def test_a_long_round_lets_the_event_loop_go_on():
    async def run():
        turns, has_ended, seen = Turns(), asyncio.Event(), set()
        Pacer(turns.take).add(range(256), lambda _: has_ended.set())
        while not has_ended.is_set():
            seen.add(len(turns))
            await asyncio.sleep(0)
        assert len(seen) >= 16

    asyncio.run(run())


def test_a_stream_does_not_wait_behind_calls_that_are_not_streamed():
    async def run():
        turns = Counter()
        pacer = Pacer(lambda each: turns.update([each]) or each == 255)
        pacer.add(range(256), lambda _: None)
        await asyncio.sleep(0)
        assert turns[255] == 1

    asyncio.run(run())


def test_a_round_without_streams_is_not_timed():
    async def run():
        turns, rounds = Turns(), asyncio.Queue()
        pacer = Pacer(turns.take)
        for news in "unary", "stream":
            pacer.add([news], lambda _, news=news: rounds.put_nowait(news))
            await asyncio.sleep(0)
        assert (await rounds.get(), rounds.qsize()) == ("stream", 0)
        assert turns == {"unary": 1, "stream": 1}

    asyncio.run(run())
