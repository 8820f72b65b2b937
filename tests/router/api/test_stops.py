"""How an output ends, on every API. Grammars make the random model write a known text."""

import json
import re

import grpc
import pytest

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from tests.router.api.outcomes import CHAT, COMPLETIONS, outcome, outcomes
from tests.support.checkpoints import END_TOKEN
from tests.support.server import greedy

WITH_SPECIAL = 'start: "ab" <[1]> "cd"'  # token 1 is <s>
SCHEMA = {"properties": {"a": {"const": "é"}}, "required": ["a"], "additionalProperties": False}
OBJECT = {"guided_json": SCHEMA | {"type": "object"}}
INCLUDE = {"include_stop_str_in_output": True}

both_routes = pytest.mark.parametrize("path", [COMPLETIONS, CHAT])


@both_routes
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop": "<s>"}, "ab"),
        ({"stop": "b<s>c"}, "a"),
        ({"stop": "b<s>c"} | INCLUDE, "abc"),
        ({"stop": "bc"}, "a"),
        ({"stop": "s"}, "abcd"),
        ({"stop": "b<s>c", "skip_special_tokens": False}, "a"),
        ({"stop": "<s>", "skip_special_tokens": False} | INCLUDE, "ab<s>"),
    ],
    ids=range(7),
)
def test_a_stop_that_spells_a_special_token(tiny_server, path, options, text):
    assert outcome(tiny_server, path, guided_grammar=WITH_SPECIAL, **options)[0] == text


@both_routes
def test_a_stop_that_spells_the_end_token_holds_under_ignore_eos(tiny_server, path):
    options = {"logit_bias": {END_TOKEN: 100}, "ignore_eos": True, "stop": "</s></s>"}
    assert outcome(tiny_server, path, **options) == ("", "stop")


@pytest.mark.parametrize(("stop", "text"), [("<s>", "ab"), ("b<s>c", "abc")])
def test_special_tokens_stop_tgi_and_grpc_too(tiny_server, stop, text):
    grammar = {"type": "grammar", "value": WITH_SPECIAL}
    body = {"inputs": "x", "parameters": {"grammar": grammar, "stop": [stop], "details": True}}
    for response in (
        tiny_server.post("/generate", **body),
        tiny_server.stream("/generate_stream", **body)[-1],
    ):
        # Only eos_token says that a grammar is complete, so this reason already tells of the cut.
        reason = response["details"]["finish_reason"]
        assert (response["generated_text"], reason) == (text, "stop_sequence")

    parameters = {"stopping": {"stop_sequences": [stop]}, "decoding": {"grammar": WITH_SPECIAL}}
    with grpc.insecure_channel(tiny_server.grpc_address, [("grpc.enable_http_proxy", 0)]) as link:
        stub, given = GenerationServiceStub(link), {"text": "x"}
        batch = stub.Generate(fmaas.BatchedGenerationRequest(requests=[given], params=parameters))
        stream = stub.GenerateStream(
            fmaas.SingleGenerationRequest(request=given, params=parameters)
        )
        for parts in batch.responses, list(stream):
            assert "".join(part.text for part in parts) == text
            assert (parts[-1].stop_reason, parts[-1].stop_sequence) == (fmaas.STOP_SEQUENCE, stop)


@both_routes
@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        (OBJECT | {"stop": '"'}, "{", "length"),
        (OBJECT | {"stop": "}"}, '{"a": "é"', "length"),
        (OBJECT | {"stop": "}"} | INCLUDE, '{"a": "é"}', "stop"),
        (OBJECT | {"stop": "}~"}, '{"a": "é"}', "stop"),
        ({"response_format": {"type": "json_object"}, "stop": "{"}, "", "length"),
        ({"guided_choice": ["port side"], "stop": " "}, "port", "length"),
        ({"guided_regex": "ab?c", "stop": ["b", "c"]}, "a", "length"),
        (
            {"guided_regex": "é船(;x)?", "stop": ";", "logit_bias": {END_TOKEN: -100}},
            "é船",
            "stop",
        ),
        ({"guided_grammar": WITH_SPECIAL, "stop": "<s>"}, "ab", "length"),
        ({"guided_grammar": WITH_SPECIAL, "stop_token_ids": [1]}, "ab", "length"),
        ({"guided_grammar": WITH_SPECIAL, "stop": "d"} | INCLUDE, "abcd", "stop"),
    ],
    ids=range(11),
)
def test_a_constrained_output_that_a_stop_cut_finishes_with_length(
    tiny_server, path, options, text, reason
):
    assert outcome(tiny_server, path, **options) == (text, reason)


@both_routes
def test_it_is_the_text_that_is_sent_that_has_to_be_complete(tiny_server, tiny_oracle, path):
    (water,) = tiny_oracle.tokenizer.encode(" water", add_special_tokens=False)

    def ended(pattern, **options):
        bias = {water: 100}  # so that the stop string comes inside a token
        return outcome(tiny_server, path, guided_regex=pattern, logit_bias=bias, **options)

    assert ended(" wat(er)?", stop="er") == (" wat", "stop")
    assert ended(" wat(er)?", stop="ter") == (" wa", "length")
    assert ended(" wat(er)?", stop="e", **INCLUDE) == (" wate", "length")
    assert ended(" water", stop_token_ids=[water]) == ("", "length")
    assert ended(" water", stop_token_ids=[water], **INCLUDE) == (" water", "stop")
    assert ended("a( water)?", stop_token_ids=[water]) == ("a", "stop")


@both_routes
def test_each_choice_has_its_own_reason(tiny_server, path):
    pattern = "([a-c]{2}[0-9])+"
    options = {"guided_regex": pattern, "stop": ["a", "7"], "temperature": 50, "n": 16}
    ends = outcomes(tiny_server, path, **options)
    assert ends == [(t, "stop" if re.fullmatch(pattern, t) else "length") for t, _ in ends]
    assert {reason for _, reason in ends} == {"stop", "length"}
    tiny_server.wait_until_idle()


@both_routes
def test_the_stop_token_is_kept_if_asked_for_and_not_hidden(tiny_server, tiny_oracle, path):
    (water,) = tiny_oracle.tokenizer.encode(" water", add_special_tokens=False)
    plain, special = {"logit_bias": {water: 100}}, {"logit_bias": {END_TOKEN: 100}}
    for options, text in (
        (plain, ""),
        (plain | INCLUDE, " water"),
        (plain | INCLUDE | {"ignore_eos": True}, " water"),
        (special | INCLUDE, ""),
        (special | {"skip_special_tokens": False}, ""),
        (special | INCLUDE | {"skip_special_tokens": False}, "</s>"),
    ):
        assert outcome(tiny_server, path, stop_token_ids=[water], **options) == (text, "stop")


def test_min_tokens_keeps_the_end_token_out_under_ignore_eos_too(tiny_server):
    body = greedy("x", 5, min_tokens=3, logit_bias={END_TOKEN: 100}, return_token_ids=True)
    (choice,) = tiny_server.post(COMPLETIONS, **body)["choices"]
    assert [token == END_TOKEN for token in choice["token_ids"]] == [False] * 3 + [True] * 2


def test_a_stop_string_does_not_change_the_logprobs_or_offsets(tiny_server):
    text = "Fresh water 船 and fresh air"
    body = greedy(
        "x", 99, ignore_eos=False, guided_grammar=f"start: {json.dumps(text)}", logprobs=2
    )
    (plain,) = tiny_server.post(COMPLETIONS, **body)["choices"]
    # It holds the whole text back, and never matches.
    (held,) = tiny_server.post(COMPLETIONS, **body, stop=text + "~")["choices"]
    assert held == plain
    tokens, offsets = plain["logprobs"]["tokens"][:-1], plain["logprobs"]["text_offset"][:-1]
    for token, offset in zip(tokens, offsets, strict=True):
        assert text.startswith("" if token.startswith("bytes:") else token, offset)
    assert text.index("船") in offsets
