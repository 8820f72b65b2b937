"""The front end and the router on one event loop, joined by their real channel.

Steps happen when a test says so, and a connection fills at a chosen byte, which no real socket can
be made to do.
"""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.channel import HIGH_WATER_BYTES, Channel
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.step_loop import StepLoop
from plimsoll_router.frontend.api.response import GeneratedResponse, RequestContext
from plimsoll_router.frontend.api.response_writer import ResponseWriter
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.engine_client import EngineClient
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.messages import AddRequest, EngineUpdate
from plimsoll_router.telemetry.record import RequestRecord
from tests.support.capacities import pool_of
from tests.support.outputs import accepted_request

TEXT = "1" * 240
EVENT = b'data: "%b"\n\n' % TEXT.encode()


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model / "tokenizer.json")


class Router:
    """With shards that sample token 5."""

    async def start(self, end, max_total_tokens=2048):
        capacity = pool_of(1000, max_total_tokens, block_tokens=256)
        self.scheduler, self.plans = Scheduler(capacity, step_tokens=256, batch_size=4), []
        self.channel = await Channel.open(end, lambda received: self.loop.handle(received))
        self.loop = StepLoop(self.scheduler, self, self.channel, None)
        self.task = asyncio.create_task(self.loop.run())
        self.sampled = 0
        return self

    def send(self, plan, is_prefill):
        self.plans.append(plan)

    async def run(self, on_result):
        self.on_result = on_result
        await asyncio.Future()

    async def step_until_idle(self, turns=8):
        while True:
            for _ in range(turns):
                await asyncio.sleep(0)
            if not self.plans:
                return
            plan = self.plans.pop(0)
            self.sampled += len(plan.sampling_spans)
            tokens = [5] * len(plan.sampling_spans)
            self.on_result(pb.StepResult(number=plan.number, token_ids=tokens))


class SameEvents(GeneratedResponse):
    """One for each token."""

    whole = None

    def __init__(self, request):
        self.request, self.is_streamed = request, True

    def chunks(self, reader):
        return (TEXT for _ in reader.read())


class Stream:
    async def start(self, tokenizer, tokens, prompts=1, room=80 * 250):
        self.budget, self.written, self.room = ByteBudget(2**28), b"", room
        self.is_read = asyncio.Event()
        front, back = socket.socketpair()
        self.router, engine = await Router().start(back), EngineClient(self.budget, 1)
        await engine.connect(front)
        writer = ResponseWriter(None, RequestRecord("/", "chat", {}), self._send)
        writer.end_of_stream = b"[DONE]"
        response = SameEvents(accepted_request(tokenizer, tokens, prompts))

        async def respond():
            with Charge(self.budget) as charge:
                record, service = RequestRecord("/", "chat", {}), SimpleNamespace(engine=engine)
                await response.send(RequestContext(service, record, charge, writer))

        self.task = asyncio.create_task(respond())
        await self.router.step_until_idle()
        return self

    async def _send(self, message):
        if len(self.written) > self.room:
            await self.is_read.wait()
        self.written += message.get("body", b"")

    async def read_the_rest(self):
        self.is_read.set()
        while not self.task.done():
            await self.router.step_until_idle()
        await self.task
        self.router.channel.close()
        assert self.written.endswith(b"[DONE]")
        return self.written.count(EVENT)


def test_a_stream_stays_charged_wherever_its_client_stalls(tokenizer):
    async def run():
        stalled = 0
        for tokens in range(70, 130, 3):
            stream = await Stream().start(tokenizer, tokens)
            is_stalled = not stream.written.endswith(b"[DONE]")
            assert (stream.budget.used > 8 * tokens) if is_stalled else (stream.budget.used == 0)
            assert await stream.read_the_rest() == tokens
            assert (stream.budget.used, stream.budget.reserved) == (0, 0)
            stalled += is_stalled
        assert 0 < stalled < 20

    asyncio.run(run())


@pytest.mark.parametrize(("prompts", "tokens"), [(1, 2000), (50, 40)])
def test_a_stalled_stream_is_paused_however_short_its_sequences(tokenizer, prompts, tokens):
    async def run():
        stream = await Stream().start(tokenizer, tokens, prompts)
        assert stream.router.scheduler.stats().preempted
        assert stream.router.sampled < 500
        assert await stream.read_the_rest() == 2000

    asyncio.run(run())


def test_an_error_in_writing_a_stream_ends_only_its_request(tokenizer):
    async def run():
        stream = await Stream().start(tokenizer, 2000)
        stream.room = None
        stream.is_read.set()
        await stream.router.step_until_idle()
        with pytest.raises(TypeError):
            await stream.task
        assert (stream.budget.used, stream.router.scheduler.stats().running) == (0, 0)

    asyncio.run(run())


def test_the_router_waits_for_a_front_end_that_is_behind_and_loses_nothing(tokenizer):
    async def run():
        front, back = socket.socketpair()
        router, tokens, received = await Router().start(back, 10_000), 5000, []
        router.loop.handle([AddRequest(0, accepted_request(tokenizer, tokens).prompts)])
        await router.step_until_idle(turns=2)
        assert router.channel.is_full
        assert HIGH_WATER_BYTES // 1000 < router.sampled < tokens // 2
        await Channel.open(front, received.extend)
        while not (received and received[-1].step and received[-1].step[1].finished):
            await router.step_until_idle(turns=2)
        updates = [each for each in received if isinstance(each, EngineUpdate)]
        assert sum(len(each.step[1].token_ids) for each in updates if each.step) == tokens

    asyncio.run(run())
