"""Bounds on the time, memory and descriptors that HTTP clients can hold."""

import asyncio
import contextlib
import errno
import gc
import socket
import time
import tracemalloc
from itertools import groupby

import pytest

from plimsoll_proto.sizes import KIB, MIB
from plimsoll_router.frontend.requests.byte_budget import Charge
from plimsoll_router.frontend.transport import http_connection, http_server
from plimsoll_router.frontend.transport.descriptors import DescriptorShares
from plimsoll_router.memory import (
    CONNECTION_BYTES,
    CONNECTION_RESERVE,
    OUTPUT_RESERVE,
    REQUEST_BYTES,
)
from tests.router.transport.harness import PAYLOAD_LIMIT, body, request, serving, start
from tests.support.server import PATIENCE, wait_until

TIMEOUT = 0.3
RESERVES = CONNECTION_RESERVE + OUTPUT_RESERVE
CHUNKED = request("/", None, "Transfer-Encoding: chunked", method="POST")
over_tls_too = pytest.mark.usefixtures("scheme")


def probe(served):
    with served.connect(request("/ignore")) as client:
        return client.response()[0] == 401


def test_an_idle_connection_outlasts_the_client_timeout_and_a_proxy():
    assert http_connection.IDLE_SECONDS > 600
    with serving(client_timeout=TIMEOUT) as served:
        idle = served.connect(request("/"))
        idle.echoed()
        assert served.connect().rest() == b""  # a younger one that never sent a request
        idle.sendall(request("/"))
        assert idle.echoed()
        assert not served.refusals


@over_tls_too
def test_an_idle_connection_is_closed_in_the_end_without_a_response(monkeypatch):
    monkeypatch.setattr(http_connection, "IDLE_SECONDS", TIMEOUT)
    with serving() as served:
        idle = served.connect(request("/"))
        idle.echoed()
        assert (idle.rest(), served.refusals) == (b"", [])


@pytest.mark.parametrize(
    ("data", "route"), [(b"GET / HT", ""), (request("/slow", b"ab")[:-1], "/slow")]
)
@over_tls_too
def test_a_request_that_has_begun_has_the_client_timeout(data, route):
    with serving(client_timeout=TIMEOUT) as served:
        client = served.connect(request("/") + data)
        assert (client.response()[0], client.response()[0], client.rest()) == (200, 408, b"")
        assert served.refusals == [(route, 408)]
        wait_until(lambda: served.budget.used == 0)  # although the client has not closed
        assert served.app.cancelled == ([route] if route else [])


def test_neither_a_slow_app_nor_a_request_pipelined_behind_it_times_out():
    with serving(client_timeout=TIMEOUT) as served:
        client = served.connect(request("/wait", b"") + request("/", b"ab")[:-1])
        served.connect().rest()
        client.sendall(b"b")
        served.release()
        assert (client.response()[2], client.echoed()["body"]) == (b"done", "ab")


@pytest.mark.parametrize("data", [request("/endless", b""), request("/large")])
@over_tls_too
def test_a_response_that_is_not_read_has_the_client_timeout(data):
    with serving(client_timeout=TIMEOUT) as served:
        served.connect(data, receive_buffer=2048)
        wait_until(lambda: served.app.cancelled and served.budget.used == 0)
        assert served.app.pieces_sent * 4096 < 128 * KIB  # the kernel's buffers


@over_tls_too
def test_a_stream_goes_on_as_it_is_read_and_ends_at_a_hang_up():
    with serving() as served:
        with served.connect(request("/endless", b"")) as client, client.makefile("rb") as file:
            assert len(file.read(2 * MIB)) == 2 * MIB
        wait_until(lambda: served.app.cancelled)


def test_a_page_is_charged_until_it_has_left(scheme):
    with serving() as served:
        client = served.connect(request("/"), receive_buffer=64 * KIB)
        client.echoed()
        idle = served.thread.run(held_and_charged(served))[1]
        assert idle == CONNECTION_BYTES or scheme == "https"
        client.sendall(request("/large"))
        wait_until(lambda: served.budget.used > MIB)
        assert len(client.response()[2]) == MIB
        wait_until(lambda: served.budget.used == idle)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (request("/", b"x" * (PAYLOAD_LIMIT + 1))[:-PAYLOAD_LIMIT], 413),
        (CHUNKED + b"fffff\r\n" + b"x" * (PAYLOAD_LIMIT + 1), 413),
        (request("/", b"xy", "Content-Encoding: identity, GZIP")[:-1], 415),
        (request("/", b"x" * PAYLOAD_LIMIT)[:-1], 429),
    ],
    ids=range(4),
)
def test_receive_raises_as_soon_as_the_body_is_refused(data, status):
    room = REQUEST_BYTES + (PAYLOAD_LIMIT // 2 if status == 429 else MIB)
    with serving(budget_bytes=RESERVES + room) as served:
        assert served.connect(data).response()[0] == status
        assert not served.refusals  # the app has seen it


# What each connection sends, and how many of them take more than the reserve.
FLOODS = {
    "silent": (b"", 1100),
    "idle": (request("/ignore"), 1100),
    "long heads": (b"GET / HTTP/1.1\r\nx: " + b"y" * 30_000, 160),
    "many headers": (request("/", None, *["x: y"] * 180)[:-2], 230),
    "unread pages": (request("/large"), 8),
    "unfinished bodies": (request("/", b"x" * 20_000)[:-1], 1100),
    "unfinished trailers": (CHUNKED + b"0\r\nx: " + b"y" * 30_000, 1100),
    "pipelines": (request("/wait", b"") + request("/", None, "x: " + "y" * 300) * 60, 30),
}


@pytest.mark.parametrize("flood", [name for name in FLOODS if name != "pipelines"])
def test_probes_get_through_connections_that_fill_the_budget(flood):
    data, count = FLOODS[flood]
    with serving(budget_bytes=RESERVES + MIB) as served, Charge(served.budget, True) as outputs:
        stream = served.connect(request("/wait", b""))
        assert stream.recv(1, socket.MSG_PEEK)
        outputs.add(served.budget.free - CONNECTION_RESERVE - 64 * KIB)
        for _ in range(count):
            with contextlib.suppress(ConnectionError):  # it has been evicted already
                served.connect(data, receive_buffer=2048)
        assert probe(served)
        one_more = 2 * MIB if flood == "unread pages" else 0
        wait_until(lambda: served.budget.free < one_more + 256 * KIB)
        assert probe(served)
        served.release()
        assert stream.response()[2] == b"done"


def test_a_pipelined_request_cannot_use_the_reserve():
    with serving(budget_bytes=CONNECTION_RESERVE) as served:
        client = served.connect(request("/") * 2)
        assert (client.response()[1]["connection"], client.rest()) == ("close", b"")


def test_busy_connections_cannot_use_the_reserve():
    with serving(budget_bytes=RESERVES + REQUEST_BYTES + 20 * KIB) as served:
        client = served.connect(CHUNKED + b"0\r\nx: " + b"y" * 30_000)
        assert (client.response()[0], served.refusals) == (429, [("/", 429)])


def test_connections_without_a_request_leave_half_of_the_memory_for_requests():
    with serving(budget_bytes=3 * RESERVES) as served:
        for _ in range(3 * RESERVES // (64 * KIB)):
            served.connect(FLOODS["long heads"][0])
        assert served.connect(request("/", b"x" * PAYLOAD_LIMIT)).echoed()
        assert 0.99 * RESERVES < served.budget.used < RESERVES + MIB


@pytest.mark.parametrize("flood", FLOODS)
@over_tls_too
def test_connections_hold_no_more_than_is_charged_and_nothing_once_closed(flood):
    data, count = FLOODS[flood][0], 30
    with serving(budget_bytes=256 * MIB) as served, contextlib.ExitStack() as stack:
        assert probe(served)
        gc.disable()
        stack.callback(gc.enable)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(count):
            served.connect(data, receive_buffer=2048)
        assert probe(served)
        held, charged = served.thread.run(held_and_charged(served))
        assert count * KIB < held <= charged
        while served.sockets:
            served.sockets.pop().close()
        wait_until(lambda: served.budget.used == 0)
        assert served.thread.run(held_and_charged(served))[0] < max(held / 4, 100 * KIB)


async def held_and_charged(served):
    await asyncio.sleep(0)
    return tracemalloc.get_traced_memory()[0], served.budget.used


@over_tls_too
def test_a_fast_upload_takes_turns_with_other_connections(monkeypatch):
    reads, read = [], http_connection.HttpConnection.data_received

    def slow_read(connection, data):
        time.sleep(0.002)  # the client refills the socket meanwhile
        reads.append(len(data))
        asyncio.get_running_loop().call_soon(reads.append, 0)  # marks the end of this turn
        read(connection, data)

    monkeypatch.setattr(http_connection.HttpConnection, "data_received", slow_read)
    with serving(payload_limit=20 * MIB) as served:
        served.app.on_count = lambda _, receive, send: count_body(receive, send)
        assert served.connect(request("/count", bytes(20 * MIB))).response()[2] == b"20971520"
    turns = [sum(sizes) for is_read, sizes in groupby(reads, bool) if is_read]
    assert max(turns) < 400 * KIB


async def count_body(receive, send):
    size = len((await receive())["body"])
    await send(start())
    await send(body(b"%d" % size))


@pytest.fixture
def few_descriptors(monkeypatch):
    monkeypatch.setattr(http_server, "descriptor_shares", lambda: DescriptorShares(40, 0, 0))
    with serving() as served:
        yield served


def test_the_oldest_idle_connection_is_evicted_for_a_descriptor(few_descriptors):
    served = few_descriptors
    recently_used, idle, silent = (served.connect(data) for data in [request("/")] * 2 + [b""])
    idle.echoed()
    recently_used.echoed()
    for _ in range(60):
        recently_used.sendall(request("/"))
        recently_used.echoed()
        served.connect(request("/")).echoed()
    assert (idle.rest(), silent.response()[0]) == (b"", 429)
    assert served.refusals == [("", 429)]


def test_busy_connections_leave_descriptors_for_probes(few_descriptors):
    served, streams = few_descriptors, []
    served.app.on_read = lambda *asgi: read_and_wait(served.app, *asgi)
    for _ in range(100):
        client = served.connect(request("/read", b""))
        if client.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200":
            streams.append(client)
        else:
            status, _, content = client.response()
            assert (status, b"ulimit -n" in content) == (429, True)
    assert (len(streams), probe(served)) == (30, True)
    served.release()
    assert [stream.response()[2] for stream in streams] == [b"done"] * 30


async def read_and_wait(app, scope, receive, send):
    try:
        await receive()
    except Exception:
        await app.echo(scope, receive, send)
    else:
        await app.on_wait(scope, receive, send)


def test_a_probe_in_the_middle_of_a_burst_is_not_evicted(few_descriptors):
    served = few_descriptors

    async def burst():  # the server accepts nothing meanwhile
        return [served.connect(request("/") if i % 50 == 0 else b"") for i in range(300)]

    for client in served.thread.run(burst())[::50]:
        assert client.echoed()


def test_accepting_goes_on_after_the_machine_has_run_out_of_descriptors(monkeypatch, caplog):
    errors, accept = [errno.ENFILE, errno.ECONNABORTED], socket.socket.accept

    def failing_accept(listener):
        if errors:
            raise OSError(errors.pop(), "Out of files")
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing_accept)
    with serving() as served:
        assert probe(served)
    assert caplog.messages == ["Cannot accept a connection: Out of files"]


@over_tls_too
def test_without_keep_alive_each_response_is_the_last():
    with serving() as served:
        client = served.connect(request("/"))
        assert "connection" not in client.response()[1]
        served.server.disable_keep_alive()
        client.sendall(request("/"))
        assert (client.response()[1]["connection"], client.rest()) == ("close", b"")


@over_tls_too
def test_close_waits_for_responses_and_for_nothing_else():
    with serving() as served:
        reader = served.connect(request("/large"), receive_buffer=64 * KIB)
        waiting = served.connect(request("/wait", b""))
        served.connect(b"nonsense\r\n").response()  # and it lingers
        idle, begun = served.connect(request("/")), served.connect(b"GET")
        idle.echoed()
        assert probe(served)
        closed = served.thread.submit(served.server.close())
        assert (idle.rest(), begun.rest()) == (b"", b"")
        with pytest.raises(ConnectionRefusedError):
            served.connect()
        served.release()
        assert (waiting.response()[2], waiting.rest()) == (b"done", b"")
        assert not closed.done()
        assert len(reader.response()[2]) == MIB
        closed.result(PATIENCE)
