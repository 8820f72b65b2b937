"""Other projects' stubs for `fmaas.GenerationService`."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from plimsoll_proto import generation_pb2
from tests.compat.environments import drive, program, run
from tests.support.oracle import TOLERANCE
from tests.support.server import PATIENCE

pytestmark = pytest.mark.compat


@pytest.fixture
def call(server):
    return lambda method, **fields: drive("call_caikit", server.grpc_address, method, fields)


def definitions(serialized):
    """Every method, field and enum value, by its full name."""
    file = FileDescriptorProto.FromString(serialized)
    found = {}

    def add(scope, messages, enums):
        for enum in enums:
            found.update({f"{scope}.{enum.name}.{v.name}": v.number for v in enum.value})
        for message in messages:
            name = f"{scope}.{message.name}"
            for field in message.field:
                is_in_oneof = field.HasField("oneof_index")
                found[f"{name}.{field.name}"] = {
                    "number": field.number,
                    "type": (field.label, field.type, field.type_name),
                    # An `optional` field is the only member of a oneof.
                    "oneof": message.oneof_decl[field.oneof_index].name if is_in_oneof else None,
                }
            add(name, message.nested_type, message.enum_type)

    add(file.package, file.message_type, file.enum_type)
    for service in file.service:
        for method in service.method:
            found[f"{file.package}.{service.name}.{method.name}"] = (
                (method.input_type, method.client_streaming),
                (method.output_type, method.server_streaming),
            )
    return found


def definitions_in(path):
    return definitions(bytes.fromhex(drive("describe_stubs", path)))


def test_our_proto_has_all_that_caikits_has():
    ours = definitions(generation_pb2.DESCRIPTOR.serialized_pb)
    theirs = definitions_in("caikit_tgis_backend/protobufs/generation_pb2.py")
    # Ours is `optional`, as the adapter's is, which changes nothing on the wire.
    theirs["fmaas.SamplingParameters.temperature"]["oneof"] = "_temperature"
    assert {name: ours.get(name) for name in theirs} == theirs
    print(f"caikit has {len(theirs)} of our {len(ours)} definitions")


def test_our_proto_equals_the_adapters():
    ours = definitions(generation_pb2.DESCRIPTOR.serialized_pb)
    assert ours == definitions_in("vllm_tgis_adapter/grpc/pb/generation_pb2.py")


def test_the_adapters_health_check(server):
    options = "--server-url", server.grpc_address, "--timeout", PATIENCE
    assert "status: SERVING" in run(program("libraries", "grpc_healthcheck"), *options).stdout


def test_generate_answers_a_batch_in_order(call, oracle, example):
    prompts = [example.prompt, "One, two, three,", "Water boils at a temperature of"]
    params = {"stopping": {"max_new_tokens": example.count}}
    batch = call("Generate", requests=[{"text": text} for text in prompts], params=params)
    for prompt, response in zip(prompts, batch["responses"], strict=True):
        ids = oracle.tokenizer.encode(prompt)
        assert response["text"] == oracle.tokenizer.decode(oracle.generate(ids, example.count)[0])
        assert response["input_token_count"] == len(ids)
        assert response["generated_token_count"] == example.count
        assert response["stop_reason"] == "MAX_TOKENS"


def test_generate_with_token_details(call, oracle, example):
    flags = "input_text", "input_tokens", "generated_tokens", "token_logprobs", "token_ranks"
    params = {
        "stopping": {"max_new_tokens": example.count},
        "response": dict.fromkeys(flags, True) | {"top_n_tokens": 2},
    }
    (response,) = call("Generate", requests=[{"text": example.prompt}], params=params)["responses"]
    assert response["text"] == example.prompt + example.text

    ids, tokens = example.prompt_ids + example.ids, response["input_tokens"] + response["tokens"]
    pieces = oracle.tokenizer.convert_ids_to_tokens
    assert [token["text"] for token in tokens] == pieces(ids)
    for token, id_, row in zip(tokens[1:], ids[1:], oracle.logprobs(ids[:-1]), strict=True):
        assert token["logprob"] == pytest.approx(float(row[id_]), abs=TOLERANCE)
        assert token["rank"] == 1 + (row > row[id_]).sum()
        assert [top["text"] for top in token["top_tokens"]] == pieces(row.topk(2).indices)


def test_generate_stream(call, example):
    params = {"stopping": {"max_new_tokens": example.count}}
    first, *rest = call("GenerateStream", request={"text": example.prompt}, params=params)
    assert (first["text"], first["generated_token_count"]) == ("", 0)
    assert first["input_token_count"] == len(example.prompt_ids)
    assert "".join(message["text"] for message in rest) == example.text
    assert [message["generated_token_count"] for message in rest] == [*range(1, example.count + 1)]
    reasons = [message["stop_reason"] for message in rest]
    assert reasons == ["NOT_FINISHED"] * (example.count - 1) + ["MAX_TOKENS"]


@pytest.mark.parametrize(
    ("option", "text"), [({}, " Paris"), ({"include_stop_sequence": False}, " ")]
)
def test_a_stop_sequence(call, example, option, text):
    params = {"stopping": {"stop_sequences": ["Paris"], **option}}
    (response,) = call("Generate", requests=[{"text": example.prompt}], params=params)["responses"]
    assert (response["text"], response["stop_sequence"]) == (text, "Paris")
    assert response["stop_reason"] == "STOP_SEQUENCE"


def test_a_temperature_of_zero_from_these_stubs_still_samples(call):
    def sample(**sampling):
        params = {"method": "SAMPLE", "sampling": sampling, "stopping": {"max_new_tokens": 16}}
        (response,) = call("Generate", requests=[{"text": "Once"}], params=params)["responses"]
        return response["text"], int(response["seed"])

    # They leave a zero off the wire, and TGIS takes that for 1.
    text, seed = sample(temperature=0, seed=7)
    assert (text, seed) == sample(temperature=1, seed=7)
    assert seed == 7
    assert text != sample(temperature=0, seed=8)[0]


def test_tokenize(call, oracle):
    texts = ["Hello, world", "Ærlig talt: 你好 🙂"]
    requests = [{"text": text} for text in texts]
    batch = call("Tokenize", requests=requests, return_tokens=True, return_offsets=True)
    for text, response in zip(texts, batch["responses"], strict=True):
        encoding = oracle.tokenizer(text, return_offsets_mapping=True)
        assert response["token_count"] == len(encoding.input_ids)
        assert response["tokens"] == encoding.tokens()
        assert [(o["start"], o["end"]) for o in response["offsets"]] == encoding.offset_mapping


def test_model_info(call):
    limits = {"max_sequence_length": 512, "max_new_tokens": 256}
    assert call("ModelInfo") == {"model_kind": "DECODER_ONLY", **limits}


def test_a_refusal_names_the_field(call):
    params = {"stopping": {"max_new_tokens": 257}}
    error = call("GenerateStream", request={"text": "Hello"}, params=params)
    assert error["code"] == "INVALID_ARGUMENT"
    assert "max_new_tokens" in error["details"]
