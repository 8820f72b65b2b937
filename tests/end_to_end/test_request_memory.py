"""The memory for requests on real servers: what it accepts, pauses and refuses."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from plimsoll_proto.sizes import MIB
from plimsoll_router.memory import CONNECTION_RESERVE
from tests.support.checkpoints import save_tiny_llama
from tests.support.server import ForkedServer, greedy, http_request, wait_until

USED = "plimsoll_request_memory_bytes"


def send(stack, server, path, body):
    connection = stack.enter_context(socket.create_connection(server.address))
    connection.sendall(http_request(path, body, version="1.0"))
    return connection


def suspend(stack, server, module):
    (process,) = server.children(module)
    process.suspend()
    stack.callback(process.resume)
    return process


def test_300_chats_with_no_limit_are_accepted_at_a_context_of_262_144(tmp_path):
    shape = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny_llama(tmp_path, max_position_embeddings=262_144, num_hidden_layers=1, **shape)
    flags = {"max_batch_total_tokens": 262_144, "max_batch_prefill_tokens": 8}
    with (
        ForkedServer(tmp_path, disable_grammar_support=True, **flags) as server,
        ExitStack() as stack,
    ):
        assert server.info["max_total_tokens"] == 262_144
        suspend(stack, server, "plimsoll_shard")
        chat = {"messages": [{"role": "user", "content": "Ahoy"}], "stream": True}
        connections = [send(stack, server, "/v1/chat/completions", chat) for _ in range(300)]
        assert {connection.recv(12)[9:] for connection in connections} == {b"200"}
        assert server.metric(USED, state="used") < 300 * 100_000


def test_when_outputs_fill_the_budget_requests_pause_and_all_finish(tiny_model):
    """Together they come to more than the whole budget."""
    flags = {"max_concurrent_requests": 16, "payload_limit": 10_000, "max_top_n_tokens": 400}
    body = greedy([5, 6], 500, logprobs=400, n=2, stream=False)
    with ForkedServer(tiny_model, max_batch_total_tokens=32_768, **flags) as server:
        limit, peak = server.metric(USED, state="limit"), 0
        assert limit < 16 * 2 * 500 * 400 * 8
        with ExitStack() as stack:
            shard = suspend(stack, server, "plimsoll_shard")
            connections = [send(stack, server, "/v1/completions", body) for _ in range(16)]
            wait_until(
                lambda: (
                    server.metric("tgi_queue_size") + server.metric("tgi_batch_current_size") == 32
                )
            )
            shard.resume()
            wait_until(lambda: server.metric("plimsoll_paused_requests") == 15)
            assert server.http.get("/health").status_code == 200
            # Each that has finished is dropped unread, since writing 400 alternatives is slow.
            while connections:
                peak = max(peak, server.metric(USED, state="used"))
                for connection in select.select(connections, [], [], 0.02)[0]:
                    assert connection.recv(12)[9:] == b"200"
                    connections.remove(connection)
                    connection.close()
        server.wait_until_idle()
        assert server.metric("plimsoll_generated_tokens_total") == 16 * 2 * 500
        assert limit / 2 < peak <= limit


@pytest.mark.parametrize("is_streamed", [False, True])
def test_unread_grpc_responses_that_echo_long_prompts_stay_within_the_budget(
    tiny_model, is_streamed
):
    """All of them are ready to be built at once, and together they are larger than the budget."""
    text, count = "é" * 120_000, 100
    params = {
        "truncate_input_tokens": 8,
        "stopping": {"max_new_tokens": 1},
        "response": {"input_text": True, "input_tokens": True, "token_logprobs": True},
    }
    message = fmaas.BatchedGenerationRequest(requests=[{"text": text}], params=params)
    if is_streamed:
        message = fmaas.SingleGenerationRequest(request={"text": text}, params=params)
    flags = {"max_concurrent_requests": 256, "payload_limit": 250_000, "max_total_tokens": 64}
    with ForkedServer(tiny_model, **flags) as server, ExitStack() as stack:
        limit = server.metric(USED, state="limit")
        assert limit < 3 * count * len(text.encode())
        shard = suspend(stack, server, "plimsoll_shard")
        # Without its probes, gRPC keeps a small window, so an unread response stays unsent.
        channel = grpc.insecure_channel(server.grpc_address, [("grpc.http2.bdp_probe", 0)])
        path = "/fmaas.GenerationService/" + ("GenerateStream" if is_streamed else "Generate")
        method = stack.enter_context(channel).unary_stream(path)
        calls = [method(message.SerializeToString()) for _ in range(count)]
        held = "plimsoll_caller_requests_running", "plimsoll_caller_requests_waiting"
        wait_until(lambda: sum(server.metric(name, caller="anonymous") for name in held) == count)
        shard.resume()
        wait_until(lambda: server.metric("plimsoll_generated_tokens_total") > 0)
        wait_until(lambda: server.metric("plimsoll_paused_requests") > 0)
        for _ in range(20):
            assert server.metric(USED, state="used") < limit - CONNECTION_RESERVE + MIB
        with ThreadPoolExecutor(count) as readers:
            firsts = [messages[0] for messages in readers.map(list, calls)]
        for first in firsts:
            if not is_streamed:
                (response,) = fmaas.BatchedGenerationResponse.FromString(first).responses
            else:
                response = fmaas.GenerationResponse.FromString(first)
            assert (response.text.startswith(text), response.input_token_count) == (True, 8)


def test_large_bodies_whose_clients_hung_up_are_not_tokenized(tiny_server):
    def dropped():
        return tiny_server.log.count("/tokenize: dropped")

    before, body = dropped(), json.dumps({"inputs": "1" * 1_900_000}).encode()
    with ExitStack() as stack:
        for _ in range(6):
            send(stack, tiny_server, "/tokenize", body)
        wait_until(lambda: tiny_server.metric(USED, state="used") > 5 * len(body))
    assert tiny_server.post("/tokenize", prompt=" " * 300_000)["count"]
    wait_until(lambda: dropped() == before + 6)
    tiny_server.wait_until_idle()


def test_a_grpc_batch_that_can_never_fit_is_refused_before_any_step(tiny_server):
    def steps():
        return tiny_server.metric("tgi_batch_inference_count", method="prefill")

    def request(prompts):
        response = {"generated_tokens": True, "token_logprobs": True, "top_n_tokens": 20}
        parameters = {
            "stopping": {"max_new_tokens": 200, "min_new_tokens": 200},
            "response": response,
        }
        return fmaas.BatchedGenerationRequest(requests=[{"text": "x"}] * prompts, params=parameters)

    with grpc.insecure_channel(
        tiny_server.grpc_address, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        before, generate = steps(), GenerationServiceStub(channel).Generate
        with pytest.raises(grpc.RpcError, match=r"could take .* \(max_call_bytes\)") as refusal:
            generate(request(512))
        assert (refusal.value.code(), steps()) == (grpc.StatusCode.INVALID_ARGUMENT, before)
        responses = generate(request(3)).responses
    assert [(r.generated_token_count, len(r.tokens)) for r in responses] == [(200, 200)] * 3
    assert {len(token.top_tokens) for token in responses[2].tokens} == {20}
    tiny_server.wait_until_idle()


def test_a_stop_string_gives_the_same_response_however_far_the_router_has_run_ahead(tiny_model):
    with ForkedServer(tiny_model, max_batch_total_tokens=2048) as server, ExitStack() as stack:
        body = greedy([5, 6], 300, logprobs=1)
        text = server.post("/v1/completions", **body)["choices"][0]["text"]
        body["stop"] = next(
            text[at : at + 2] for at in range(20, 99) if text[at : at + 2].isascii()
        )
        expected = server.post("/v1/completions", **body)
        server.wait_until_idle()
        steps = server.metric("tgi_batch_inference_count", method="decode")
        generated = server.metric("plimsoll_generated_tokens_total")

        shard = suspend(stack, server, "plimsoll_shard")
        connection = send(stack, server, "/v1/completions", body)
        wait_until(lambda: server.metric("vllm:num_requests_running"))
        frontend = suspend(stack, server, "plimsoll_router.frontend")
        (router,) = server.children("plimsoll_router.engine")
        writes = router.io_counters().write_count
        shard.resume()
        wait_until(lambda: router.io_counters().write_count > writes + 200)
        frontend.resume()
        late = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])

        tokens = expected["usage"]["completion_tokens"]
        assert server.metric("tgi_batch_inference_count", method="decode") - steps > tokens + 10
        assert (late["choices"], late["usage"]) == (expected["choices"], expected["usage"])
        assert server.metric("plimsoll_generated_tokens_total") == generated + tokens
