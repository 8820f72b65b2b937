"""The rules of HTTP/1.1 (RFC 9110 and 9112), on real sockets."""

import asyncio
import contextlib
import json
import random
import socket
import ssl
from email.utils import parsedate_to_datetime

import h11
import pytest

from plimsoll_router.frontend.transport import http_server
from plimsoll_router.frontend.transport.descriptors import DescriptorShares
from plimsoll_router.frontend.transport.http_connection import MAX_PIPELINED_REQUESTS
from plimsoll_router.frontend.transport.socket_writer import SocketWriter
from plimsoll_router.memory import CONNECTION_RESERVE, OUTPUT_RESERVE, REQUEST_BYTES, TLS_BYTES
from tests.router.transport.harness import PAYLOAD_LIMIT, body, request, serving, start
from tests.support.server import wait_until

pytestmark = pytest.mark.usefixtures("scheme")
tls_only_in_soak = pytest.mark.parametrize(
    "scheme", ["http", pytest.param("https", marks=pytest.mark.soak)], indirect=True
)

CHUNKED = request("/", None, "Transfer-Encoding: chunked", method="POST")
UPGRADE = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"


@pytest.fixture
def served():
    with serving() as served:
        yield served


def test_a_connection_carries_one_request_after_another(served):
    client = served.connect()
    for content in b"first", b"", b"x" * PAYLOAD_LIMIT:
        client.sendall(request("/", content, "X-Padded:  Value \t"))
        status, headers, text = client.response()
        echoed = json.loads(text)
        assert (status, echoed["body"]) == (200, content.decode())
        assert echoed["headers"]["x-padded"] == "Value"
        assert echoed["charged"] == REQUEST_BYTES + len(content)
        assert set(headers) == {"date", "content-length"}
        assert parsedate_to_datetime(headers["date"]).tzname() == "UTC"


@pytest.mark.parametrize(
    ("target", "path", "query", "host"),
    [
        ("/a%20b/%E8%88%B9%2f?x=%20&y", "/a b/船/", "x=%20&y", "test"),
        ("/%ff%zz", "/\ufffd%zz", "", "test"),
        ("http://other.test:81/a?b", "/a", "b", "other.test:81"),
        ("http://[::1]", "/", "", "[::1]"),
        ("*", "*", "", "test"),
    ],
)
@tls_only_in_soak
def test_targets(served, target, path, query, host):
    echoed = served.connect(request(target, method="OPTIONS")).echoed()
    assert (echoed["path"], echoed["query"], echoed["headers"]["host"]) == (path, query, host)


@pytest.mark.parametrize("path", ["/ignore", "/stream"])
def test_a_response_to_head_has_no_body(served, path):
    client = served.connect(request(path, method="HEAD") + request("/next"))
    assert client.response("HEAD")[2] == b""
    assert client.echoed()["path"] == "/next"


def test_a_stream_is_chunked_except_for_http_1_0(served):
    _, headers, content = served.connect(request("/stream")).response()
    assert (headers["transfer-encoding"], content) == ("chunked", b"one two three")
    old = served.connect(request("/stream", None, "Connection: keep-alive", version="1.0"))
    head, _, content = old.rest().partition(b"\r\n\r\n")
    assert (b"chunked" in head, b"connection: close" in head) == (False, True)
    assert content == b"one two three"


def test_when_a_connection_stays_open(served):
    client = served.connect(request("/", None, "Connection: Keep-Alive", version="1.0"))
    assert client.response()[1]["connection"] == "keep-alive"
    for last in request("/", version="1.0"), request("/", None, "Connection: close"):
        client.sendall(last + request("/ignored"))
        assert (client.response()[1]["connection"], client.rest()) == ("close", b"")
        client = served.connect()
    assert ("/ignored" in served.app.started, served.refusals) == (False, [])


def test_a_client_that_shuts_its_side_after_a_get_is_answered(served):
    client = served.connect(b"GET /health HTTP/1.1\r\n\r\n")  # as netcat does, and with no Host
    client.shutdown(socket.SHUT_WR)
    assert client.echoed()["path"] == "/health"


def test_100_continue_is_sent_when_the_app_asks_for_the_body(served):
    data = request("/", b"hello", "Expect: 100-Continue")
    client = served.connect(data[:-5])
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"hello")
    assert client.echoed()["body"] == "hello"


@pytest.mark.parametrize(
    ("path", "size", "status"), [("/ignore", 5, 401), ("/", PAYLOAD_LIMIT + 1, 413)]
)
def test_a_refusal_takes_the_place_of_100_continue_and_closes(served, path, size, status):
    client = served.connect(request(path, b"x" * size, "Expect: 100-continue")[:-size])
    actual, headers, _ = client.response()
    assert (actual, headers["connection"], client.rest()) == (status, "close", b"")


def test_an_unread_body_is_skipped(served):
    inner = request("/smuggled")
    client = served.connect(request("/ignore", inner)[: -len(inner)])
    assert client.response()[0] == 401
    client.sendall(inner + request("/next"))
    assert client.echoed()["path"] == "/next"


def test_an_unread_body_is_skipped_only_up_to_the_payload_limit(served):
    client = served.connect(CHUNKED.replace(b"/", b"/ignore", 1))
    assert client.response()[0] == 401
    client.sendall(b"%x\r\n%b\r\n" % (2 * PAYLOAD_LIMIT, b"x" * 2 * PAYLOAD_LIMIT))
    assert (client.rest(), served.refusals) == (b"", [])


def test_requests_mean_the_same_however_they_are_split(served):
    chunks = b"3;name=value\r\nabc\r\n2\r\nde\r\n0\r\nAuthorization: trailer\r\n\r\n"
    requests = [
        CHUNKED + chunks,
        request("/", b"abcde", *UPGRADE),
        request("/", None, "Transfer-Encoding: chunked", *UPGRADE, method="POST") + chunks,
        request("/", None, *UPGRADE),
        b"\r\n" + request("/", b"abcde").replace(b": 5", b": " + b"0" * 5000 + b"5"),
    ]
    data, pick = b"".join(requests), random.Random(0)
    for longest in 3, 40, 40, 400, len(data):
        client, start_at = served.connect(), 0
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while start_at < len(data):
            end = start_at + pick.randint(1, longest)
            client.sendall(data[start_at:end])
            served.thread.run(asyncio.sleep(0))  # so that it reads this piece on its own
            start_at = end
        echoes = [client.echoed() for _ in requests]
        assert [each["body"] for each in echoes] == ["abcde", "abcde", "abcde", "", "abcde"]
        assert not any("authorization" in each["headers"] for each in echoes)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00\x01", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"GET /\r\n\r\n", 400),
        (request("/", version="2.0"), 400),
        (request("other.test:443", method="CONNECT"), 400),
        (request("/", b"x", "Content-Length: 2"), 400),
        (request("/", b"0\r\n\r\n", "Transfer-Encoding: chunked"), 400),
        (request("/", b"0\r\n\r\n", "Transfer-Encoding: chunked", *UPGRADE), 400),
        (request("/", None, "Transfer-Encoding: chunked, gzip", method="POST"), 400),
        (request("/", None, "Transfer-Encoding: gzip", *UPGRADE, method="POST"), 400),
        (request("/", None, "Transfer-Encoding: chunked", method="POST", version="1.0"), 400),
        (request("/", None, "Content-Length: -1"), 400),
        (request("/", None, "Content-Length: 1, 1"), 400),
        (request("/", None, "Content-Length: " + "9" * 30), 400),
        (request("/", None, "Host: second"), 400),
        (request("/", None, "Name : value"), 400),
        (request("/", None, "Name: a\rb"), 400),
        (request("/", None, "Name: a\0b"), 400),
        (request("/", None, "Name: a", " folded"), 400),
        (CHUNKED + b"z\r\n", 400),
        (CHUNKED + b"1\r\nxy\r\n", 400),
        (b"GET /" + b"x" * 40_000, 431),
        (request("/", None, "X: " + "y" * 40_000), 431),
        (request("/", None, *["X: y"] * 500), 431),
        (CHUNKED + b"1;" + b"y" * 40_000, 431),
        (CHUNKED + b"0\r\n" + b"X: y\r\n" * 8000, 431),
        (b"\r\n" * 20_000, 431),
    ],
    ids=lambda value: None if isinstance(value, int) else "",
)
@tls_only_in_soak
def test_a_malformed_request_is_refused_reported_and_the_last(served, data, status):
    client = served.connect(data + request("/smuggled"))
    actual, headers, content = client.response()
    assert (actual, headers["connection"], client.rest()) == (status, "close", b"")
    assert json.loads(content)["error_type"] == "validation"
    assert [status for _, status in served.refusals] == [status]
    assert not served.app.returned


def test_a_client_that_reads_only_after_sending_everything_gets_its_refusal(served):
    assert served.connect(request("/", b" " * 30_000_000)).response()[0] == 413
    assert served.connect(b"hello\r\n" + b" " * 30_000_000).response()[0] == 400


def test_pipelined_requests_are_answered_in_order_and_one_at_a_time(served):
    client = served.connect(request("/wait") + request("/a", b"1") + request("/b", b"2")[:-1])
    assert client.recv(1, socket.MSG_PEEK)
    assert served.app.started == ["/wait"]
    served.release()
    assert (client.response()[2], client.echoed()["body"]) == (b"done", "1")
    client.sendall(b"2")
    assert client.echoed()["body"] == "2"


@pytest.mark.parametrize(
    ("tail", "count"), [(request("/") * 500, MAX_PIPELINED_REQUESTS - 3), (CHUNKED + b"z", 0)]
)
def test_a_pipeline_that_is_too_long_or_goes_wrong_is_answered_up_to_there(served, tail, count):
    client = served.connect(request("/wait") + request("/") * 2 + tail)
    assert client.recv(1, socket.MSG_PEEK)
    served.release()
    responses = [client.response() for _ in range(3 + count)]
    assert {status for status, _, _ in responses} == {200}
    assert (responses[-1][1]["connection"], client.rest()) == ("close", b"")


@pytest.mark.parametrize("pipelined", [0, 1, 5000])
def test_a_hang_up_cancels_the_app_whatever_is_pipelined(served, pipelined):
    client = served.connect(request("/wait", b"") + request("/", b"x") * pipelined)
    assert client.recv(1000).startswith(b"HTTP/1.1 200")
    client.close()
    wait_until(lambda: served.app.cancelled)
    assert served.app.started == served.app.cancelled == ["/wait"]


def test_a_client_that_closes_after_its_response_does_not_cancel_the_app(served):
    async def finish_late(scope, receive, send):
        await served.app.on_ignore(scope, receive, send)
        await served.app.released.wait()

    served.app.on_late = finish_late
    with served.connect(request("/late", b"")) as client:
        client.response()
    wait_until(lambda: served.budget.used == REQUEST_BYTES)
    served.release()
    wait_until(lambda: served.app.returned)


@pytest.mark.parametrize("scheme", ["http"], indirect=True)
def test_each_send_is_one_write_and_the_head_shares_the_first(served, monkeypatch):
    writes, write = [], SocketWriter.write
    monkeypatch.setattr(SocketWriter, "write", lambda *args: writes.append(args[1]) or write(*args))
    served.connect(request("/stream")).response()
    assert [data.split(b"chunked\r\n\r\n")[-1] for data in writes if data] == [
        b"4\r\none \r\n",
        b"4\r\ntwo \r\n",
        b"5\r\nthree\r\n0\r\n\r\n",
    ]


def misbehave(served, messages):
    async def app(scope, receive, send):
        for message in messages:
            if isinstance(message, Exception):
                raise message
            await send(message)

    served.app.on_bad = app
    return served.connect(request("/bad", b""))


def expect_traceback(served):
    wait_until(lambda: served.log.lines)
    logged = served.log.lines.pop()
    assert logged.startswith("Exception in ASGI")
    assert "Traceback" in logged


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [KeyError("secret")],
        [start(), KeyError("secret")],
        [start(), start()],
        [body(b"secret")],
        [start(200, [(b"x", b"y\r\nset-cookie: secret")]), body(b"")],
        [start(200, [(b"x: secret\r\ny", b"z")]), body(b"")],
        [start(200, [(b"content-length", b"3")]), body(b"secret")],
        [start(200, [(b"content-length", b"9")]), body(b"secret")],
    ],
)
@tls_only_in_soak
def test_an_app_that_fails_before_its_head_has_left_gives_a_500(served, messages):
    client = misbehave(served, messages)
    status, headers, content = client.response()
    assert (status, client.rest()) == (500, b"")
    assert "secret" not in f"{headers}{content}"
    expect_traceback(served)


@pytest.mark.parametrize("ending", [[], [KeyError()]])
def test_an_app_that_fails_later_cuts_the_connection(served, ending):
    client = misbehave(served, [start(), body(b"some", more=True), *ending])
    with pytest.raises(h11.RemoteProtocolError, match="incomplete chunked read"):
        client.response()
    expect_traceback(served)


@pytest.mark.parametrize("rounds", [600, pytest.param(15_000, marks=pytest.mark.soak)])
@tls_only_in_soak
def test_random_traffic_leaves_no_charge_and_no_traceback(monkeypatch, scheme, rounds):
    """Damaged, split, pipelined and abandoned requests, with little memory and few descriptors."""
    monkeypatch.setattr(http_server, "descriptor_shares", lambda: DescriptorShares(16, 0, 0))
    pick, clients = random.Random(0), []
    samples = [
        *(request(path, b"x" * 3000) for path in ("/", "/ignore", "/stream", "/wait", "/endless")),
        *(request(path) for path in ("/", "/stream", "/large", "/wait", "http://a:1/b")),
        request("/", b"hello", "Expect: 100-continue", *UPGRADE),
        request("/stream", method="HEAD", version="1.0"),
        CHUNKED + b"2\r\nab\r\n0\r\nX: y\r\n\r\n",
    ]
    budget_bytes = CONNECTION_RESERVE + OUTPUT_RESERVE + 200_000
    timeout = 0.05
    if scheme == "https":  # connections are larger, and slower to open
        budget_bytes, timeout = budget_bytes + 12 * TLS_BYTES, 0.5
    with serving(budget_bytes=budget_bytes, client_timeout=timeout) as served:
        for _ in range(rounds):
            if len(clients) < 20:
                data = bytearray(b"".join(pick.choices(samples, k=pick.randint(1, 4))))
                for _ in range(pick.choice([0, 0, 1, 3])):
                    data[pick.randrange(min(len(data), 150))] = pick.choice(b"\r\n :%0a\xff")
                with contextlib.suppress(ssl.SSLEOFError, ConnectionError):  # it was evicted
                    clients.append((served.connect(receive_buffer=2048), data))
            client, unsent = clients[index := pick.randrange(len(clients))]
            size = pick.choice([1, 30, 3000, 20_000])
            with contextlib.suppress(OSError):
                client.sendall(unsent[:size])
            del unsent[:size]
            served.thread.run(asyncio.sleep(0))
            if pick.random() < 0.25:
                client.close()
                del clients[index]
        assert {400, 429} <= {status for _, status in served.refusals}
        assert len(served.app.cancelled) > rounds / 100 < len(served.app.returned)
