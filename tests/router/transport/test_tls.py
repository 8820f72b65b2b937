"""What TLS adds to the HTTP transport. The tests of the protocol and its limits run over it too."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import socket
import ssl
from itertools import groupby

import pytest
import trustme

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import KIB, MIB
from plimsoll_router.frontend.requests.byte_budget import Charge
from plimsoll_router.frontend.transport import http_connection, tls_connection, tls_files
from plimsoll_router.frontend.transport.tls import TlsSession
from plimsoll_router.memory import CONNECTION_RESERVE, OUTPUT_RESERVE, TLS_BYTES
from tests.router.transport.harness import TlsClient, config_with, request, serving
from tests.support.certificates import authority, client_context, tls_flags
from tests.support.server import wait_until

VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]
# The start of a hello that announces the greatest length that OpenSSL takes.
ENDLESS_HELLO = b"\x16\x03\x01\x00\x08\x01" + (131_396).to_bytes(3) + b"\x03\x03\x00\x00"


@pytest.fixture
def flags(tmp_path):
    return tls_flags(tmp_path, client_authority=authority())


def hello():
    with TlsClient(client_context()) as client, contextlib.suppress(ssl.SSLWantReadError):
        client.tls.do_handshake()
    return client.outgoing.read()


@pytest.mark.parametrize("version", VERSIONS)
def test_a_verified_certificate_names_the_caller(flags, monkeypatch, version):
    requests, make = [], http_connection.HttpRequest
    monkeypatch.setattr(
        http_connection, "HttpRequest", lambda *args: requests.append(make(*args)) or requests[-1]
    )
    ours, foreign = (issuer.issue_cert("team.example") for issuer in (authority(), trustme.CA()))
    with serving(**flags) as served:
        for identity in None, ours:
            client = served.connect(request("/"), context=client_context(identity, version))
            assert client.echoed()["scheme"] == "https"
        with pytest.raises(ssl.SSLError, match="UNKNOWN_CA"):
            served.connect(request("/"), context=client_context(foreign, version)).response()
    assert [each.client.caller for each in requests] == [None, "team.example"]


def test_failed_handshakes_are_told_why_and_not_logged(flags, caplog):
    caplog.set_level(logging.INFO)
    with serving(**flags) as served:
        plain = served.connect(request("/", bytes(MIB)), context=False)
        status, _, content = plain.response()
        assert (status, b"https://" in content, plain.rest()) == (400, True, b"")
        alert = served.connect(b"\x16\x03\x01\x00\x04nope", context=False).rest()
        assert alert.startswith(b"\x15\x03")
        too_long = ENDLESS_HELLO + (b"\x16\x03\x01\x40\x00" + bytes(16 * KIB)) * 2
        assert served.connect(too_long, context=False).rest() == b""
        with pytest.raises(ssl.SSLCertVerificationError):
            served.connect(context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        damaged = served.connect(request("/wait", b""))
        assert damaged.recv(1)
        socket.socket.sendall(damaged, damaged.encrypt(b"GET")[:-4] + b"oops")
        wait_until(lambda: served.app.cancelled)
        assert (served.refusals, caplog.messages) == ([], [])


def test_a_handshake_may_arrive_in_any_pieces(flags):
    with serving(**flags) as served:
        client = served.connect()
        for byte in client.encrypt(request("/", b"abc")):
            socket.socket.sendall(client, bytes([byte]))
            served.thread.run(asyncio.sleep(0))
        assert client.echoed()["body"] == "abc"


def test_a_stalled_handshake_has_the_client_timeout(flags):
    with serving(client_timeout=0.3, **flags) as served:
        for data in b"", hello()[:20], hello():
            served.connect(data, context=False)
        wait_until(lambda: served.budget.used > 2 * TLS_BYTES)
        wait_until(lambda: served.budget.used == 0)


@pytest.mark.parametrize("make_data", [hello, lambda: ENDLESS_HELLO], ids=["whole", "endless"])
def test_probes_get_through_stalled_handshakes_that_fill_the_budget(flags, make_data):
    budget_bytes, data = CONNECTION_RESERVE + OUTPUT_RESERVE + MIB, make_data()
    with serving(None, budget_bytes, **flags) as served, Charge(served.budget, True) as outputs:
        stream = served.connect(request("/wait", b""))
        assert stream.recv(1, socket.MSG_PEEK)
        outputs.add(served.budget.free - CONNECTION_RESERVE)
        for _ in range(300):
            served.connect(data, context=False)
        assert served.connect(request("/")).echoed()
        assert ("", 429) in served.refusals
        served.release()
        assert stream.response()[2] == b"done"


def test_a_burst_of_handshakes_takes_turns_with_other_work(flags, monkeypatch):
    monkeypatch.setattr(tls_connection, "HANDSHAKE_SECONDS_PER_TURN", 1e-9)
    steps, shake_hands = [], TlsSession.shake_hands
    monkeypatch.setattr(TlsSession, "shake_hands", lambda *a: steps.append(1) or shake_hands(*a))
    with serving(**flags) as served:
        clients, data = [served.connect(context=False) for _ in range(50)], hello()
        assert served.connect(request("/")).echoed()

        async def burst():
            steps.clear()
            for client in clients:
                client.sendall(data)
            while sum(steps) < len(clients):
                steps.append(0)
                await asyncio.sleep(0)

        served.thread.run(burst())
        assert all(client.recv(1) == b"\x16" for client in clients)
    assert max(sum(turn) for _, turn in groupby(steps)) <= 2


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated():
    """By malloc, which tracemalloc does not see OpenSSL call."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


def stall_after(data):
    return lambda served: served.connect(data(), context=False).recv(0)


def stall_in_a_record(context):
    def run(served):
        client = served.connect(request("/stream") + request("/", bytes(90_000)), context=context)
        client.response(), client.response()
        socket.socket.sendall(client, client.encrypt(bytes(16 * KIB))[:-1])

    return run


def with_extra_certificates(version):
    identity = authority().issue_cert("team.example", *(f"{n}.x" for n in range(1500)))
    identity.private_key_and_cert_chain_pem = trustme.Blob(
        identity.private_key_and_cert_chain_pem.bytes() + authority().cert_pem.bytes() * 20
    )
    return stall_in_a_record(client_context(identity, version))


HOLDERS = {
    "hello": lambda _: stall_after(hello),
    "endless hello": lambda _: stall_after(lambda: ENDLESS_HELLO),
    "half a record": lambda version: stall_in_a_record(client_context(None, version)),
    "certificate": lambda version: stall_in_a_record(
        client_context(authority().issue_cert("team.example"), version)
    ),
    "many certificates": with_extra_certificates,
}


@pytest.mark.parametrize(
    "version", [pytest.param(VERSIONS[0], marks=pytest.mark.soak), VERSIONS[1]]
)
@pytest.mark.parametrize("holder", HOLDERS)
def test_openssl_holds_no_more_than_is_charged_and_nothing_once_closed(flags, holder, version):
    connect, count = HOLDERS[holder](version), 20

    def settle():
        served.connect(request("/", None, "Connection: close")).rest()
        served.sockets.pop().close()
        for client in served.sockets:
            vars(client).clear()  # the clients' own OpenSSL
        return allocated()

    with serving(budget_bytes=256 * MIB, **flags) as served, contextlib.ExitStack() as stack:
        connect(served)
        served.sockets.pop().close()
        gc.disable()
        stack.callback(gc.enable)
        before = settle()
        for _ in range(count):
            connect(served)
        held = settle() - before
        assert count * 16 * KIB < held <= served.budget.used
        while served.sockets:
            served.sockets.pop().close()
        wait_until(lambda: served.budget.used == 0)
        assert settle() - before < held / 4


def test_closed_sessions_do_not_stay_in_openssls_cache(flags):
    context = client_context(version=ssl.TLSVersion.TLSv1_2)
    context.options |= ssl.OP_NO_TICKET
    with serving(**flags) as served:
        for _ in range(3):
            assert served.connect(request("/", version="1.0"), context=context).rest()
    assert served.server._handshakes.files.current().context.session_stats()["number"] == 0


def test_a_response_that_ends_with_its_connection_ends_with_close_notify(flags):
    with serving(**flags) as served:
        raw = served.connect(context=False)
        with client_context().wrap_socket(
            raw, server_hostname="localhost", suppress_ragged_eofs=False
        ) as client:
            client.sendall(request("/stream", version="1.0"))
            with client.makefile("rb") as file:
                assert file.read().endswith(b"one two three")


def test_renewed_files_are_used_and_a_bad_pair_is_not(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tls_files, "CHECK_SECONDS", 0)
    flags = tls_flags(tmp_path)

    def serial_number():
        return served.connect().tls.getpeercert()["serialNumber"]

    with serving(**flags) as served:
        open_one, first, old_key = served.connect(), serial_number(), flags["tls_key_path"]
        old_key = old_key.read_bytes()
        tls_flags(tmp_path)
        assert (second := serial_number()) != first
        flags["tls_key_path"].write_bytes(old_key)
        assert serial_number() == serial_number() == second
        (warning,) = (each.message for each in caplog.records if each.levelname == "WARNING")
        assert "KEY_VALUES_MISMATCH" in warning
        with pytest.raises(StartError, match="KEY_VALUES_MISMATCH"):
            tls_files.TlsFiles(config_with(**flags).tls, "HTTP")
        flags["tls_key_path"].unlink()
        assert serial_number() == second
        tls_flags(tmp_path)
        assert serial_number() not in (first, second)
        open_one.sendall(request("/"))
        assert open_one.echoed()
