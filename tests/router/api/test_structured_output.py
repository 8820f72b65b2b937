"""A random model has no wish to write JSON, so whatever form its outputs have is the grammar's."""

import json
import re

import jsonschema
import pytest
import tokenizers

from plimsoll_launcher.bench.costly_requests import exploding_grammar
from tests.support.checkpoints import (
    VOCAB_SIZE,
    save_tiny_llama,
    save_tokenizer,
    sentencepiece_tokenizer,
)
from tests.support.oracle import random_prompt
from tests.support.server import (
    ForkedServer,
    greedy,
    has_halted,
    is_alive,
    scored,
    tokens_and_logprobs,
    wait_until,
)

SHIP = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "masts": {"type": "integer", "minimum": 1, "maximum": 7},
        "holds": {"type": "array", "items": {"$ref": "#/$defs/cargo"}, "maxItems": 3},
    },
    "required": ["name", "masts", "holds"],
    "additionalProperties": False,
    "$defs": {"cargo": {"enum": ["coal", "tea 🍵"]}},
}
USER = [{"role": "user", "content": "Describe a ship."}]


def texts(server, **options):
    response = server.post("/v1/completions", prompt="x", n=8, seed=0, max_tokens=400, **options)
    assert {choice["finish_reason"] for choice in response["choices"]} == {"stop"}
    return [choice["text"] for choice in response["choices"]]


@pytest.mark.parametrize(
    "options",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SHIP}}},
        {"response_format": {"type": "json_object", "value": SHIP}},
        {"guided_json": json.dumps(SHIP)},
        {"structured_outputs": {"json": SHIP}},
    ],
    ids=range(4),
)
def test_every_spelling_of_a_schema(tiny_server, options):
    responses = texts(tiny_server, **options)
    assert len(set(responses)) == 8
    for text in responses:
        jsonschema.validate(json.loads(text), SHIP)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"guided_regex": r" [a-c]{2}-\d{3}é"}, r" [a-c]{2}-[0-9]{3}é"),
        ({"guided_choice": ["x</s>y", "<s>\x7f"]}, "x</s>y|<s>\x7f"),
        (
            {"guided_json": {"type": "integer", "format": "int64", "minimum": 5, "maximum": 2**63}},
            "[0-9]{1,16}",
        ),
        ({"guided_regex": "^(a/b|c\n)$"}, "a/b|c\n"),
        ({"guided_choice": ["port", "port side", 'a "/|\\\n🚢']}, r'port|port side|a "/\|\\\n🚢'),
        (
            {"guided_grammar": 'start: "(" start ")" | "o"'},
            "|".join(rf"\({{{n}}}o\){{{n}}}" for n in range(30)),
        ),
        ({"guided_grammar": 'root ::= "yes" | "no" [0-9]'}, r"yes|no\d"),
    ],
    ids=range(7),
)
def test_patterns_choices_and_grammars(tiny_server, options, pattern):
    responses = texts(tiny_server, temperature=20, **options)
    assert len(set(responses)) > 1
    assert [text for text in responses if not re.fullmatch(pattern, text)] == []


@pytest.mark.parametrize(
    "grammar", [{"type": "json", "value": SHIP}, {"type": "json_schema", "value": {"schema": SHIP}}]
)
def test_tgi(tiny_server, grammar):
    events = tiny_server.stream("/generate_stream", inputs="x", parameters={"grammar": grammar})
    jsonschema.validate(json.loads(events[-1]["generated_text"]), SHIP)


@pytest.mark.parametrize(
    ("kind", "value"), [("regex", "aft"), ("choice", ["aft"]), ("grammar", 'start: "aft"')]
)
def test_the_other_forms_in_tgis_shape(tiny_server, kind, value):
    parameters = {"grammar": {"type": kind, "value": value}}
    assert (
        tiny_server.post("/generate", inputs="x", parameters=parameters)["generated_text"] == "aft"
    )


def test_on_two_shards_with_a_sentencepiece_tokenizer_and_a_pool_that_forces_waiting(tmp_path):
    save_tokenizer(save_tiny_llama(tmp_path), sentencepiece_tokenizer())
    with ForkedServer(tmp_path, num_shard=2, max_batch_total_tokens=512) as server:
        for text in texts(server, guided_json=SHIP):
            jsonschema.validate(json.loads(text), SHIP)
        response = server.post("/v1/chat/completions", messages=USER, guided_regex=" the water")
        assert response["choices"][0]["message"]["content"] == " the water"


def test_a_tokenizer_that_grammars_cannot_use_still_serves_text(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    save_tokenizer(save_tiny_llama(tmp_path), tokenizer)
    with ForkedServer(tmp_path, max_batch_total_tokens=64) as server:
        assert "Structured output and tools will be refused" in server.log
        assert server.post("/v1/completions", **greedy("a", 3))["usage"]["completion_tokens"] == 3
        refusal = server.http.post("/v1/completions", json={"prompt": "a", "guided_regex": "a"})
        assert "`guided_regex` is turned off" in refusal.text


def test_any_mix_of_options_in_one_batch_gives_each_request_what_it_gets_alone(tiny_server):
    mixes = [
        {},
        {"guided_json": SHIP, "ignore_eos": False},
        {"guided_regex": "[a-z ]{50}", "ignore_eos": False, "temperature": 1, "top_p": 0.8},
        {"temperature": 1e-4, "logit_bias": {"7": 3}},
        {"temperature": 2, "top_k": 9, "repetition_penalty": 1.5, "echo": True, "logprobs": 5},
        {"temperature": 1, "typical_p": 0.5, "presence_penalty": 1, "stop": ["e", "a"]},
    ]
    bodies = [
        scored(random_prompt(3 + i, VOCAB_SIZE), 40, seed=i, **mix)
        for i, mix in enumerate(12 * mixes)
    ]
    together = [response for _, response in tiny_server.post_all("/v1/completions", bodies)]
    for body, response in zip(bodies, together, strict=True):
        alone = tiny_server.post("/v1/completions", **body)
        assert tokens_and_logprobs(response) == tokens_and_logprobs(alone)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"guided_regex": "(a"}, "`guided_regex` cannot be used"),
        ({"guided_regex": r"(a)\1"}, "`guided_regex` cannot be used"),
        ({"guided_grammar": "start: missing"}, "`guided_grammar` cannot be used"),
        ({"guided_grammar": "root ::= ("}, "`guided_grammar` cannot be used"),
        ({"guided_json": "{"}, "`guided_json` must hold a JSON schema"),
        ({"guided_json": {"type": "boat"}}, "`guided_json` cannot be used"),
        ({"guided_json": {"$ref": "https://example.invalid/s"}}, "`guided_json` cannot be used"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"guided_json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"guided_json": nested(100)}, "nested more than 100 levels"),
        ({"guided_json": {"const": "x" * 300_000}}, "at most 262144 bytes"),
        ({"guided_json": {"enum": [2**53 + 1]}}, "beyond 2^53 in `enum`"),
        ({"guided_json": {"type": "string", "pattern": "(?<=a)b"}}, "look-around"),
        ({"guided_choice": []}, "`guided_choice` must be a list of one or more"),
        ({"guided_regex": "a", "guided_json": SHIP}, "cannot be combined with"),
        ({"guided_regex": "a", "ignore_eos": True}, "`ignore_eos` cannot be combined"),
        ({"response_format": {"type": "yaml"}}, "`response_format` must have the type"),
        ({"structured_outputs": {"structural_tag": "x"}}, "not supported: structural_tag"),
    ],
    ids=range(18),
)
def test_what_cannot_be_enforced_is_refused(tiny_server, options, complaint):
    response = tiny_server.http.post(
        "/v1/completions", json={"prompt": "x", "stream": True} | options
    )
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]


def test_a_grammar_that_takes_too_much_is_refused_and_harms_no_other(tiny_server):
    long = greedy("x", 1500, guided_regex="[0-9]{1400}", ignore_eos=False)
    expected = tiny_server.post("/v1/completions", **long)["choices"][0]["text"]
    with tiny_server.http.stream(
        "POST", "/v1/completions", json=long | {"stream": True}
    ) as running:
        body = {"prompt": "x", "guided_grammar": exploding_grammar()}
        refusal = tiny_server.http.post("/v1/completions", json=body)
        chunks = [
            json.loads(line[6:]) for line in running.iter_lines() if line.startswith("data: {")
        ]
    assert (refusal.status_code, "too complex" in refusal.text) == (400, True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


@pytest.mark.parametrize("fate", ["kill", "suspend"])
def test_the_grammar_process_is_replaced_if_it_dies_or_hangs(tiny_server, fate):
    process, *_ = tiny_server.children("plimsoll_router.grammar.worker")
    getattr(process, fate)()
    wait_until(lambda: has_halted(process))
    assert set(texts(tiny_server, guided_regex=fate)) == {fate}
    assert not is_alive(process)
