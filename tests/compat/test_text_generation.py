"""TGI's own Python client, which parses every response into strict models."""

import json
import re

import pytest

from tests.compat.environments import drive
from tests.support.oracle import TOLERANCE
from tests.support.server import PATIENCE

pytestmark = pytest.mark.compat
both_clients = pytest.mark.parametrize("kind", ["Client", "AsyncClient"])


@pytest.fixture
def call(server):
    def call(method, kind="Client", **options):
        return drive("call_text_generation", server.url, PATIENCE, kind, method, options)

    return call


def column(tokens, name):
    return [token[name] for token in tokens]


@both_clients
def test_generate_with_details(call, example, kind):
    options = {"max_new_tokens": example.count, "decoder_input_details": True, "top_n_tokens": 3}
    response = call("generate", kind, prompt=example.prompt, **options)
    details = response["details"]
    assert response["generated_text"] == example.text
    assert (details["finish_reason"], details["seed"]) == ("length", None)
    assert details["generated_tokens"] == example.count
    assert column(details["prefill"], "id") == example.prompt_ids
    assert column(details["tokens"], "id") == example.ids
    assert column(details["prefill"] + details["tokens"], "logprob") == pytest.approx(
        [None, *example.prompt_logprobs, *example.logprobs], abs=TOLERANCE
    )
    assert [(len(top), top[0]["id"]) for top in details["top_tokens"]] == [
        (3, token) for token in example.ids
    ]


@both_clients
def test_generate_stream(call, example, kind):
    events = call("generate_stream", kind, prompt=example.prompt, max_new_tokens=example.count)
    tokens = column(events, "token")
    assert column(tokens, "id") == example.ids
    assert "".join(column(tokens, "text")) == example.text
    assert column(events, "generated_text") == [None] * (example.count - 1) + [example.text]
    details = {"finish_reason": "length", "generated_tokens": example.count, "seed": None}
    assert events[-1]["details"] == details


def test_truncation_a_stop_sequence_and_the_full_text(call, example):
    prompt = "Forget this part.\n" + example.prompt
    options = {"stop_sequences": ["Paris"], "return_full_text": True, "decoder_input_details": True}
    response = call("generate", prompt=prompt, truncate=len(example.prompt_ids), **options)
    assert response["generated_text"] == prompt + " Paris"
    assert response["details"]["finish_reason"] == "stop_sequence"
    assert column(response["details"]["prefill"], "id") == example.prompt_ids


def test_the_seed_it_is_told_repeats_a_sample(call):
    options = {"prompt": "Once upon a time", "temperature": 1.2, "top_k": 50, "top_p": 0.95}
    options |= {"typical_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.5}
    first = call("generate", **options)
    seed = first["details"]["seed"]
    last = call("generate_stream", seed=seed, **options)[-1]
    assert (last["generated_text"], last["details"]["seed"]) == (first["generated_text"], seed)


def test_best_of(call, example):
    response = call("generate", prompt=example.prompt, do_sample=True, best_of=3, max_new_tokens=6)
    sequences = [response["details"], *response["details"]["best_of_sequences"]]
    means = [sum(column(s["tokens"], "logprob")) / s["generated_tokens"] for s in sequences]
    assert len(set(column(sequences, "seed"))) == 3
    assert means[0] == pytest.approx(max(means))


def test_grammars(call):
    pattern = r"[0-9]{3}-[0-9]{4}"
    response = call("generate", prompt="Call me on ", grammar={"type": "regex", "value": pattern})
    assert re.fullmatch(pattern, response["generated_text"])
    assert response["details"]["finish_reason"] == "eos_token"

    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Paris"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    grammar = {"type": "json", "value": schema}
    response = call("generate", prompt="The capital of France, as JSON: ", grammar=grammar)
    assert json.loads(response["generated_text"]) == {"city": "Paris"}


@both_clients
def test_chat(call, oracle, kind):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    response = call("chat", kind, messages=messages, temperature=0, max_tokens=6)
    (choice,) = response["choices"]
    assert choice["message"]["content"] == oracle.tokenizer.decode(oracle.generate(prompt, 6)[0])
    assert choice["finish_reason"] == "length"
    assert response["usage"]["total_tokens"] == len(prompt) + 6


@both_clients
@pytest.mark.parametrize("method", ["generate", "generate_stream"])
def test_a_refusal_is_its_validation_error(call, kind, method):
    message = call(method, kind, prompt="Hello", max_new_tokens=9999)["validation_error"]
    assert message.startswith("Input validation error: ")
    assert "max_new_tokens" in message
