"""A stream whose connection fills at a chosen byte, which no real socket can be made to do."""

import asyncio
from array import array
from types import SimpleNamespace

import pytest
from uvicorn.protocols.http.flow_control import FlowControl

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.engine.scheduling.scheduler import Scheduler
from plimsoll_router.engine.scheduling.sequence import Prompt, Work
from plimsoll_router.frontend.api.client import Client
from plimsoll_router.frontend.api.reply import Reply
from plimsoll_router.frontend.requests.byte_budget import ByteBudget
from plimsoll_router.frontend.requests.engine_client import Engine
from plimsoll_router.frontend.transport.connection import Wire
from plimsoll_router.telemetry.record import RequestRecord
from plimsoll_router.telemetry.steps import StepMetrics

EVENT = b"data: %b\n\n" % (b"1" * 242)
REQUEST_BYTES = 1000


class Connection:
    def __init__(self, room):
        self.room, self.written, self.flow = room, b"", FlowControl(self)

    def is_closing(self):
        return False

    def write(self, data):
        self.written += data
        if len(self.written) > self.room:
            self.flow.pause_writing()

    async def send(self, message):
        await self.flow.drain()
        self.write(message.get("body", b""))


class SameEvents(Reply):
    """One for each token."""

    whole = chunks = None

    def __init__(self, engine, work):
        self.model, self.is_streamed = SimpleNamespace(engine=engine), True
        self.request = SimpleNamespace(bytes=REQUEST_BYTES, work=work)
        self.transcript = SimpleNamespace(reader=lambda s: SimpleNamespace(sequence=s, count=0))

    def events(self, reader):
        while reader.count < len(reader.sequence.output):
            reader.count += 1
            yield EVENT


class Stream:
    def __init__(self, tokens, prompts=1, room=80 * 250):
        self.plans, self.budget, self.connection = [], ByteBudget(2**28), Connection(room)
        capacity = pb.Capacity(blocks=1000, block_tokens=16, max_total_tokens=2048)
        self.scheduler = Scheduler(capacity, step_tokens=256, batch_size=4)
        shards = SimpleNamespace(send=lambda plan, _: self.plans.append(plan))
        self.engine = Engine(self.scheduler, shards, None, self.budget, 1, StepMetrics(0))
        self.wire = Wire(self.connection, self.connection.flow)
        client = Client(None, RequestRecord("/", "chat", {}), self.wire, None, self.connection.send)
        client.end_of_stream = b"[DONE]"
        self.reply = SameEvents(self.engine, Work([Prompt(array("i", [1, 2]), tokens)] * prompts))
        self.task = asyncio.create_task(self.reply.deliver(client))

    async def run(self, steps=10_000):
        """Answer the plans, until there are no more."""
        for _ in range(steps):
            for _ in range(8):
                await asyncio.sleep(0)
            if not self.plans:
                return
            plan = self.plans.pop(0)
            tokens = [5] * len(plan.sampling_spans)
            self.engine._on_result(pb.StepResult(number=plan.number, token_ids=tokens))

    async def read_the_rest(self):
        self.connection.room = float("inf")
        self.connection.flow.resume_writing()
        await self.run()
        await self.task
        assert self.connection.written.endswith(b"[DONE]")
        return self.connection.written.count(EVENT)


def test_a_stream_stays_charged_wherever_its_reader_stalls():
    async def run():
        stalled = 0
        for tokens in range(70, 130):
            stream = Stream(tokens)
            await stream.run()
            is_stalled = not stream.connection.written.endswith(b"[DONE]")
            assert stream.budget.used == REQUEST_BYTES * is_stalled
            assert (await stream.read_the_rest(), stream.budget.used) == (tokens, 0)
            stalled += is_stalled
        assert 0 < stalled < 60

    asyncio.run(run())


@pytest.mark.parametrize(("prompts", "tokens"), [(1, 2000), (50, 40)])
def test_a_stalled_reader_is_parked_however_short_its_sequences(prompts, tokens):
    async def run():
        stream = Stream(tokens, prompts)
        await stream.run()
        assert stream.scheduler.parked
        assert stream.scheduler.totals.generated_tokens < 500
        assert await stream.read_the_rest() == 2000

    asyncio.run(run())


def test_nothing_is_written_straight_to_a_wire_that_is_cut():
    async def run():
        stream = Stream(20)
        await stream.run(steps=10)
        chunks = stream.connection.written.count(b"\r\n")
        stream.wire.is_cut = True
        await stream.run()
        assert stream.connection.written.count(b"\r\n") == chunks > 0

    asyncio.run(run())


def test_an_error_in_writing_straight_to_the_wire_ends_only_its_call():
    async def run():
        stream = Stream(20)
        await stream.run(steps=10)
        stream.connection.room = None
        await stream.run()
        with pytest.raises(TypeError):
            await stream.task
        assert (stream.budget.used, stream.scheduler.running) == (0, [])

    asyncio.run(run())
