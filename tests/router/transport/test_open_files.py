"""A real server whose hard limit on open files is 1,024."""

import contextlib
import resource
import socket
from collections import Counter

import grpc
import httpx
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from plimsoll_router.frontend.transport.descriptors import descriptor_shares
from tests.support.server import PATIENCE, ForkedServer, greedy, http_request, wait_until

LIMIT = 1024


def connect(port):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"127.0.0.1:{port}", options)


def passes_health_check(channel):
    check = health_pb2_grpc.HealthStub(channel).Check.future(health_pb2.HealthCheckRequest())
    return check.code() == grpc.StatusCode.OK


def passes_grpc_probe(port):
    with connect(port) as channel:
        return passes_health_check(channel)


def passes_http_probes(server):
    urls = [server.url + path for path in ("/health", "/health/live", "/metrics")]
    return all(httpx.get(url, timeout=PATIENCE, trust_env=False).status_code == 200 for url in urls)


def test_the_shares_leave_files_for_the_process_at_any_limit(monkeypatch):
    for limit in 128, 256, LIMIT, 2**20:
        monkeypatch.setattr(resource, "getrlimit", lambda _, limit=limit: (limit, limit))
        shares = descriptor_shares()
        assert min(shares.http, shares.grpc, shares.grpc_probes) >= 4
        assert shares.http + shares.grpc + 2 * shares.grpc_probes <= limit - 64


def test_probes_get_through_every_kind_of_connection_at_once(tiny_model):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    flags = {"max_batch_total_tokens": 2048, "grpc_health_port": 0, "client_timeout": PATIENCE}
    with (
        ForkedServer(tiny_model, inject="few_files", **flags) as server,
        contextlib.ExitStack() as stack,
    ):
        grpc_port = int(server.grpc_address.rpartition(":")[2])
        health_port = int(server.wait_for_log(r"gRPC health on \S+:(\d+)")[1])
        (front_end,) = [
            child
            for child in server.children()
            if any(each.laddr[1] == grpc_port for each in child.net_connections("tcp"))
        ]
        assert front_end.rlimit(psutil.RLIMIT_NOFILE) == (LIMIT, LIMIT)

        def open_sockets(port, count, data=b""):
            for _ in range(count):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                with contextlib.suppress(ConnectionError):  # it has been turned away already
                    connection.sendall(data)
                yield connection

        for _ in range(969):
            passes_health_check(stack.enter_context(connect(grpc_port)))
        assert passes_http_probes(server)
        assert passes_grpc_probe(health_port)

        request = http_request("/v1/completions", greedy([5], 1))
        unfinished = list(open_sockets(server.address[1], LIMIT, request[:-1]))
        for port in grpc_port, health_port, server.address[1]:
            list(open_sockets(port, LIMIT))
            assert passes_http_probes(server)
            assert LIMIT / 2 < front_end.num_fds() < LIMIT - 32

        # The requests that were let in have lost nothing.
        statuses = Counter(map(finish, unfinished))
        assert statuses[b"HTTP/1.1 200"] > LIMIT / 3
        assert set(statuses) <= {b"HTTP/1.1 200", b"HTTP/1.1 429", None}
        # With every one of those connections still held by its client:
        wait_until(lambda: passes_grpc_probe(grpc_port) and passes_grpc_probe(health_port))
        assert "Too many open files" not in server.log


def finish(connection):
    with contextlib.suppress(ConnectionError):
        connection.sendall(b"}")
        return connection.recv(12) or None
