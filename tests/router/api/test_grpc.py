import json
import re
import threading

import grpc
import pytest
import tokenizers
import trustme
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from plimsoll_launcher.bench.costly_requests import exploding_grammar
from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from tests.support.oracle import TOLERANCE
from tests.support.server import ForkedServer, wait_until

PROMPT = "The line on a ship"
NO_PROXY = [("grpc.enable_http_proxy", 0)]


@pytest.fixture(scope="module")
def channel(tiny_server):
    with grpc.insecure_channel(tiny_server.grpc_address, NO_PROXY) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return GenerationServiceStub(channel)


def batch(*texts, **parameters):
    fields = {"requests": [{"text": text} for text in texts], "params": parameters}
    return ParseDict(fields, fmaas.BatchedGenerationRequest())


def single(text=PROMPT, **parameters):
    fields = {"request": {"text": text}, "params": parameters}
    return ParseDict(fields, fmaas.SingleGenerationRequest())


def generate(stub, text=PROMPT, **parameters):
    (response,) = stub.Generate(batch(text, **parameters)).responses
    return response


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(*arguments, **options))
    return caught.value.code(), caught.value.details()


EVERYTHING = dict.fromkeys(
    ["input_text", "generated_tokens", "input_tokens", "token_logprobs", "token_ranks"], True
) | {"top_n_tokens": 2}


def test_a_batch_gives_transformers_tokens_in_order(stub, tiny_oracle):
    texts, tokenizer = [PROMPT, "Grain"], tiny_oracle.tokenizer
    responses = stub.Generate(
        batch(*texts, stopping={"max_new_tokens": 9}, response=EVERYTHING)
    ).responses
    for text, response in zip(texts, responses, strict=True):
        prompt = tokenizer.encode(text)
        ids, distributions = tiny_oracle.generate(prompt, 9)
        pieces = tokenizer.convert_ids_to_tokens(ids)
        assert [token.text for token in response.tokens] == pieces
        tiny_oracle.check_greedy(prompt, ids, [token.logprob for token in response.tokens])
        assert response.text == text + tokenizer.decode(ids, skip_special_tokens=True)
        assert (response.input_token_count, response.generated_token_count) == (len(prompt), 9)
        assert (response.stop_reason, response.seed) == (fmaas.MAX_TOKENS, 0)
        for token, info, row in zip(ids, response.tokens, distributions, strict=True):
            assert info.rank == 1 + int((row > row[token]).sum())
            top = row.topk(2).indices.tolist()
            names = [tokenizer.convert_ids_to_tokens(id_) or f"token_id:{id_}" for id_ in top]
            assert [each.text for each in info.top_tokens] == names
        scores = [token.logprob for token in response.input_tokens[1:]]
        assert scores == pytest.approx(tiny_oracle.logprobs_of(prompt), abs=TOLERANCE)
    assert list(stub.Generate(batch()).responses) == []


@pytest.mark.parametrize("response", [{}, EVERYTHING], ids=["plain", "detailed"])
def test_a_stream_opens_with_the_input_and_joins_into_the_unary_response(stub, response):
    parameters = {"method": "SAMPLE", "stopping": {"max_new_tokens": 20}, "response": response}
    first, *rest = stub.GenerateStream(single(**parameters))
    whole = generate(stub, **parameters, sampling={"seed": first.seed})
    assert first.seed < 2**32
    assert (first.generated_token_count, first.input_token_count) == (0, whole.input_token_count)
    assert first.input_tokens == whole.input_tokens
    assert "".join(message.text for message in [first, *rest]) == whole.text
    assert [token for message in rest for token in message.tokens] == list(whole.tokens)
    assert [m.generated_token_count for m in rest] == list(
        range(1, whole.generated_token_count + 1)
    )
    assert [m.stop_reason for m in rest] == [fmaas.NOT_FINISHED] * (len(rest) - 1) + [
        whole.stop_reason
    ]


def test_ways_to_stop(stub):
    text = generate(stub, stopping={"max_new_tokens": 30}).text
    stop = text[10:13]
    for options, end in ({}, 3), ({"include_stop_sequence": False}, 0):
        response = generate(stub, stopping={"stop_sequences": [stop], **options})
        assert (response.stop_reason, response.stop_sequence) == (fmaas.STOP_SEQUENCE, stop)
        assert response.text == text[: text.index(stop) + end]

    clamped = generate(stub, "1" * 9000, truncate_input_tokens=2040, stopping={"min_new_tokens": 8})
    assert (clamped.stop_reason, clamped.generated_token_count) == (fmaas.TOKEN_LIMIT, 8)

    boost = {"length_penalty": {"start_index": 5, "decay_factor": 10}}
    ended = generate(stub, decoding=boost)
    assert (ended.stop_reason, ended.stop_sequence) == (fmaas.EOS_TOKEN, "</s>")
    assert 6 < ended.generated_token_count < 11
    assert (
        generate(stub, decoding=boost, stopping={"min_new_tokens": 40}).generated_token_count == 41
    )


LONG = {"min_new_tokens": 1024}


def test_a_time_limit_gives_what_there_is_even_from_the_queue(stub, tiny_server):
    responses = stub.Generate(
        batch(*[PROMPT] * 500, stopping=LONG | {"time_limit_millis": 1})
    ).responses
    assert (len(responses), {r.stop_reason for r in responses}) == (500, {fmaas.TIME_LIMIT})
    *_, last = stub.GenerateStream(single(stopping=LONG | {"time_limit_millis": 1}))
    assert last.stop_reason == fmaas.TIME_LIMIT
    tiny_server.wait_until_idle()


def test_a_time_limit_holds_while_a_grammar_compiles(stub, tiny_server):
    # This grammar is refused once it has used up its time for compiling.
    fields = {"decoding": {"grammar": exploding_grammar()}, "stopping": {"time_limit_millis": 1}}
    *_, last = stub.GenerateStream(single(**fields))
    for response in last, generate(stub, **fields):
        assert (response.stop_reason, response.generated_token_count) == (fmaas.TIME_LIMIT, 0)
    tiny_server.wait_until_idle()


def test_deadlines_and_cancelling_free_everything(stub, tiny_server):
    generated, endless = (
        tiny_server.metric("plimsoll_generated_tokens_total"),
        batch(*[PROMPT] * 500, stopping=LONG),
    )
    assert refusal(stub.Generate, endless, timeout=0.2)[0] == grpc.StatusCode.DEADLINE_EXCEEDED
    tiny_server.wait_until_idle()
    running, stream = stub.Generate.future(endless), stub.GenerateStream(single(stopping=LONG))
    wait_until(lambda: tiny_server.metric("vllm:num_requests_running"))
    next(stream)
    running.cancel()
    stream.cancel()
    tiny_server.wait_until_idle()
    assert tiny_server.metric("plimsoll_generated_tokens_total") - generated < 500 * 1024


@pytest.mark.parametrize(
    ("guided", "pattern"),
    [
        ({"regex": "[0-9]{4}"}, "[0-9]{4}"),
        ({"choice": {"choices": ["port", "starboard"]}}, "port|starboard"),
        ({"json_schema": json.dumps({"type": "boolean"})}, "true|false"),
        ({"grammar": 'start: "a" "b"~3'}, "abbb"),
        ({"format": "JSON"}, r"(?s)\{.*"),
        ({"format": "TEXT"}, r"(?s)[^{].*"),
    ],
    ids=range(6),
)
def test_guided_decoding(stub, guided, pattern):
    assert re.fullmatch(
        pattern, generate(stub, decoding=guided, stopping={"max_new_tokens": 20}).text
    )


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"text": ""}, "`text` cannot be empty"),
        ({"text": "1" * 5000}, "`text` is too long (context_length_exceeded)"),
        ({"stopping": {"max_new_tokens": 1025}}, "`max_new_tokens` must be at most 1024"),
        ({"stopping": {"max_new_tokens": 5, "min_new_tokens": 6}}, "`min_new_tokens`"),
        ({"method": "SAMPLE", "sampling": {"temperature": "NaN"}}, "`temperature`"),
        ({"method": "SAMPLE", "sampling": {"top_p": 1.5}}, "`top_p`"),
        ({"method": 9}, "`method`"),
        ({"response": {"token_logprobs": True}}, "need generated_tokens or input_tokens"),
        ({"decoding": {"length_penalty": {"decay_factor": 11}}}, "decay_factor` must be"),
        ({"decoding": {"regex": "("}}, "`regex` cannot be used"),
        ({"decoding": {"choice": {"choices": ["a"]}}}, "at least two"),
    ],
    ids=range(11),
)
def test_bad_input(stub, parameters, complaint):
    code, details = refusal(stub.GenerateStream, single(**parameters))
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert complaint in details


def test_bad_messages(stub, channel):
    raw = channel.unary_unary("/fmaas.GenerationService/Generate")
    assert refusal(raw, b"\xff\xff")[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal(stub.Generate, batch("x" * 2_000_001))[0] == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert (
        "`adapter_id`" in refusal(stub.Generate, fmaas.BatchedGenerationRequest(adapter_id="a"))[1]
    )


def test_calls_that_never_send_their_message_do_not_block_the_rest(stub, channel):
    may_end = threading.Event()
    raw = channel.stream_unary("/fmaas.GenerationService/Generate")
    silent = [raw.future(iter(may_end.wait, True)) for _ in range(9)]
    try:
        assert generate(stub, stopping={"max_new_tokens": 1}).generated_token_count == 1
        ended = wait_until(lambda: [call for call in silent if call.done()])
        assert ended[0].code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    finally:
        may_end.set()


def test_tokenize_and_model_info(stub, tiny_oracle):
    text, options = "Größe of the hull", {"return_tokens": True, "return_offsets": True}
    raw = tokenizers.Tokenizer.from_str(tiny_oracle.tokenizer.backend_tokenizer.to_str())
    for truncate in 0, 3:
        if truncate:
            raw.enable_truncation(truncate, direction="left")
        expected = raw.encode(text)
        request = fmaas.BatchedTokenizeRequest(
            requests=[{"text": text}], truncate_input_tokens=truncate, **options
        )
        (response,) = stub.Tokenize(request).responses
        assert list(response.tokens) == expected.tokens
        assert response.token_count == len(response.tokens)
        assert [(o.start, o.end) for o in response.offsets] == expected.offsets[1:]  # BOS has none
    info = stub.ModelInfo(fmaas.ModelInfoRequest())
    assert (info.max_sequence_length, info.max_new_tokens) == (2048, 1024)


def health(channel, service=""):
    return (
        health_pb2_grpc.HealthStub(channel)
        .Check(health_pb2.HealthCheckRequest(service=service))
        .status
    )


def test_health_reflection_and_a_correlation_id(channel, stub, tiny_server):
    assert (
        health(channel)
        == health(channel, "fmaas.GenerationService")
        == health_pb2.HealthCheckResponse.SERVING
    )
    described = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(
        "fmaas.GenerationService.Tokenize"
    )
    assert len(described.service[0].method) == 4
    stub.ModelInfo(fmaas.ModelInfoRequest(), metadata=[("x-correlation-id", "voyage %s 7")])
    tiny_server.wait_for_log("x-correlation-id 'voyage %s 7'")


def test_mutual_tls_the_key_a_full_queue_and_a_drain(tiny_model, tmp_path):
    authority = trustme.CA()
    ours, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.example")
    files = {
        "tls_cert_path": ours.cert_chain_pems[0],
        "tls_key_path": ours.private_key_pem,
        "tls_client_ca_cert_path": authority.cert_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    flags = {name: tmp_path / name for name in files} | {"max_batch_total_tokens": 2048}
    assert "TLS files" in ForkedServer(tiny_model, **flags | {"tls_key_path": __file__}).failure()

    with ForkedServer(tiny_model, api_key="Sesame", max_concurrent_requests=1, **flags) as server:

        def connect(*identity):
            credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *identity)
            return grpc.secure_channel(server.grpc_address, credentials, NO_PROXY)

        for stranger in connect(), grpc.insecure_channel(server.grpc_address, NO_PROXY):
            assert refusal(health, stranger)[0] == grpc.StatusCode.UNAVAILABLE
        channel = connect(client.private_key_pem.bytes(), client.cert_chain_pems[0].bytes())
        stub, key = GenerationServiceStub(channel), [("authorization", "Bearer Sesame")]
        assert health(channel) == health_pb2.HealthCheckResponse.SERVING
        assert refusal(stub.Generate, batch("x"))[0] == grpc.StatusCode.UNAUTHENTICATED

        (shard,) = server.children("plimsoll_shard")
        shard.suspend()  # so that the request keeps its place until the drain has begun
        running = stub.Generate.future(batch(*[PROMPT] * 4, stopping=LONG), metadata=key)
        wait_until(lambda: server.metric("vllm:num_requests_running"))
        assert (
            refusal(stub.Generate, batch("x"), metadata=key)[0]
            == grpc.StatusCode.RESOURCE_EXHAUSTED
        )
        server.process.terminate()
        server.wait_for_log("Accepting no more requests")
        shard.resume()
        assert [r.generated_token_count for r in running.result().responses] == [1024] * 4
        assert server.process.wait() == 0
