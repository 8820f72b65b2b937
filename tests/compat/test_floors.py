"""Plimsoll, built and run with the lowest version of every requirement in pyproject.toml.

The clients and the references are those of the usual environment.
"""

import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import jsonschema
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from packaging.utils import canonicalize_name
from packaging.version import Version
from transformers import AutoConfig

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from tests.compat.environments import HERE, program, run
from tests.compat.floors import lowest_versions
from tests.support.checkpoints import VOCAB_SIZE, save_sentencepiece, save_tiny
from tests.support.hub import MODEL_ID, serve_hub
from tests.support.image_parts import for_transformers, user
from tests.support.oracle import TOLERANCE, Oracle, random_prompt
from tests.support.server import Server, http_request, scored, tokens_and_logprobs, wait_until
from tests.support.vision import VisionOracle, picture, save_vision_model

pytestmark = pytest.mark.compat

PROMPT = "The line on a ship"
USER = [{"role": "user", "content": PROMPT}]
SCHEMA = {
    "type": "object",
    "properties": {"what": {"type": "string", "maxLength": 9}, "tons": {"enum": [1, 20]}},
    "required": ["what", "tons"],
}
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": 50, "no_proxy": "127.0.0.1"}


def plimsoll(*arguments, **options):
    return run(program("floors", "plimsoll"), *arguments, **options)


def start(model, **flags):
    return Server(model, command=(program("floors", "plimsoll"), "serve"), **flags)


def check_against(oracle, server):
    prompt = random_prompt(70, VOCAB_SIZE)
    response = server.post("/v1/completions", **scored(prompt, 8))
    oracle.check_greedy(prompt, *tokens_and_logprobs(response))


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.span_names = set()

    def Export(self, request, context=None):  # noqa: N802
        scopes = (scope for group in request.resource_spans for scope in group.scope_spans)
        self.span_names |= {span.name for scope in scopes for span in scope.spans}
        return otlp.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """Downloaded from a Hub, on two shards, and traced over gRPC."""
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, listener)
    endpoint = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    home = tmp_path_factory.mktemp("home")
    flags = {"num_shard": 2, "max_batch_total_tokens": 8192, "max_concurrent_requests": 32}
    with serve_hub(main=tiny_model) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_CACHE": home, "HF_HUB_OFFLINE": 0}
        with start(MODEL_ID, env=env | PROMPTLY, otlp_endpoint=endpoint, **flags) as server:
            server.collector, server.downloads, server.cache = collector, hub.downloads, home
            yield server
    listener.stop(None)


def test_the_environment_has_the_lowest_versions():
    listed = json.loads(run(program("floors", "pip"), "list", "--format", "json").stdout)
    installed = {canonicalize_name(each["name"]): Version(each["version"]) for each in listed}
    lowest = {name: Version(version) for name, version in lowest_versions().items()}
    assert {name: Version(installed[name].public) for name in lowest} == lowest
    run(program("floors", "pip"), "check")


def test_a_downloaded_model_runs_on_the_compiled_kernels(server, tiny_oracle):
    assert "model.safetensors" in server.downloads
    check_against(tiny_oracle, server)
    for shard in server.children("plimsoll_shard"):
        (kernels,) = [each.path for each in shard.memory_maps() if "/_kernels." in each.path]
        assert "/.compat/floors/" in kernels


def test_every_http_api_gives_the_same_text(server):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 6, "details": True}}
    text = server.post("/generate", **body)["generated_text"]
    assert server.stream("/generate_stream", **body)[-1]["generated_text"] == text
    assert server.post("/vertex", instances=[body])["predictions"] == [text]
    for path in "/", "/invocations":
        assert server.post(path, **body)[0]["generated_text"].endswith(text)

    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0}
    assert server.post("/v1/completions", **body)["choices"][0]["text"] == text
    *chunks, _ = server.stream("/v1/completions", **body, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text

    body = {"messages": USER, "max_tokens": 6, "seed": 1, "logprobs": True, "top_logprobs": 2}
    message = server.post("/v1/chat/completions", **body)["choices"][0]["message"]["content"]
    *chunks, _ = server.stream("/v1/chat/completions", **body, stream=True)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == message

    tokens = server.post("/tokenize", prompt=PROMPT)["tokens"]
    assert server.post("/detokenize", tokens=tokens)["prompt"] == f"<s>{PROMPT}"
    templated = server.post("/chat_tokenize", messages=USER)["templated_text"]
    assert f"user: {PROMPT}</s>" in templated


def test_the_pages(server):
    for path in "/health", "/info", "/v1/models", "/tokenizer_info", "/docs":
        assert server.http.get(path).status_code == 200, path
    assert "/v1/chat/completions" in server.http.get("/api-doc/openapi.json").json()["paths"]
    assert server.http.get("/nowhere").status_code == 404


def test_bad_requests_are_refused(server):
    response = server.http.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": "many"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "max_tokens")
    assert server.http.post("/generate", content=b'{"inputs": ').status_code in (400, 422)
    for request, status in (
        (b"no HTTP at all\r\n\r\n", b"400"),
        (b"GET /health HTTP/1.1\r\nx: " + b"x" * 40_000 + b"\r\n\r\n", b"431"),
        (http_request("/generate", b" " * 3_000_000), b"413"),
    ):
        with socket.create_connection(server.address) as connection:
            connection.sendall(request)
            assert connection.recv(12) == b"HTTP/1.1 " + status


def test_grammars_and_tools(server):
    body = {"prompt": PROMPT, "max_tokens": 200, "seed": 0}
    for grammar in {"guided_regex": "yes|no"}, {"guided_grammar": 'root ::= "yes" | "no"'}:
        response = server.post("/v1/completions", **body, **grammar)
        assert response["choices"][0]["text"] in ("yes", "no")
    response = server.post("/v1/completions", **body, guided_json=SCHEMA)
    jsonschema.validate(json.loads(response["choices"][0]["text"]), SCHEMA)

    tools = [{"type": "function", "function": {"name": "load", "parameters": SCHEMA}}]
    body = {"messages": USER, "tools": tools, "tool_choice": "load", "max_tokens": 200, "seed": 0}
    response = server.post("/v1/chat/completions", **body)
    call = response["choices"][0]["message"]["tool_calls"][0]["function"]
    assert call["name"] == "load"
    jsonschema.validate(json.loads(call["arguments"]), SCHEMA)


def test_grpc_with_health_and_reflection(server):
    parameters = {"stopping": {"max_new_tokens": 6}}
    text = server.post("/generate", inputs=PROMPT, parameters={"max_new_tokens": 6})
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = GenerationServiceStub(channel)
        batch = fmaas.BatchedGenerationRequest(requests=[{"text": PROMPT}], params=parameters)
        assert stub.Generate(batch).responses[0].text == text["generated_text"]
        single = fmaas.SingleGenerationRequest(request={"text": PROMPT}, params=parameters)
        assert "".join(part.text for part in stub.GenerateStream(single)) == text["generated_text"]
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert (
            "fmaas.GenerationService" in ProtoReflectionDescriptorDatabase(channel).get_services()
        )


def test_metrics_and_traces(server):
    before = server.metric("plimsoll_generated_tokens_total")
    server.post("/v1/chat/completions", messages=USER, max_tokens=3, ignore_eos=True)
    assert server.metric("plimsoll_generated_tokens_total") == before + 3
    assert server.metric("tgi_request_duration_bucket", le="+Inf") > 0
    wait_until(lambda: f"chat {MODEL_ID}" in server.collector.span_names, "a trace")


def test_bench_with_a_schema_and_a_plot(server, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    load = "--workload", "single", "--sweep", "1,2", "--rounds", 1, "--vocab-size", 400
    files = "--schema", "schema.json", "--plot", "plot.png"
    assert "single" in plimsoll("bench", server.url, *load, *files, cwd=tmp_path).stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_worst_case(server):
    finished = plimsoll("bench", server.url, "--worst-case", "--vocab-size", 400)
    assert "Least headroom" in finished.stdout


def test_plan_from_the_cache_without_the_hub(server):
    env = {"HF_HUB_CACHE": str(server.cache)}
    assert "It fits." in plimsoll("plan", "--model-id", MODEL_ID, env=env).stdout


def test_a_hub_model_is_refused_for_a_file_that_is_only_listed(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights.gguf").write_bytes(b"GGUF")
    with serve_hub(main=tmp_path / "model") as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        assert "in GGUF" in plimsoll("plan", "--model-id", MODEL_ID, env=env, succeeds=False).stderr


def test_plan_for_a_model_with_longrope(tmp_path):
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    settings = {"rope_parameters": factors, "max_position_embeddings": 131072}
    AutoConfig.for_model("phi3", num_hidden_layers=2, **settings).save_pretrained(tmp_path)
    assert "of the model's 4,096" in plimsoll("plan", "--model-id", tmp_path).stdout


@pytest.mark.parametrize(
    ("command", "flag"),
    [([], "--version"), (["serve"], "--model-id"), (["plan"], "--json"), (["bench"], "--sweep")],
)
def test_help(command, flag):
    assert flag in plimsoll(*command, "--help").stdout
    assert "--no-such" in plimsoll(*command, "--no-such", succeeds=False).stderr


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("gemma2", {"head_dim": 16, "sliding_window": 40, "attn_logit_softcapping": 2.0}),
        ("olmoe", {"num_experts": 5, "num_experts_per_tok": 2}),
    ],
)
def test_the_transformers_fallback(tmp_path, family, changes):
    folder = save_tiny(tmp_path, family, **changes)
    with start(folder, max_total_tokens=128, max_batch_total_tokens=128) as server:
        assert "transformers runs its layers" in server.log
        check_against(Oracle(folder, attn_implementation="eager"), server)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5"])
def test_an_image(tmp_path, name):
    folder, pictures = save_vision_model(tmp_path, name), [picture(150, 70)]
    messages, oracle = [user(pictures[0], PROMPT)], VisionOracle(folder)
    body = {"messages": messages, "max_tokens": 2, "ignore_eos": True, "logprobs": True}
    with start(folder, max_total_tokens=256, max_batch_total_tokens=256) as server:
        (choice,) = server.post("/v1/chat/completions", **body, return_token_ids=True)["choices"]
    tokens = oracle.chat(for_transformers(messages), pictures) + choice["token_ids"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert logprobs == pytest.approx(oracle.logprobs_of(tokens, pictures)[-2:], abs=TOLERANCE)


def test_a_sentencepiece_tokenizer_and_traces_over_http(tiny_model, tmp_path):
    for name in "config.json", "model.safetensors":
        shutil.copy(tiny_model / name, tmp_path)
    pieces, collector = save_sentencepiece(tmp_path), Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.handle_request, daemon=True).start()
        flags = {"otlp_endpoint": f"http://127.0.0.1:{listener.server_port}/v1/traces"}
        with start(tmp_path, env=PROMPTLY, max_batch_total_tokens=128, **flags) as server:
            server.post("/v1/completions", prompt=PROMPT, max_tokens=1)
            wait_until(lambda: collector.span_names, "a trace")
            for text in PROMPT, "  déjà vu,\n船の線 1234 🚢":
                assert server.post("/tokenize", prompt=text)["tokens"] == [1, *pieces.encode(text)]


def test_the_gpu_libraries():
    finished = run(program("floors", "python"), HERE / "drivers/use_gpu_libraries.py")
    seen = json.loads(finished.stdout)
    assert seen["kernel_error"] < 1e-5
    assert (seen["free_memory"], seen["missing_from_nvml"]) == (None, [])
