"""Over HTTP, in float32, a server gives transformers' tokens however it is made to compute them."""

import pytest

from tests.support.checkpoints import save_tiny_llama
from tests.support.local_shard import logprob_error
from tests.support.oracle import TOLERANCE, Oracle, random_prompt
from tests.support.server import ForkedServer, scored, tokens_and_logprobs

LENGTHS = (1, 2, 31, 32, 33, 64, 257, 700, 2000)
PROSE = (
    "In 1876 Parliament required every British merchant ship to carry a mark on her side, showing "
    "how deep she could safely be loaded. Owners had been sending overloaded and overinsured ships "
    "to sea, and sailors who refused to board them could be imprisoned.\n\n"
    "def draught(cargo, area):\n    return cargo / (area * 1.025)  # metres, in salt water\n\n"
    "The Board of Trade did not fix the position of the line until 1890. Until then, one captain "
    "is said to have painted it on the funnel. Today the mark shows separate limits for summer, "
    "winter, tropical and fresh water, because a hull floats higher where the water is denser."
)


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def check_every_way(server, oracle, lengths, count=8):
    def prompts(seed):
        return [random_prompt(length, oracle.model.config.vocab_size, seed) for length in lengths]

    def check(prompt, response):
        oracle.check_greedy(prompt, *tokens_and_logprobs(response))
        return response["usage"]["prompt_tokens_details"]["cached_tokens"]

    for prompt in prompts("alone"):
        assert check(prompt, server.post("/v1/completions", **scored(prompt, count))) == 0
        cached = check(prompt, server.post("/v1/completions", **scored(prompt, count)))
        assert cached == (len(prompt) - 1) // 32 * 32

    # More than a batch holds, half of them sharing their start with one that is still running.
    batch = prompts("together")
    batch += [prompt[: len(prompt) // 2] + prompt[:1] for prompt in batch]
    responses = server.post_all("/v1/completions", [scored(prompt, count) for prompt in batch])
    for prompt, (_, response) in zip(batch, responses, strict=True):
        check(prompt, response)

    prompt = prompts("alone")[-2]
    response = server.post("/v1/completions", **scored(prompt, 0, echo=True))
    expected = [None, *(pytest.approx(x, abs=TOLERANCE) for x in oracle.logprobs_of(prompt))]
    assert tokens_and_logprobs(response) == (prompt, expected)
    server.wait_until_idle()


def start(model, shards, step_tokens, **flags):
    limits = {"max_batch_size": 8, "max_total_tokens": 2048, "max_batch_total_tokens": 8192}
    return ForkedServer(
        model,
        dtype="float32",
        num_shard=shards,
        max_batch_prefill_tokens=step_tokens,
        **limits | flags,
    )


@pytest.mark.parametrize(("shards", "step_tokens"), [(1, 2048), (1, 37), (2, 512), (3, 100)])
def test_tiny_model(tiny_model, tiny_oracle, shards, step_tokens):
    with start(tiny_model, shards, step_tokens) as server:
        assert len(server.children("plimsoll_shard")) == shards
        check_every_way(server, tiny_oracle, LENGTHS)


def test_more_shards_than_kv_heads_with_biases_and_tied_embeddings(tmp_path):
    changes = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    model = save_tiny_llama(tmp_path, num_key_value_heads=1, **changes)
    with start(model, 2, 64, kernels="reference") as server:
        assert "reference back end" in server.log
        check_every_way(server, Oracle(model), (1, 33, 200))


@pytest.mark.parametrize("model", ["tiny", soak("real")])
def test_plans_that_reach_the_ranks_in_different_orders(request, model):
    folder = request.getfixturevalue(f"{model}_model")
    with start(folder, 3, 64, inject="reordered_plans") as server:
        check_every_way(server, Oracle(folder), (1, 33, 257, 700))
        assert server.log.count("is overtaken") > 10


@pytest.mark.parametrize(
    ("shards", "step_tokens", "lengths"),
    [
        (1, 200, (1, 33, 300)),
        soak(1, 2048, LENGTHS),
        soak(1, 200, LENGTHS),
        soak(2, 512, LENGTHS),
        soak(3, 512, LENGTHS),
    ],
)
def test_real_model(real_model, shards, step_tokens, lengths):
    oracle = Oracle(real_model)
    with start(real_model, shards, step_tokens) as server:
        check_every_way(server, oracle, lengths)
        response = server.post("/v1/completions", **scored(PROSE, 24))
        oracle.check_greedy(oracle.tokenizer.encode(PROSE), *tokens_and_logprobs(response))


@pytest.mark.parametrize("kernels", ["auto", soak("portable"), soak("reference")])
def test_bfloat16_errs_little_more_than_in_transformers(real_model, kernels):
    tokens = Oracle(real_model).tokenizer.encode(PROSE)
    ours, theirs = logprob_error(real_model, tokens, "bfloat16", kernels)
    print(f"mean logprob error with {kernels} kernels: {ours:.4f}; in transformers: {theirs:.4f}")
    assert 0 < ours <= 1.5 * theirs


def test_the_real_model_answers_a_question(real_server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    *chunks, done = real_server.stream(
        "/v1/chat/completions", messages=messages, temperature=0, stream=True
    )
    assert "Paris" in "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")
