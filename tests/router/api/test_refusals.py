"""Every refusal is counted and logged with its reason. The log quotes nothing of the request."""

import json
import socket

import grpc
import pytest

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from tests.support.server import ForkedServer, greedy, wait_until

KEY, SECRET = {"authorization": "Bearer Sesame"}, "mutiny"
PREFLIGHT = {"origin": "http://a.test", "access-control-request-method": "POST"}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = {"api_key": "Sesame", "json_output": True, "payload_limit": 100_000}
    flags["cors_allow_origin"] = "http://allowed.test"
    with ForkedServer(tiny_model, max_batch_total_tokens=2048, **flags) as server:
        yield server


def refusals(server):
    lines = [json.loads(line) for line in server.log.splitlines(True) if line.endswith("}\n")]
    return [line for line in lines if "reason" in line]


def check(server, reason, send):
    """Returns the line of the log."""
    counted, logged = (
        server.metric("plimsoll_refused_requests_total", reason=reason),
        refusals(server),
    )
    send()
    (line,) = wait_until(lambda: refusals(server)[len(logged) :])
    assert server.metric("plimsoll_refused_requests_total", reason=reason) == counted + 1
    assert line["reason"] == reason
    assert line["error"] in line["message"].replace("\\'", "'")
    assert SECRET not in server.log
    return line


def chat(**message):
    return {"json": {"messages": [{"role": "user", "content": SECRET} | message]}}


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "reason"),
    [
        ("POST", "/generate", {"headers": {"authorization": SECRET}}, 401, "unauthorized"),
        ("GET", "/v1/models", {"headers": {}}, 401, "unauthorized"),
        ("POST", "/", {"headers": KEY | {"origin": "http://a.test"}}, 403, "forbidden_origin"),
        ("OPTIONS", "/", {"headers": PREFLIGHT}, 400, "forbidden_origin"),
        ("GET", f"/v1/nowhere?key={SECRET}", {}, 404, "not_found"),
        ("GET", "/generate", {}, 405, "method_not_allowed"),
        ("POST", "/generate", {"content": SECRET}, 400, "malformed_body"),
        ("POST", "/tokenize", {"content": SECRET * 20_000}, 413, "body_too_large"),
        ("POST", "/", {"headers": KEY | {"content-encoding": "br"}}, 415, "encoded_body"),
        ("POST", "/v1/completions", {"json": greedy(SECRET, 0)}, 400, "invalid_request"),
        ("POST", "/v1/completions", {"json": greedy(SECRET, 2048)}, 400, "context_length_exceeded"),
        ("POST", "/generate", {"json": {"inputs": SECRET * 9000}}, 422, "context_length_exceeded"),
        ("POST", "/v1/chat/completions", chat(role="narrator"), 400, "chat_template"),
        ("POST", "/v1/chat/completions", chat(content=[{"type": SECRET}]), 400, "invalid_request"),
        (
            "POST",
            "/v1/completions",
            {"json": {"prompt": "x", "guided_grammar": f"start: {SECRET}"}},
            400,
            "invalid_request",
        ),
        (
            "POST",
            "/v1/completions",
            {"json": {"prompt": "x", "logit_bias": {SECRET: 1}}},
            400,
            "invalid_request",
        ),
        (
            "POST",
            "/v1/completions",
            {"json": {"prompt": "x", "structured_outputs": {SECRET: 1}}},
            400,
            "invalid_request",
        ),
    ],
    ids=range(17),
)
def test_over_http(server, method, path, options, status, reason):
    def send():
        assert server.http.request(method, path, **{"headers": KEY} | options).status_code == status

    assert check(server, reason, send)["route"] == path.partition("?")[0]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (SECRET.encode() + b"\r\n\r\n", "malformed_http"),
        (b"GET / HTTP/1.1\r\nx: " + SECRET.encode() * 9000, "headers_too_large"),
    ],
    ids=range(2),
)
def test_before_a_request_is_whole(server, data, reason):
    def send():
        with socket.create_connection(server.address) as connection:
            connection.sendall(data)
            connection.recv(1)

    check(server, reason, send)


def test_a_path_cannot_forge_a_line(server):
    line = check(server, "not_found", lambda: server.http.get("/a%0Ab%1B%FF", headers=KEY))
    assert line["message"].startswith("/a%0Ab%1B%EF%BF%BD: ")


@pytest.mark.parametrize(("key", "reason"), [({}, "unauthorized"), (KEY, "invalid_request")])
def test_over_grpc(server, key, reason):
    def send():
        with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
            request = fmaas.BatchedGenerationRequest(requests=[{"text": ""}])
            with pytest.raises(grpc.RpcError):
                GenerationServiceStub(channel).Generate(request, metadata=[*key.items()])

    line = check(server, reason, send)
    assert line["route"] == "/fmaas.GenerationService/Generate"
    assert ("`text` cannot be empty" in line["error"]) == bool(key)
