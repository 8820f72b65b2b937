import pytest

from tests.support.checkpoints import END_TOKEN
from tests.support.oracle import TOLERANCE

PROMPT = "The line on a ship 🚢"


def generate(server, inputs=PROMPT, **parameters):
    return server.post("/generate", inputs=inputs, parameters={"max_new_tokens": 12} | parameters)


def test_details_hold_transformers_tokens_and_logprobs(tiny_server, tiny_oracle):
    response = generate(tiny_server, decoder_input_details=True, top_n_tokens=3)
    details, prompt = response["details"], tiny_oracle.tokenizer.encode(PROMPT)
    ids, logprobs = ([token[key] for token in details["tokens"]] for key in ("id", "logprob"))
    tiny_oracle.check_greedy(prompt, ids, logprobs, is_processed=True)
    assert response["generated_text"] == tiny_oracle.tokenizer.decode(ids, skip_special_tokens=True)
    summary = details["finish_reason"], details["generated_tokens"], details["seed"]
    assert summary == ("length", 12, None)
    assert [top[0]["id"] for top in details["top_tokens"]] == ids
    assert {len(top) for top in details["top_tokens"]} == {3}

    assert [token["id"] for token in details["prefill"]] == prompt
    assert "".join(token["text"] for token in details["prefill"]) == "<s>" + PROMPT
    first, *rest = [token["logprob"] for token in details["prefill"]]
    assert (first, rest) == (None, pytest.approx(tiny_oracle.logprobs_of(prompt), abs=TOLERANCE))


def test_a_stream_joins_into_the_unary_response(tiny_server):
    parameters = {"max_new_tokens": 40, "details": True, "seed": 2**64 - 1, "temperature": 0.9}
    unary = generate(tiny_server, **parameters)
    *early, last = events = tiny_server.stream(
        "/generate_stream", inputs=PROMPT, parameters=parameters
    )
    assert [event["token"] for event in events] == unary["details"]["tokens"]
    assert [event["index"] for event in events] == list(range(1, len(events) + 1))
    assert {(event["generated_text"], event["details"]) for event in early} == {(None, None)}
    assert last["generated_text"] == unary["generated_text"]
    assert last["details"]["seed"] == 2**64 - 1
    assert last["details"]["generated_tokens"] == len(events)


def test_a_reported_seed_repeats_the_output_and_another_does_not(tiny_server):
    first = generate(tiny_server, do_sample=True, details=True)
    seed = first["details"]["seed"]
    assert generate(tiny_server, do_sample=True, details=True, seed=seed) == first
    assert len({generate(tiny_server, top_k=50, seed=s)["generated_text"] for s in range(4)}) == 4


def test_a_stop_sequence_stays_in_the_text(tiny_server):
    text = generate(tiny_server, max_new_tokens=30)["generated_text"]
    stop = text[10:13]
    response = generate(tiny_server, max_new_tokens=30, stop=["never", stop], details=True)
    assert response["generated_text"] == text[: text.index(stop) + 3]
    assert response["details"]["finish_reason"] == "stop_sequence"
    at_the_limit = {"max_new_tokens": response["details"]["generated_tokens"], "details": True}
    assert (
        generate(tiny_server, stop=[stop], **at_the_limit)["details"]["finish_reason"] == "length"
    )


def test_the_end_token_is_counted_but_not_shown(tiny_server):
    responses = (
        generate(tiny_server, max_new_tokens=1000, temperature=100, seed=seed, details=True)
        for seed in range(20)
    )
    response = next(
        response for response in responses if response["details"]["finish_reason"] == "eos_token"
    )
    last = response["details"]["tokens"][-1]
    assert (last["id"], last["text"], last["special"]) == (END_TOKEN, "</s>", True)
    assert "</s>" not in response["generated_text"]


def test_best_of_puts_the_likeliest_first(tiny_server):
    details = generate(tiny_server, do_sample=True, best_of=4, details=True)["details"]
    means = [
        sum(token["logprob"] for token in each["tokens"]) / each["generated_tokens"]
        for each in [details, *details["best_of_sequences"]]
    ]
    assert len(set(means)) == 4
    assert means[0] == max(means)


def test_truncate_keeps_bos_and_the_end_and_the_full_text_keeps_it_all(tiny_server, tiny_oracle):
    inputs = "water é " * 3000 + PROMPT
    response = generate(
        tiny_server, inputs, truncate=5, decoder_input_details=True, return_full_text=True
    )
    kept = [token["id"] for token in response["details"]["prefill"]]
    bos, *ids = tiny_oracle.tokenizer.encode(inputs)
    assert kept == [bos, *ids[-4:]]
    assert response["generated_text"].startswith(inputs)


def test_headers(tiny_server, tiny_oracle):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3}}
    headers = tiny_server.http.post("/generate", json=body).headers
    assert int(headers["x-prompt-tokens"]) == len(tiny_oracle.tokenizer.encode(PROMPT))
    assert (headers["x-generated-tokens"], headers["x-compute-characters"]) == ("3", "20")
    parts = [int(headers[f"x-{part}-time"]) for part in ("validation", "queue", "inference")]
    assert 0 <= int(headers["x-total-time"]) - sum(parts) <= 2  # each is rounded down


def test_info_models_and_metrics(tiny_server):
    info = tiny_server.info
    assert (info["model_id"], info["model_dtype"]) == ("tiny", "torch.float32")
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (2047, 2048)
    assert info["max_batch_total_tokens"] == 16_384
    assert tiny_server.http.get("/v1/models").json()["data"][0]["id"] == "tiny"

    names = "tgi_request_count", "tgi_request_success", "plimsoll_generated_tokens_total"
    before = [tiny_server.metric(name) for name in names]
    generate(tiny_server)
    tiny_server.http.post("/generate", json={})
    assert [tiny_server.metric(n) - b for n, b in zip(names, before, strict=True)] == [2, 1, 12]


@pytest.mark.parametrize(
    ("prompt_tokens", "limit", "generated"),
    [(1024, 10**6, 1024), (1025, 1024, None), (2000, 48, 48), (2000, 49, None)],
)
def test_a_limit_past_the_context_is_accepted_if_tgis_first_1024_tokens_fit(
    tiny_server, prompt_tokens, limit, generated
):
    # The grammar keeps the end token away.
    grammar = {"type": "regex", "value": "[0-9]{5000}"}
    parameters = {"truncate": prompt_tokens, "max_new_tokens": limit, "grammar": grammar}
    body = {"inputs": "1" * 3000, "parameters": parameters | {"details": True}}
    response = tiny_server.http.post("/generate", json=body)
    if generated is None:
        assert response.status_code == 422
        assert "`max_new_tokens`" in response.text
        assert "context_length_exceeded" in response.text
    else:
        details = response.json()["details"]
        assert (details["generated_tokens"], details["finish_reason"]) == (generated, "length")
