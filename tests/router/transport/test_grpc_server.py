"""The gRPC transport, with a small service in place of the API."""

import asyncio
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from plimsoll_proto.sizes import MIB
from plimsoll_router import errors
from plimsoll_router.frontend.requests.byte_budget import ByteBudget
from plimsoll_router.frontend.requests.keys import Keys
from plimsoll_router.frontend.transport import grpc_rpc, grpc_server, tls_files
from plimsoll_router.frontend.transport.descriptors import DescriptorShares
from plimsoll_router.frontend.transport.grpc_server import GrpcServer, RpcService
from plimsoll_router.memory import CONNECTION_RESERVE, REQUEST_BYTES
from tests.router.transport.harness import PAYLOAD_LIMIT, LoopThread, config_with
from tests.support.certificates import authority, tls_flags
from tests.support.server import PATIENCE, free_port, wait_until

Status = grpc.StatusCode
ERRORS = {
    b"invalid": errors.InvalidRequestError("prompt", "is wrong"),
    b"overloaded": errors.OverloadedError("Full"),
    b"unavailable": errors.UnavailableError("Loading"),
    b"failed": errors.GenerationError("Lost"),
}


def connect(port):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    # With a window that does not grow, a client that stops reading soon stops the server.
    return grpc.insecure_channel(f"127.0.0.1:{port}", [*options, ("grpc.http2.bdp_probe", 0)])


def is_alive(port):
    with connect(port) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return check.future(health_pb2.HealthCheckRequest(service="liveness")).code() == Status.OK


@contextmanager
def serving(budget_bytes=64 * MIB, **flags):
    served = SimpleNamespace(port=free_port(), budget=ByteBudget(budget_bytes))
    served.refusals, served.endings = [], []

    async def echo(rpc):
        data = await rpc.read()
        if data in ERRORS:
            raise ERRORS[data]
        await rpc.write(b"%b %b %d" % (rpc.route.encode(), data, rpc.charge.bytes))

    async def endless(rpc):
        try:
            size = int(await rpc.read())
            while True:
                await rpc.write(b"x" * size)
        except (errors.HungUpError, asyncio.CancelledError) as error:
            served.endings.append(type(error))
            raise

    async def start():
        service = RpcService("test.Service", {"Echo": echo, "Endless": endless}, {"prompt": "text"})
        config = config_with(grpc_port=served.port, **flags)
        server = GrpcServer(
            service,
            served.budget,
            config,
            Keys(config, list),
            lambda *a: served.refusals.append(a[:2]),
        )
        await server.start()
        return server

    with LoopThread() as thread, connect(served.port) as served.channel:
        server = thread.run(start())
        served.echo = served.channel.unary_unary("/test.Service/Echo")
        served.endless = served.channel.unary_stream("/test.Service/Endless")
        try:
            yield served
        finally:
            thread.run(server.stop(0))
        wait_until(lambda: served.budget.used == 0)


def refusals(served):
    return [(route, type(error)) for route, error in served.refusals]


def test_a_request_is_charged_and_a_handlers_errors_become_statuses():
    with serving() as served:
        assert served.echo(b"hello") == b"/test.Service/Echo hello %d" % (REQUEST_BYTES + 5)
        calls = [served.echo.future(name) for name in ERRORS]
        assert [(call.code(), call.details()) for call in calls] == [
            (Status.INVALID_ARGUMENT, "`text` is wrong"),
            (Status.RESOURCE_EXHAUSTED, "Full"),
            (Status.UNAVAILABLE, "Loading"),
            (Status.INTERNAL, "Lost"),
        ]
        assert not served.refusals


def test_a_wrong_key_and_a_full_budget_are_reported():
    with serving(budget_bytes=CONNECTION_RESERVE, api_key=["key"]) as served:
        assert served.echo.future(b"").code() == Status.UNAUTHENTICATED
        key = [("authorization", "bearer key")]
        assert served.echo.future(b"", metadata=key).code() == Status.RESOURCE_EXHAUSTED
        assert refusals(served) == [
            ("/test.Service/Echo", errors.UnauthorizedError),
            ("/test.Service/Echo", errors.OverloadedError),
        ]
        assert is_alive(served.port)


def test_renewed_tls_files_are_used_and_a_bad_pair_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tls_files, "CHECK_SECONDS", 0)
    flags, issuers = tls_flags(tmp_path), [authority(), trustme.CA()]

    def is_signed_by(issuer):
        trust = grpc.ssl_channel_credentials(issuer.cert_pem.bytes())
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.secure_channel(f"127.0.0.1:{served.port}", trust, options) as channel:
            return channel.unary_unary("/test.Service/Echo").future(b"").code() == Status.OK

    with serving(**flags) as served:
        assert list(map(is_signed_by, issuers)) == [True, False]
        tls_flags(tmp_path, issuers[1])
        assert list(map(is_signed_by, issuers)) == [False, True]
        flags["tls_key_path"].write_text("half a key")
        assert list(map(is_signed_by, issuers)) == [False, True]


def test_an_unknown_method_is_reported():
    routes = "/test.Service/Nothing", "/other.Service/Echo"
    with serving() as served:
        for route in routes:
            assert served.channel.unary_unary(route).future(b"").code() == Status.UNIMPLEMENTED
        assert is_alive(served.port)
        assert refusals(served) == [(route, errors.NotFoundError) for route in routes]


def test_requests_beyond_the_limit_are_reported_and_a_hang_up_ends_a_handler():
    with serving(max_concurrent_requests=1) as served:
        calls = [served.endless(b"50000") for _ in range(129)]
        assert all(next(call) for call in calls)
        assert served.echo.future(b"").code() == Status.RESOURCE_EXHAUSTED
        assert refusals(served) == [("/test.Service/Echo", errors.OverloadedError)]
        assert is_alive(served.port)
        for call in calls:
            call.cancel()
        wait_until(lambda: len(served.endings) == 129 and served.budget.used == 0)


def test_a_client_that_never_sends_its_message_times_out():
    with serving(client_timeout=0.3) as served:
        may_end = threading.Event()
        call = served.channel.stream_unary("/test.Service/Echo").future(iter(may_end.wait, True))
        assert (call.code(), "--client-timeout" in call.details()) == (Status.CANCELLED, True)
        may_end.set()


def test_one_callers_slow_messages_leave_read_slots_for_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(grpc_rpc, "_SLOW_READ_SECONDS", PATIENCE)
    (tmp_path / "keys").write_text("slow: a\nquick: b")
    with serving(api_keys_file=tmp_path / "keys") as served:
        may_end, echo = threading.Event(), served.channel.stream_unary("/test.Service/Echo")
        slow = [("authorization", "Bearer a")]
        calls = [echo.future(iter(may_end.wait, True), metadata=slow) for _ in range(20)]
        wait_until(lambda: served.budget.used >= 20 * REQUEST_BYTES + 4 * PAYLOAD_LIMIT)
        assert served.echo(b"x", metadata=[("authorization", "Bearer b")], timeout=PATIENCE)
        assert not any(call.done() for call in calls)
        may_end.set()


def test_what_grpc_holds_for_stalled_clients_stays_counted_and_probes_get_in(caplog):
    with serving(256 * MIB, client_timeout=1, max_concurrent_requests=1) as served:
        calls = [served.endless(b"200000") for _ in range(129)]
        wait_until(lambda: served.budget.used == 129 * (REQUEST_BYTES + 2 * 200_000))
        assert served.endings == [errors.HungUpError] * 129
        for _ in range(200):
            assert served.endless(b"200000").code() == Status.RESOURCE_EXHAUSTED
        assert is_alive(served.port)
        with pytest.raises(grpc.RpcError, match="--client-timeout"):
            list(calls[0])
        for call in calls:
            call.cancel()
        wait_until(lambda: served.budget.used == 0)
    assert not caplog.messages


FROZEN_CLIENT = """
import grpc, os, signal, sys
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
next(call := channel.unary_stream("/test.Service/Endless")(b"50000"))
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_frozen_client_is_dropped(monkeypatch):
    monkeypatch.setattr(grpc_server, "PING_SECONDS", 0.5)
    with serving() as served:
        client = subprocess.Popen([sys.executable, "-c", FROZEN_CLIENT, f"127.0.0.1:{served.port}"])
        try:
            wait_until(lambda: served.endings and served.budget.used == 0)
            assert client.poll() is None
        finally:
            client.kill()
            client.wait()


@pytest.mark.parametrize("kind", ["idle channels", "silent sockets"])
def test_unused_connections_that_fill_the_limit_are_closed(monkeypatch, kind):
    monkeypatch.setattr(grpc_server, "descriptor_shares", lambda: DescriptorShares(0, 5, 5))
    monkeypatch.setattr(grpc_server, "IDLE_SECONDS", 1)
    with serving() as served, ExitStack() as stack:
        stream = served.endless(b"50000")
        next(stream)
        for _ in range(4):
            if kind == "silent sockets":
                stack.enter_context(socket.create_connection(("127.0.0.1", served.port)))
            else:
                channel = stack.enter_context(connect(served.port))
                assert channel.unary_unary("/test.Service/Echo")(b"", timeout=PATIENCE)
        wait_until(lambda: is_alive(served.port))
        assert all(next(stream) for _ in range(100))
        if kind == "idle channels":
            wait_until(
                lambda: channel.unary_unary("/test.Service/Echo").future(b"").code() == Status.OK
            )
