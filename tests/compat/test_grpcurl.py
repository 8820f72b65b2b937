"""grpcurl is given no .proto file: all that it knows comes through reflection."""

import json
import re
import shutil

import pytest

from tests.compat.environments import program, run

pytestmark = pytest.mark.compat
SERVICE = "fmaas.GenerationService"


@pytest.fixture
def grpcurl(server):
    command = shutil.which("grpcurl") or program("grpcurl", "grpcurl")

    def grpcurl(*arguments, body=None, succeeds=True):
        data = [] if body is None else ["-d", json.dumps(body)]
        address = server.grpc_address
        finished = run(command, "-plaintext", *data, address, *arguments, succeeds=succeeds)
        return finished.stdout if succeeds else finished.stderr

    return grpcurl


def messages(output):
    # Only a whole message closes at the start of a line.
    return [json.loads(text) for text in re.findall(r"^\{.*?^\}", output, re.DOTALL | re.MULTILINE)]


def test_list_and_describe(grpcurl):
    services = grpcurl("list").split()
    assert {SERVICE, "grpc.health.v1.Health"} <= set(services)
    methods = "Generate", "GenerateStream", "ModelInfo", "Tokenize"
    assert grpcurl("list", SERVICE).split() == [f"{SERVICE}.{method}" for method in methods]
    assert re.findall(r"^(\S+) is a service", grpcurl("describe"), re.MULTILINE) == services
    assert "optional float temperature = 1;" in grpcurl("describe", "fmaas.SamplingParameters")


def test_describe_a_method(grpcurl):
    assert "stream .fmaas.GenerationResponse" in grpcurl("describe", f"{SERVICE}.GenerateStream")


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health(grpcurl, service):
    response = grpcurl("grpc.health.v1.Health/Check", body={"service": service})
    assert json.loads(response) == {"status": "SERVING"}


def test_generate_whole_and_streamed(grpcurl, example):
    request, params = {"text": example.prompt}, {"stopping": {"max_new_tokens": example.count}}
    response = grpcurl(f"{SERVICE}/Generate", body={"requests": [request], "params": params})
    assert json.loads(response)["responses"] == [
        {
            "text": example.text,
            "input_token_count": len(example.prompt_ids),
            "generated_token_count": example.count,
            "stop_reason": "MAX_TOKENS",
        }
    ]
    body = {"request": request, "params": params}
    first, *rest = messages(grpcurl(f"{SERVICE}/GenerateStream", body=body))
    assert first == {"input_token_count": len(example.prompt_ids)}
    assert "".join(message["text"] for message in rest) == example.text
    assert rest[-1]["stop_reason"] == "MAX_TOKENS"


def test_a_guided_choice(grpcurl, example):
    params = {"decoding": {"choice": {"choices": [" Oslo", " Paris"]}}}
    body = {"requests": [{"text": example.prompt}], "params": params}
    (response,) = json.loads(grpcurl(f"{SERVICE}/Generate", body=body))["responses"]
    assert (response["text"], response["stop_reason"]) == (" Paris", "EOS_TOKEN")


def test_tokenize_and_model_info(grpcurl, oracle, example):
    body = {"requests": [{"text": example.prompt}], "return_tokens": True}
    (response,) = json.loads(grpcurl(f"{SERVICE}/Tokenize", body=body))["responses"]
    assert response["tokens"] == oracle.tokenizer.tokenize(example.prompt)
    info = json.loads(grpcurl(f"{SERVICE}/ModelInfo"))
    assert info == {"max_sequence_length": 512, "max_new_tokens": 256}


def test_a_refusal_names_the_field(grpcurl):
    body = {"requests": [{"text": "Hello"}], "adapter_id": "pirate"}
    error = grpcurl(f"{SERVICE}/Generate", body=body, succeeds=False)
    assert "Code: InvalidArgument" in error
    assert "adapter_id" in error
