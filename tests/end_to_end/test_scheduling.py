"""Traffic that deadlocks or crashes other servers, on pools that are as small as they can be."""

import json
import random
import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.oracle import random_prompt
from tests.support.server import (
    ForkedServer,
    greedy,
    http_request,
    scored,
    tokens_and_logprobs,
    wait_until,
)


def send(server, body, path="/v1/completions", receive_buffer=None):
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(server.address)
    connection.sendall(http_request(path, body, version="1.0"))
    return connection


def texts(responses):
    assert {status for status, _ in responses} == {200}
    return [response["choices"][0]["text"] for _, response in responses]


def alone(server, bodies):
    return [server.post("/v1/completions", **body)["choices"][0]["text"] for body in bodies]


@pytest.fixture(scope="module")
def small_pool(tiny_model):
    with ForkedServer(tiny_model, max_batch_total_tokens=2048, client_timeout=5) as server:
        assert server.info["max_batch_total_tokens"] == 2048
        yield server


def test_500_prompts_at_once_all_finish_with_the_text_they_get_alone(small_pool, tiny_server):
    pick = random.Random(0)
    bodies = [
        greedy(random_prompt(pick.randint(1, 300), VOCAB_SIZE, seed), pick.randint(1, 40))
        for seed in range(500)
    ]
    recomputed = small_pool.metric("plimsoll_recomputed_tokens_total")
    assert texts(small_pool.post_all("/v1/completions", bodies)) == alone(tiny_server, bodies)
    recomputed = small_pool.metric("plimsoll_recomputed_tokens_total") - recomputed
    assert recomputed < 0.02 * sum(len(body["prompt"]) + body["max_tokens"] for body in bodies)
    small_pool.wait_until_idle()


@pytest.mark.parametrize("shards", [1, 2])
def test_a_pool_of_one_context_serves_requests_at_the_limit(tiny_model, tiny_server, shards):
    limits = {"max_total_tokens": 1024, "max_batch_total_tokens": 1024}
    with ForkedServer(tiny_model, num_shard=shards, **limits) as server:
        assert server.info["max_batch_total_tokens"] == server.info["max_total_tokens"] == 1024
        lengths = 1023, 1000, 1023, 992, 993, 900
        bodies = [greedy(random_prompt(n, VOCAB_SIZE, i), 1024 - n) for i, n in enumerate(lengths)]
        expected = alone(tiny_server, bodies)
        assert alone(server, bodies) == expected
        assert texts(server.post_all("/v1/completions", 2 * bodies)) == 2 * expected
        server.wait_until_idle()

        refusal = server.http.post("/v1/completions", json=greedy([5] * 1000, 25))
        assert refusal.status_code == 400
        assert "is 1024 tokens (max_total_tokens), but the request needs 1025" in refusal.text


@pytest.mark.parametrize(("shards", "swap_space"), [(1, "0"), (1, "16MiB"), (2, "16MiB")])
def test_a_preempted_request_gives_the_same_tokens_as_an_undisturbed_one(
    tiny_model, shards, swap_space
):
    flags = {"max_batch_total_tokens": 512, "num_shard": shards, "swap_space": swap_space}
    with ForkedServer(tiny_model, **flags) as server:
        # Outputs that end at once make admission keep little headroom.
        brief = greedy([5], 400, stop_token_ids=[9], logit_bias={"9": 100})
        texts(server.post_all("/v1/completions", 100 * [brief]))
        options = {
            "temperature": 1,
            "repetition_penalty": 1.3,
            "min_tokens": 200,
            "ignore_eos": False,
        }
        bodies = [
            scored(random_prompt(45, VOCAB_SIZE, i), 200, seed=i, **options) for i in range(6)
        ]
        crowded = [tokens_and_logprobs(r) for _, r in server.post_all("/v1/completions", bodies)]
        assert (preemptions := server.metric("plimsoll_parkings_total")) > 0
        swapped = server.metric("plimsoll_swapped_out_blocks_total")
        recomputed = server.metric("plimsoll_recomputed_tokens_total")
        assert (swapped > 0, recomputed > 0) == (swap_space != "0", swap_space == "0")

        for body, (tokens, logprobs) in zip(bodies, crowded, strict=True):
            expected = tokens_and_logprobs(server.post("/v1/completions", **body))
            assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-4))
        assert server.metric("plimsoll_parkings_total") == preemptions
        server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_hang_ups_free_everything_whether_queued_or_running(small_pool, stream):
    dropped = small_pool.metric("tgi_request_failure", err="dropped")
    generated = small_pool.metric("plimsoll_generated_tokens_total")
    body = greedy(random_prompt(600, VOCAB_SIZE), 1400, stream=stream, n=16)
    connections = [send(small_pool, body) for _ in range(20)]
    wait_until(lambda: small_pool.metric("tgi_queue_size") > 300)
    assert small_pool.metric("vllm:kv_cache_usage_perc") > 0
    for connection in connections:
        connection.close()
    small_pool.wait_until_idle()
    assert small_pool.metric("tgi_request_failure", err="dropped") == dropped + 20
    assert small_pool.metric("plimsoll_generated_tokens_total") - generated < 16 * 1400


WORDY = greedy([5, 6], 2000, stream=True, logprobs=20)


def test_a_stalled_reader_gives_way_and_then_loses_nothing(tiny_server):
    with send(tiny_server, WORDY, receive_buffer=2048) as stalled:
        wait_until(lambda: tiny_server.metric("plimsoll_parked_requests") == 1)
        assert tiny_server.metric("vllm:kv_cache_usage_perc") == 0
        unary = tiny_server.post("/v1/completions", **WORDY | {"stream": False})
        lines = [line[6:] for line in stalled.makefile("rb") if line.startswith(b"data: {")]
    streamed = "".join(json.loads(line)["choices"][0]["text"] for line in lines)
    assert (len(lines), streamed) == (2000, unary["choices"][0]["text"])


def test_a_stalled_reader_of_plain_text_loses_nothing_of_any_choice(tiny_server):
    body = greedy([5, 6], 2000, n=4, temperature=1, seed=0)
    with closing(HTTPConnection(*tiny_server.address)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.sock.connect(tiny_server.address)
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        wait_until(lambda: tiny_server.metric("plimsoll_parked_requests") == 4)
        *events, end, _ = connection.getresponse().read().split(b"\n\n")
    choices = [json.loads(event[6:])["choices"][0] for event in events]
    for expected in tiny_server.post("/v1/completions", **body)["choices"]:
        pieces = [choice["text"] for choice in choices if choice["index"] == expected["index"]]
        assert (len(pieces), "".join(pieces)) == (2000, expected["text"])
    assert end == b"data: [DONE]"


def test_a_client_that_sends_nonsense_during_its_stream_is_only_dropped(small_pool):
    dropped = small_pool.metric("tgi_request_failure", err="dropped")
    for _ in range(10):
        with socket.create_connection(small_pool.address) as connection:
            connection.sendall(http_request("/v1/completions", greedy([5], 2000, stream=True)))
            with connection.makefile("rb") as response:
                assert b"data: " in response.read(2000)
                connection.sendall(b"\r\n" * 20_000)
                assert b"[DONE]" not in response.read()
    small_pool.wait_until_idle()
    assert small_pool.metric("tgi_request_failure", err="dropped") == dropped + 10


def test_clients_that_never_read_or_never_finish_asking_are_cut_off(small_pool):
    dropped = small_pool.metric("tgi_request_failure", err="dropped")
    stream = send(small_pool, WORDY, receive_buffer=2048)
    unary = send(small_pool, WORDY | {"stream": False}, receive_buffer=2048)
    silent, unfinished = (socket.create_connection(small_pool.address) for _ in range(2))
    unfinished.sendall(http_request("/generate", {"inputs": "x" * 100_000})[:-1])
    wait_until(lambda: small_pool.metric("tgi_request_failure", err="dropped") == dropped + 3)
    small_pool.wait_until_idle()
    assert (silent.recv(1), unfinished.recv(12)) == (b"", b"HTTP/1.1 408")
    for connection in stream, unary, silent, unfinished:
        connection.close()


def test_requests_beyond_the_limit_get_429_and_are_welcome_later(tiny_model):
    with ForkedServer(tiny_model, max_concurrent_requests=3, max_batch_total_tokens=2048) as server:
        holders = [send(server, WORDY | {"n": 4}, receive_buffer=2048) for _ in range(3)]
        # Once all three are paused, every sequence waits, whether or not it has started.
        wait_until(lambda: server.metric("tgi_queue_size") == 3 * 4)
        assert server.metric("plimsoll_parked_requests") >= 3
        for path in "/generate", "/generate_stream":
            refusal = server.http.post(path, json={"inputs": "x"})
            assert (refusal.status_code, refusal.json()["error_type"]) == (429, "overloaded")
        assert server.http.get("/health").status_code == 200
        for holder in holders:
            holder.close()
        server.wait_until_idle()
        assert alone(server, [greedy([5], 3)])
