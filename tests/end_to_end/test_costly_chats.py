"""Bodies that are costly to parse or to render, on real servers."""

import json
import re
from pathlib import Path

import grpc
import pytest

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from plimsoll_proto.sizes import KIB, MIB
from tests.support.checkpoints import CHAT_TEMPLATE, edit_json, save_tiny_llama
from tests.support.server import ForkedServer, Server

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "Ahoy"}
# memory.py's factor, for the default payload limit.
WORKSPACE_BYTES = 32 * 2_000_000


def calling(count, content="", **function):
    calls = [{"function": {"name": "f", **function}}] * count
    return [USER, {"role": "assistant", "content": content, "tool_calls": calls}]


def arrays(count):
    return '{"enum":[' + ",".join(["[[[[[[[[[[]]]]]]]]]]"] * (count // 10)) + "]}"


def post_and_measure(server, path, body):
    """The response, and how far the front end's resident memory rose for it."""
    (frontend,) = server.children("plimsoll_router.frontend")
    folder = Path(f"/proc/{frontend.pid}")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1]) * KIB

    content = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    (folder / "clear_refs").write_text("5")
    before = peak()
    response = server.http.post(path, content=content)
    return response, peak() - before


def test_arrays_in_the_arguments_of_30_past_calls_are_refused_in_little_memory(tiny_server):
    body = {"messages": calling(30, arguments=arrays(30_000))}
    response, rise = post_and_measure(tiny_server, CHAT, body)
    assert response.status_code == 400
    assert "too many JSON values. The limit is 32768 arrays" in response.text
    assert rise < 16 * MIB


def test_16_000_past_calls_after_a_long_text_stay_within_the_workspace(tiny_model):
    body = {"messages": calling(16_000, "🚢" + "word " * 230_000)}
    # On a shared server, the heap that earlier requests have freed would hide most of the rise.
    with Server(tiny_model, max_batch_total_tokens=2048) as server:
        response, rise = post_and_measure(server, CHAT, body)
    assert (response.status_code, "context_length_exceeded" in response.text) == (400, True)
    assert 8 * MIB < rise < WORKSPACE_BYTES


def test_the_instances_of_vertex_share_one_limit(tiny_server):
    instance = {"inputs": "x", "parameters": {"grammar": {"type": "json", "value": arrays(20_000)}}}
    response = tiny_server.http.post("/vertex", json={"instances": [instance] * 2})
    assert (response.status_code, "too many JSON values" in response.text) == (422, True)


def test_the_limit_holds_for_a_schema_over_grpc(tiny_server):
    parameters = {"decoding": {"json_schema": arrays(40_000)}}
    request = fmaas.BatchedGenerationRequest(requests=[{"text": "x"}], params=parameters)
    with (
        grpc.insecure_channel(tiny_server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError, match="The limit is 32768 arrays"),
    ):
        GenerationServiceStub(channel).Generate(request)


def test_a_small_body_may_have_as_many_arrays_as_a_large_one(tiny_server):
    body = {"messages": [USER], "max_tokens": 1, "unknown": json.loads(arrays(25_000))}
    assert len(json.dumps(body)) < 64 * KIB
    assert tiny_server.post(CHAT, **body)["usage"]["completion_tokens"] == 1


def test_a_quadratic_template_renders_long_chats_and_refuses_absurd_ones(tmp_path):
    save_tiny_llama(tmp_path)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    scan = "{% for _ in messages %}{{ '' if messages | select }}{% endfor %}"
    edit_json(tmp_path / "tokenizer_config.json", chat_template=scan + CHAT_TEMPLATE)
    with ForkedServer(tmp_path, max_batch_total_tokens=2048) as server:
        assert server.post("/tokenize", messages=[USER] * 1200)["count"] > 1200
        response = server.http.post("/tokenize", json={"messages": [USER] * 2100})
        assert response.status_code == 400
        assert "chat template more than 4000000 steps" in response.text
