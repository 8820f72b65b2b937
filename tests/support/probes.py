"""Probes a server as the kubelet does: from another process, on a new connection each time."""

import multiprocessing
import socket
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.server import PATIENCE


@contextmanager
def probing(server):
    """Every probe must pass. Afterwards the dict holds the seconds that each took, by protocol."""
    spawn, seconds = multiprocessing.get_context("spawn"), {}
    probes = {"HTTP": (_probe_http, server.address), "gRPC": (_probe_grpc, server.grpc_address)}
    with spawn.Manager() as manager, ProcessPoolExecutor(len(probes), spawn) as pool:
        has_begun, is_over = manager.Semaphore(0), manager.Event()
        runs = {
            name: pool.submit(_repeat, *each, has_begun, is_over) for name, each in probes.items()
        }
        try:
            assert all(has_begun.acquire(timeout=PATIENCE) for _ in runs)
            yield seconds
        finally:
            is_over.set()
    seconds.update({name: run.result() for name, run in runs.items()})


def _repeat(probe, address, has_begun, is_over):
    has_begun.release()
    seconds = []
    while not is_over.wait(0.05):
        seconds.append(timeit.timeit(lambda: probe(address), number=1))
    return seconds


def _probe_http(address):
    with socket.create_connection(address) as connection:
        connection.sendall(b"GET /health/live HTTP/1.1\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"


def _probe_grpc(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        response = HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="readiness"))
    assert response.status == response.SERVING
