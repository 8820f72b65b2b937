"""The probes, from loading to the end of a drain. A suspended shard holds the requests still."""

import contextlib
import json
import re
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from plimsoll_router.memory import CONNECTION_RESERVE, OUTPUT_RESERVE
from tests.support.server import PATIENCE, ForkedServer, Server, greedy, http_request, wait_until

KEY = {"authorization": "Bearer Sesame"}
READY, ONLY_ALIVE = (True, True), (False, True)
TOKENS = 300
UNFINISHED_REQUEST = http_request("/generate", b"{}")[:-1]
STREAM = greedy([5, 6], TOKENS, stream=True)
RPC = fmaas.SingleGenerationRequest(
    request={"text": "The line"},
    params={"stopping": {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}},
)


def connect(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, options)


def http_probes(url):
    """Readiness and liveness. As the kubelet asks: on a new connection, and without a key."""
    paths = "/health", "/health/live"
    statuses = [httpx.get(url + p, timeout=PATIENCE, trust_env=False).status_code for p in paths]
    assert set(statuses) <= {200, 503}
    return tuple(status == 200 for status in statuses)


def grpc_probes(address):
    with connect(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        *ready, is_alive = (
            check(health_pb2.HealthCheckRequest(service=name)).status
            == health_pb2.HealthCheckResponse.SERVING
            for name in ("", "readiness", "fmaas.GenerationService", "liveness")
        )
    (is_ready,) = set(ready)
    return is_ready, is_alive


def probes(server):
    (result,) = {http_probes(server.url), grpc_probes(server.grpc_address)}
    return result


def open_stream(server, stack):
    stream = server.http.stream("POST", "/v1/completions", json=STREAM, headers=KEY)
    response = stack.enter_context(stream)
    assert response.status_code == 200
    return response


def test_from_a_long_load_to_a_drain_that_cuts_no_stream(tiny_model):
    flags = {"max_batch_total_tokens": 2048, "api_key": "Sesame", "drain_delay": 5}
    server = Server(tiny_model, **flags)

    def shards():
        with contextlib.suppress(psutil.NoSuchProcess):  # the download's process is ending
            return server.children("plimsoll_shard")

    try:
        server.url = server.wait_for_log(r"Listening on (\S+)\. ")[1]
        (shard,) = wait_until(shards)
        shard.suspend()
        while_loading = probes(server), httpx.get(f"{server.url}/metrics", trust_env=False).text
        shard.resume()
    except BaseException:
        server.close()
        raise

    with server, ExitStack() as stack:
        assert while_loading[0] == ONLY_ALIVE
        for name in "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc":
            assert re.search(rf'\nvllm:{name}{{engine="0",model_name="[^"]+"}} 0', while_loading[1])
        assert '\nvllm:cache_config_info{block_size="0",num_gpu_blocks="0"} 0' in while_loading[1]
        assert probes(server) == READY

        shard.suspend()
        stub = GenerationServiceStub(stack.enter_context(connect(server.grpc_address)))
        streams = [open_stream(server, stack) for _ in range(8)]
        rpcs = [stub.GenerateStream(RPC, metadata=[*KEY.items()]) for _ in range(4)]
        assert all(next(rpc).input_token_count for rpc in rpcs)
        wait_until(lambda: server.metric("vllm:num_requests_waiting") > 0, "the router's figures")

        server.process.terminate()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        streams.append(open_stream(server, stack))  # load balancers have not noticed yet
        assert streams[-1].headers["connection"] == "close"

        server.wait_for_log("Accepting no more requests. 13 are in progress")
        assert probes(server) == ONLY_ALIVE
        assert server.metric("plimsoll_ready") == 0
        assert server.http.post("/v1/completions", json=STREAM, headers=KEY).status_code == 503
        with pytest.raises(grpc.RpcError) as refusal:
            next(stub.GenerateStream(RPC, metadata=[*KEY.items()]))
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE

        shard.resume()
        for stream in streams:
            *events, done = (line[6:] for line in stream.iter_lines() if line.startswith("data"))
            assert (len(events), done) == (TOKENS, "[DONE]")
            assert json.loads(events[-1])["choices"][0]["finish_reason"] == "length"
        for rpc in rpcs:
            assert [response.generated_token_count for response in rpc] == list(
                range(1, TOKENS + 1)
            )
        assert (server.process.wait(), server.survivors()) == (0, [])
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "how", [signal.SIGSTOP, pytest.param(signal.SIGKILL, marks=pytest.mark.soak)]
)
def test_liveness_fails_when_a_shard_is_stuck_or_lost(tiny_model, how):
    """The port closes soon after, so this watches where a probe would have to be lucky."""
    with (
        ForkedServer(tiny_model, max_batch_total_tokens=2048, step_timeout=3) as server,
        connect(server.grpc_address) as channel,
    ):
        states = health_pb2.HealthCheckResponse
        request = health_pb2.HealthCheckRequest(service="liveness")
        changes = health_pb2_grpc.HealthStub(channel).Watch(request, timeout=PATIENCE)
        assert next(changes).status == states.SERVING
        (shard,) = server.children("plimsoll_shard")
        shard.send_signal(how)
        assert next(changes).status == states.NOT_SERVING
        assert (server.process.wait(), server.survivors()) == (1, [])


@pytest.fixture(scope="module")
def cramped(tiny_model):
    flags = {"max_concurrent_requests": 2, "payload_limit": 100_000, "max_batch_total_tokens": 2048}
    flags |= {"graceful_termination_timeout": 1, "grpc_health_port": 0, "client_timeout": PATIENCE}
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ForkedServer(tiny_model, inject="quick_keep_alive", **flags) as server:
        yield server


@pytest.mark.parametrize(
    ("count", "data"),
    [
        (3500, b""),
        (500, b"GET /health HTTP/1.1\r\nx: " + b"y" * 30_000),
        (400, b"GET /metrics HTTP/1.1\r\n\r\n"),
        (3500, UNFINISHED_REQUEST),
    ],
    ids=["silent", "long heads", "unread scrapes", "unfinished requests"],
)
def test_probes_and_scrapes_get_through_a_flood_of_connections(cramped, count, data):
    cramped.wait_until_idle()
    with ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            connection.connect(cramped.address)
            with contextlib.suppress(ConnectionError):  # it has been evicted already
                connection.sendall(data)
        assert probes(cramped) == READY
        cramped.http.close()
        cramped.http = httpx.Client(base_url=cramped.url, timeout=PATIENCE, trust_env=False)
        used, limit = (
            cramped.metric("plimsoll_request_memory_bytes", state=state)
            for state in ("used", "limit")
        )
        # Connections without a request may hold half as much as requests may.
        share = used / (limit - CONNECTION_RESERVE - OUTPUT_RESERVE)
        if data is UNFINISHED_REQUEST:
            assert 1.47 < share <= 1.5
        else:
            assert 0.47 < share <= 0.5
            assert cramped.post("/v1/completions", **greedy([5], 1))
    cramped.wait_until_idle()


def test_grpc_probes_get_through_requests_and_connections_that_fill_their_limits(cramped):
    (shard,) = cramped.children("plimsoll_shard")
    health_address = "127.0.0.1:" + cramped.wait_for_log(r"gRPC health on \S+:(\d+)")[1]
    with ExitStack() as stack:
        shard.suspend()
        stack.callback(shard.resume)
        stub = GenerationServiceStub(stack.enter_context(connect(cramped.grpc_address)))
        calls = [stub.GenerateStream(RPC) for _ in range(300)]
        wait_until(lambda: sum(not call.done() for call in calls) == 2)
        assert probes(cramped) == READY
        host, _, port = cramped.grpc_address.rpartition(":")
        for _ in range(300):
            stack.enter_context(socket.create_connection((host, port)))
        assert grpc_probes(health_address) == READY
    cramped.wait_until_idle()


def test_a_waiting_stream_is_kept_alive_and_gets_an_error_at_the_deadline(cramped):
    (shard,) = cramped.children("plimsoll_shard")
    shard.suspend()
    with ExitStack() as stack:
        lines = filter(None, open_stream(cramped, stack).iter_lines())
        assert [next(lines), next(lines)] == [":", ":"]
        stub = GenerationServiceStub(stack.enter_context(connect(cramped.grpc_address)))
        rpc = stub.GenerateStream(RPC)
        next(rpc)
        cramped.process.terminate()
        *_, error, done = lines
        assert ("The server stopped" in error, done) == (True, "data: [DONE]")
        with pytest.raises(grpc.RpcError, match="The server stopped"):
            next(rpc)
    assert (cramped.process.wait(), cramped.survivors()) == (0, [])


@pytest.mark.parametrize("victim", ["plimsoll_shard", "plimsoll_router.engine"])
def test_requests_that_a_dying_server_holds_get_a_status_that_clients_retry(tiny_model, victim):
    chat = {"model": "any", "messages": [{"role": "user", "content": "The line"}], "max_tokens": 9}
    requests = {
        "/v1/completions": ({"prompt": "The line"}, 503),
        "/v1/chat/completions": (chat, 503),
        "/v1/responses": ({"input": "The line", "max_output_tokens": 16}, 503),
        "/v1/messages": (chat, 503),
        "/generate": ({"inputs": "The line"}, 424),
    }
    with (
        ThreadPoolExecutor(len(requests)) as pool,
        ForkedServer(tiny_model, max_batch_total_tokens=2048) as server,
        connect(server.grpc_address) as channel,
    ):
        (shard,) = server.children("plimsoll_shard")
        shard.suspend()
        responses = {
            path: pool.submit(server.http.post, path, json=body)
            for path, (body, _) in requests.items()
        }
        rpc = GenerationServiceStub(channel).Generate.future(
            fmaas.BatchedGenerationRequest(requests=[RPC.request])
        )
        held = "plimsoll_caller_requests_running", "plimsoll_caller_requests_waiting"
        wait_until(lambda: sum(server.metric(name, caller="anonymous") for name in held) == 6)
        server.children(victim)[0].kill()
        for path, (_, status) in requests.items():
            response = responses[path].result()
            assert (response.status_code, "The server stopped" in response.text) == (status, True)
        assert rpc.code() == grpc.StatusCode.UNAVAILABLE
        assert "The server stopped" in rpc.details()
        server.process.wait()
