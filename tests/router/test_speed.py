"""What the router costs. These print their figures (`pytest -s`), and assert only on the replies.

The figures mean something only on a quiet machine.
"""

import ctypes
import gc
import json
import multiprocessing
import random
import re
import select
import shutil
import socket
import time
import timeit
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2_grpc import HealthStub
from tokenizers import Tokenizer

from tests.support.checkpoints import save_tiny_llama
from tests.support.injected.paced_shard import open_notes, recite
from tests.support.server import PATIENCE, ROOT, Server, greedy, http_request

pytestmark = pytest.mark.soak

STREAMS, CALLS = 256, 1280
USAGE = {"include_usage": True}
PROSE = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))


@pytest.fixture(scope="module")
def paced(real_model, tmp_path_factory):
    """A real server with a real tokenizer, whose shard only waits."""
    folder = tmp_path_factory.mktemp("paced")
    shape = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny_llama(folder, vocab_size=49152, max_position_embeddings=1024, **shape)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(real_model / name, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = np.array(tokenizer.encode(PROSE).ids)
    np.save(folder / "text.npy", text)
    notes = open_notes(folder, "w+")
    flags = {"max_batch_size": STREAMS, "max_batch_total_tokens": STREAMS * 1024}
    with Server(folder, inject="paced_shard", env={"PACED_SHARD": folder}, **flags) as server:
        yield server, tokenizer, text, *notes


def cpu_clock(server):
    """Reads the router's processor time, to the nanosecond."""
    (router,) = server.children("plimsoll_router")
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(router.pid, ctypes.byref(clock)) == 0
    return lambda: time.clock_gettime(clock.value)


@contextmanager
def without_collections():
    """One over all of pytest's objects would be taken for the server's delay."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@without_collections()
def read_streams(address, requests):
    """Keep STREAMS going. It shares the cores, so it only notes what comes and when."""
    unsent, reads, live = iter(enumerate(requests)), [[] for _ in requests], {}
    poller = select.epoll()

    def send_next(connection):
        index, request = next(unsent, (None, None))
        if request is None:
            del live[connection.fileno()]
            connection.close()
        else:
            live[connection.fileno()] = connection, reads[index]
            connection.sendall(request)

    for _ in range(STREAMS):
        connection = socket.create_connection(address)
        poller.register(connection, select.EPOLLIN)
        send_next(connection)
    while live:
        ready = poller.poll(PATIENCE)
        assert ready
        for descriptor, _ in ready:
            connection, noted = live[descriptor]
            data = connection.recv(65536)
            assert data
            noted.append((time.monotonic(), data))
            if data.endswith(b"\r\n0\r\n\r\n") or data == b"0\r\n\r\n":
                send_next(connection)
        time.sleep(0.0005)  # or it would be woken for each write
    poller.close()
    return reads


def events_and_times(noted):
    whole = b"".join(data for _, data in noted)
    ends = np.cumsum([len(data) for _, data in noted])
    event_ends = [match.end() for match in re.finditer(b"\n\n", whole)][:-1]  # but for [DONE]
    times = np.array([at for at, _ in noted])[np.searchsorted(ends, event_ends)]
    # A chunk may end inside an event.
    events = re.findall(rb"data: (\{.*)\n\n", re.sub(rb"\r\n[0-9a-f]+\r\n", b"", whole))
    assert len(events) == len(times)
    return list(map(json.loads, events)), times


def test_256_streams_from_a_shard_that_answers_in_5_ms(paced):
    server, tokenizer, text, steps, firsts = paced
    generator = random.Random(0)
    bodies = []
    for seed in range(CALLS):
        start = generator.randrange(len(PROSE) - 300)
        prompt, count = PROSE[start : start + 300], generator.randint(128, 384)
        bodies.append(greedy(prompt, count, stream=True, seed=seed, stream_options=USAGE))
    cpu_seconds = cpu_clock(server)
    before = cpu_seconds()
    reads = read_streams(server.address, [http_request("/v1/completions", b) for b in bodies])
    spent = cpu_seconds() - before

    delays = []
    for seed, (body, noted) in enumerate(zip(bodies, reads, strict=True)):
        (*events, last), times = events_and_times(noted)
        places = np.arange(body["max_tokens"])
        expected = recite(text, seed, last["usage"]["prompt_tokens"] + places)
        assert len(events) == len(expected)
        assert "".join(e["choices"][0]["text"] for e in events) == tokenizer.decode(expected)
        delays.append(times[:-1] - steps[firsts[seed] + places, 1])
    assert server.metric("plimsoll_parkings_total") == 0  # so each step gave each stream a token

    delays = 1000 * np.concatenate(delays)
    began, ended, tokens = steps[firsts[STREAMS - 1] : firsts[CALLS - 1]].T
    seconds = ended[-1] - began[0]
    print(
        f"\nshard {(ended - began).sum() / seconds:.1%} busy, {tokens.mean():.0f} tokens a step, "
        f"{tokens.sum() / seconds:,.0f} a second\n"
        f"delivered in {np.median(delays):.1f} ms, {np.percentile(delays, 99):.1f} at p99, "
        f"{len(delays) / sum(map(len, reads)):.1f} tokens a read\n"
        f"router: {1e6 * spent / len(delays):.1f} us of processor time a token"
    )


def test_a_scrape_every_50_ms(paced):
    server, cpu_seconds = paced[0], cpu_clock(paced[0])
    paths = {
        "a scrape after a call, which changes most histograms": "/metrics",
        "a scrape after another": "/metrics",
        "for comparison, a probe": "/health",
    }
    costs = {what: [] for what in paths}
    for _ in range(50):
        server.post("/v1/completions", **greedy("The line", 2, seed=CALLS))
        time.sleep(0.05)
        for what, path in paths.items():
            before = cpu_seconds()
            assert server.http.get(path).status_code == 200
            time.sleep(0.002)
            costs[what].append(1000 * (cpu_seconds() - before))
            time.sleep(0.048)
    for what, each in costs.items():
        print(f"\n{what}: {np.median(each):.2f} ms of processor time, least {min(each):.2f}")


def ask_http(address):
    with socket.create_connection(address) as connection:
        connection.sendall(b"GET /health/live HTTP/1.1\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"


def ask_grpc(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="readiness"))
    assert reply.status == reply.SERVING


def slowest_answer(ask, address, has_begun, is_over):
    """As the kubelet does, it asks from a process of its own, on a new connection each time."""
    has_begun.release()
    slowest = 0
    while not is_over.wait(0.05):
        slowest = max(slowest, timeit.timeit(lambda: ask(address), number=1))
    return slowest


def test_probes_while_streams_run_and_long_replies_overload_the_router(paced):
    server, spawn = paced[0], multiprocessing.get_context("spawn")
    body = greedy("x", 300, stream=True, seed=CALLS)
    streams = [http_request("/v1/completions", body)] * 2 * STREAMS
    long = {"tokens": list(range(100, 20_000))}
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as askers:
        has_begun, is_over = manager.Semaphore(0), manager.Event()
        http = askers.submit(slowest_answer, ask_http, server.address, has_begun, is_over)
        rpc = askers.submit(slowest_answer, ask_grpc, server.grpc_address, has_begun, is_over)
        try:
            assert all(has_begun.acquire(timeout=PATIENCE) for _ in (http, rpc))
            with ThreadPoolExecutor(2) as pool:
                reading = pool.submit(read_streams, server.address, streams)
                lookups = pool.submit(server.post_all, "/detokenize", [long] * 200)
        finally:
            is_over.set()
    assert all(b"[DONE]" in b"".join(data for _, data in noted) for noted in reading.result())
    assert {status for status, _ in lookups.result()} <= {200, 429}
    print(f"\nslowest probe: HTTP {http.result():.3f} s, gRPC {rpc.result():.3f} s")
