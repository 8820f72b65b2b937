import asyncio

import pytest

from plimsoll_router.pacer import Pacer


class Stream:
    wakes = 0

    def wake(self):
        self.wakes += 1


@pytest.mark.parametrize("count", [1, 100])
def test_news_that_comes_during_a_round_gets_the_next_and_is_timed_as_its_own(count):
    async def run():
        pacer, rounds, streams = Pacer(), asyncio.Queue(), [Stream() for _ in range(count)]
        for method in "prefill", "decode":
            pacer.due |= dict.fromkeys(streams)
            pacer.start(lambda _, method=method: rounds.put_nowait(method))
        assert [await rounds.get(), await rounds.get()] == ["prefill", "decode"]
        assert [stream.wakes for stream in streams] == [2] * count

    asyncio.run(run())
