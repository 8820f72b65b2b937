import asyncio
import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from plimsoll_router.frontend.transport.event_loop import new_event_loop
from tests.support.server import PATIENCE

CALLS = 100


def unread_bytes(wakeups):
    with contextlib.suppress(BlockingIOError):
        return len(wakeups.recv(4096, socket.MSG_PEEK))
    return 0


# Once plain uvloop keeps up too, gRPC has been fixed and event_loop.py can go.
@pytest.mark.parametrize(
    ("new_loop", "keeps_up"), [(new_event_loop, True), (uvloop.new_event_loop, False)]
)
def test_grpc_wakeups_do_not_pile_up_on_a_busy_loop(new_loop, keeps_up):
    watched = []

    def watched_loop():
        loop = new_loop()
        add_reader = loop.add_reader
        loop.add_reader = lambda fd, *rest: watched.append(fd) or add_reader(fd, *rest)
        return loop

    def be_busy_until_all_are_answered():
        deadline = time.monotonic() + PATIENCE
        while unread_bytes(watched[0]) < CALLS:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    async def run(port):
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            calls = [check(health_pb2.HealthCheckRequest()) for _ in range(CALLS)]
            await asyncio.sleep(0)
            be_busy_until_all_are_answered()
            responses = await asyncio.gather(*calls)
            assert all(response.status == response.SERVING for response in responses)
            return unread_bytes(watched[0])

    server = grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with asyncio.Runner(loop_factory=watched_loop) as runner:
            assert (runner.run(run(port)) < CALLS / 2) == keeps_up
    finally:
        server.stop(None)


@pytest.mark.parametrize(
    ("size", "removes_itself", "expected"),
    [(1, False, [b"a", b"b", b"c"]), (100, False, [b"abc"]), (1, True, [b"a"])],
)
def test_a_reader_is_called_again_only_while_it_has_data_and_is_registered(
    size, removes_itself, expected
):
    async def one_turn():
        loop, received = asyncio.get_running_loop(), []
        seen = loop.create_future()

        def read():
            if not received:
                loop.call_soon(lambda: seen.set_result(received.copy()))
            received.append(None)
            received[-1] = ours.recv(size, socket.MSG_DONTWAIT)
            if removes_itself:
                loop.remove_reader(ours)

        theirs.send(b"abc")
        loop.add_reader(ours, read)
        return await seen

    ours, theirs = socket.socketpair()
    with ours, theirs, asyncio.Runner(loop_factory=new_event_loop) as runner:
        assert runner.run(one_turn()) == expected
