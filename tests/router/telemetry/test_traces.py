"""Traces, as a receiver built on the OTLP protos gets them, and the log's lines for calls."""

import gc
import json
import logging
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.sdk.trace import ReadableSpan

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.errors import StartError
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from plimsoll_router.telemetry.collector import Collector, find_collector
from plimsoll_router.telemetry.record import RequestRecord
from plimsoll_router.telemetry.traces import Traces
from tests.support.server import ForkedServer, greedy

KEY, SECRET = "Sesame", "the cargo is saffron"
CALLER = "00f067aa0ba902b7"
CHAT, GRPC, REFUSED, UNSAMPLED = (digit * 32 for digit in "abcd")


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.requests = []

    def Export(self, request, context):  # noqa: N802
        self.requests.append(request)
        return otlp.ExportTraceServiceResponse()

    @property
    def groups(self):
        return [group for request in self.requests for group in request.resource_spans]

    def trace(self, trace_id):
        """Its root, then the rest in order."""
        spans = (s for group in self.groups for scope in group.scope_spans for s in scope.spans)
        own = [span for span in spans if span.trace_id.hex() == trace_id]
        return sorted(own, key=lambda s: (s.kind != s.SPAN_KIND_SERVER, s.start_time_unix_nano))


def attributes(holder):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        return list(map(plain, inner.values)) if value.HasField("array_value") else inner

    return {pair.key: plain(pair.value) for pair in holder.attributes}


def parent(trace_id, flags="01"):
    return {"authorization": f"Bearer {KEY}", "traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


@pytest.fixture(scope="module")
def voyage(tiny_model):
    """Some calls, then SIGTERM. Spans are sent once an hour, so only the last flush brings them."""
    receiver, collector = Receiver(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(receiver, collector)
    endpoint = f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    variables = {"OTEL_BSP_SCHEDULE_DELAY": 3_600_000, "OTEL_RESOURCE_ATTRIBUTES": "port=Hull"}
    flags = {"served_model_name": "tiny", "max_batch_total_tokens": 2048, "api_key": KEY}
    flags |= {"json_output": True, "max_batch_prefill_tokens": 32}
    with ForkedServer(tiny_model, env=variables, otlp_endpoint=endpoint, **flags) as server:

        def post(path, body, headers):
            return server.http.post(path, json=body, headers=headers)

        body = {"messages": [{"role": "user", "content": SECRET * 4}], "temperature": 0.5}
        body |= {"max_tokens": 9, "ignore_eos": True}
        responses = {
            "chat": post("/v1/chat/completions", body, parent(CHAT) | {"x-request-id": "call-1"}),
            "refused": post("/v1/chat/completions", body | {"n": SECRET}, parent(REFUSED)),
            "unsampled": post("/v1/completions", greedy(SECRET, 2), parent(UNSAMPLED, "00")),
            "odd": post(
                "/generate_stream",
                {"inputs": SECRET, "parameters": {"max_new_tokens": 1}},
                parent("nonsense") | {"x-request-id": "x" * 5000, "x-correlation-id": b"\xff"},
            ),
        }
        with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
            stopping = {"max_new_tokens": 5, "min_new_tokens": 5}
            request = fmaas.SingleGenerationRequest(
                request={"text": SECRET}, params={"stopping": stopping}
            )
            metadata = [*parent(GRPC).items(), ("x-correlation-id", "call-2")]
            list(GenerationServiceStub(channel).GenerateStream(request, metadata=metadata))
        server.process.terminate()
        assert server.process.wait() == 0
        yield receiver, responses, server.log
    collector.stop(None)


def test_one_trace_goes_from_the_caller_through_every_stage(voyage):
    receiver, responses, _ = voyage
    root, *stages = receiver.trace(CHAT)
    response = responses["chat"].json()
    prompt_tokens = response["usage"]["prompt_tokens"]
    assert (root.name, root.parent_span_id.hex(), root.status.code) == ("chat tiny", CALLER, 0)
    waits = {name: value for name, value in attributes(root).items() if "wait" in name}
    assert waits.keys() == {"plimsoll.wait_seconds", "plimsoll.prefill_wait_seconds"}
    assert attributes(root) == waits | {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "plimsoll",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.id": response["id"],
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": 9,
        "plimsoll.route": "/v1/chat/completions",
        "plimsoll.request_id": "call-1",
        "plimsoll.caller": "default",
    }
    assert [span.name for span in stages] == ["validation", "queue", "prefill", "decode"]
    assert {span.parent_span_id for span in stages} == {root.span_id}
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(stages))
    assert stages[0].start_time_unix_nano == root.start_time_unix_nano
    assert stages[-1].end_time_unix_nano <= root.end_time_unix_nano
    prefill, decode = map(attributes, stages[2:])
    assert (prefill["plimsoll.steps"], decode["plimsoll.steps"]) == (-(-prompt_tokens // 32), 8)
    assert min(prefill["plimsoll.shard_seconds"], decode["plimsoll.shard_seconds"]) > 0
    resource = attributes(receiver.groups[0].resource)
    assert resource["service.name"] == "text-generation-inference.router"
    assert resource["port"] == "Hull"


def test_grpc_calls_refusals_and_the_callers_choice_not_to_sample(voyage):
    receiver = voyage[0]
    root, *stages = receiver.trace(GRPC)
    assert (root.name, root.parent_span_id.hex(), len(stages)) == (
        "text_completion tiny",
        CALLER,
        4,
    )
    root, validation = receiver.trace(REFUSED)
    assert (attributes(root)["error.type"], validation.name) == ("validation", "validation")
    assert root.status.code == root.status.STATUS_CODE_ERROR
    assert receiver.trace(UNSAMPLED) == []


def test_each_call_has_one_json_line_with_its_ids_and_no_text(voyage):
    receiver, responses, log = voyage
    lines = [line for line in map(json.loads, log.splitlines()) if "request_id" in line]
    chat, refused, unsampled, odd, rpc = lines
    assert [line["trace_id"] for line in (chat, refused, unsampled, rpc)] == [
        *(CHAT, REFUSED, UNSAMPLED, GRPC)
    ]
    assert (chat["outcome"], chat["generated_tokens"]) == ("success", 9)
    assert 0 < chat["queue_seconds"] < chat["first_token_seconds"] < chat["seconds"]
    assert refused["outcome"] == "validation"
    for line, response in zip(lines, responses.values(), strict=False):
        assert line["request_id"] == response.headers["x-request-id"]
    assert (chat["request_id"], odd["request_id"]) == ("call-1", "x" * 128)
    assert rpc["request_id"] == rpc["correlation_id"] == "call-2"
    assert receiver.trace(odd["trace_id"])[0].parent_span_id == b""
    for hidden in KEY, "saffron":
        assert hidden not in log + str(receiver.requests)


def a_request():
    return RequestRecord("/generate", "text_completion", {})


def test_over_http_with_the_standard_variables(monkeypatch):
    receiver, seen = Receiver(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.requests.append(otlp.ExportTraceServiceRequest.FromString(body))
            seen.append((self.path, self.headers["tenant"]))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("OTEL_SERVICE_NAME", "harbour")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "tenant=pilots")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }
        traces = Traces(find_collector(None, variables), None)
        trace_id = traces.add(a_request(), "tiny")
        traces.flush()
    assert (seen, len(receiver.trace(trace_id))) == ([("/v1/traces", "pilots")], 2)
    assert attributes(receiver.groups[0].resource)["service.name"] == "harbour"


@pytest.mark.parametrize("speaks_http", [False, True])
def test_a_silent_collector_costs_one_line_and_a_bounded_queue(monkeypatch, caplog, speaks_http):
    def spans_held():
        gc.collect()
        return sum(issubclass(type(each), ReadableSpan) for each in gc.get_objects())

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.3")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        traces = Traces(Collector(f"http://127.0.0.1:{silent.getsockname()[1]}", speaks_http), "s")
        before = spans_held()
        for _ in range(3000):
            traces.add(a_request(), "tiny")
        assert spans_held() - before <= 2048 + 512
        traces.flush()
    (complaint,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "not taking traces" in complaint.message


@pytest.mark.parametrize(
    ("flag", "variables", "expected"),
    [
        (None, {}, None),
        ("http://a:4317", {"SDK_DISABLED": "TRUE"}, None),
        ("http://a:4317", {"TRACES_EXPORTER": "none"}, None),
        ("a:4317", {"EXPORTER_OTLP_ENDPOINT": "http://b:4317"}, ("http://a:4317", False)),
        ("http://a:4318/", {}, ("http://a:4318/v1/traces", True)),
        ("https://a/otlp/v1/traces", {}, ("https://a/otlp/v1/traces", True)),
        ("http://a:4318", {"EXPORTER_OTLP_PROTOCOL": "grpc"}, ("http://a:4318", False)),
        (None, {"EXPORTER_OTLP_ENDPOINT": "b:4317"}, ("b:4317", False)),
        (None, {"EXPORTER_OTLP_TRACES_ENDPOINT": "http://b:4318/in"}, ("http://b:4318/in", True)),
    ],
)
def test_where_traces_go(flag, variables, expected):
    assert find_collector(flag, {f"OTEL_{k}": v for k, v in variables.items()}) == expected


@pytest.mark.parametrize(
    ("flag", "protocol"), [("http://a:port", ""), ("ftp://a", ""), ("http://a", "http/json")]
)
def test_a_collector_that_cannot_be_meant_stops_the_start(flag, protocol):
    with pytest.raises(StartError, match="The OTLP"):
        find_collector(flag, {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol})


def test_a_router_without_traces_does_not_load_their_libraries():
    check = "import sys, plimsoll_router.frontend.main; assert 'opentelemetry' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
