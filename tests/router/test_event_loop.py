import asyncio
import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from plimsoll_router.frontend.transport.event_loop import EventLoop
from tests.support.server import PATIENCE

CALLS = 100


def unread_bytes(wakeups):
    with contextlib.suppress(BlockingIOError):
        return len(wakeups.recv(4096, socket.MSG_PEEK))
    return 0


# Once uvloop's own case fails, gRPC has been mended and the guard can go.
@pytest.mark.parametrize(("kind", "keeps_up"), [(EventLoop, True), (uvloop.Loop, False)])
def test_grpc_s_wakeups_do_not_pile_up_on_a_busy_loop(kind, keeps_up):
    watched = []

    class Loop(kind):
        def add_reader(self, fd, *rest):
            watched.append(fd)
            super().add_reader(fd, *rest)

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
            replies = await asyncio.gather(*calls)
            assert all(reply.status == reply.SERVING for reply in replies)
            return unread_bytes(watched[0])

    server = grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with asyncio.Runner(loop_factory=Loop) as runner:
            assert (runner.run(run(port)) < CALLS / 2) == keeps_up
    finally:
        server.stop(None)
