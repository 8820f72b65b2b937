"""`prompt_logprobs`, `logprob_token_ids` and `allowed_token_ids`, against transformers."""

import random

import pytest

from tests.support.checkpoints import END_TOKEN, VOCAB_SIZE
from tests.support.oracle import TOLERANCE, random_prompt
from tests.support.server import ForkedServer, greedy, scored, tokens_and_logprobs

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
USER = [{"role": "user", "content": "Is the hull sound? 龘"}]
LABELS = [301, 7, 499, 300]


@pytest.fixture(scope="module")
def crowded(tiny_model):
    """Two shards that draft, split prompts over steps, and have too small a pool."""
    flags = {"max_total_tokens": 256, "max_batch_total_tokens": 256, "max_batch_prefill_tokens": 64}
    with ForkedServer(tiny_model, num_shard=2, speculate=3, **flags) as server:
        yield server


def close_to(expected):
    return pytest.approx(expected, abs=TOLERANCE)


def check_labels(oracle, prompt, output, listed, labels):
    """`listed` has, for each output token, pairs of a token's name and its logprob."""
    rows = oracle.logprobs(prompt + output)[len(prompt) - 1 : -1]
    for token, pairs, row in zip(output, listed, rows, strict=True):
        ids = list(dict.fromkeys([token, *labels]))
        assert [name for name, _ in pairs] == [f"token_id:{each}" for each in ids]
        assert [logprob for _, logprob in pairs] == close_to(row[ids].tolist())


def check_prompt(oracle, prompt, entries, top_tokens):
    assert entries[0] is None
    for token, entry, row in zip(
        prompt[1:], entries[1:], oracle.logprobs(prompt)[:-1], strict=True
    ):
        ids = list(map(int, entry))
        assert ids[0] == token
        assert [each["logprob"] for each in entry.values()] == close_to(row[ids].tolist())
        ranks = {each["rank"] for each in entry.values()}
        assert ranks == {entry[str(token)]["rank"], *range(1, top_tokens + 1)}
        ordered = row.sort(descending=True).values
        for each in entry.values():
            assert each["logprob"] == close_to(float(ordered[each["rank"] - 1]))


def check_completion(oracle, body, response):
    prompt = body["prompt"]
    assert len(response["choices"]) == body.get("n", 1)
    for index, choice in enumerate(response["choices"]):
        output, logprobs = tokens_and_logprobs(response, index)
        assert logprobs == close_to(oracle.logprobs_of(prompt + output)[-len(output) :])
        assert set(output) <= set(body.get("allowed_token_ids", output))
        if labels := body.get("logprob_token_ids"):
            listed = [top.items() for top in choice["logprobs"]["top_logprobs"]]
            check_labels(oracle, prompt, output, listed, labels)
        if "prompt_logprobs" in body:
            check_prompt(oracle, prompt, choice["prompt_logprobs"], body["prompt_logprobs"])
        else:
            assert "prompt_logprobs" not in choice


def mixed_bodies():
    pick, stem = random.Random(0), random_prompt(40, VOCAB_SIZE)
    for seed in range(12):
        options = {"seed": seed, "temperature": pick.choice([0, 1]), "n": pick.choice([1, 1, 2])}
        if seed % 4 == 3:
            options["guided_regex"], options["ignore_eos"] = "[a-c]{99}", False
        elif seed % 4:  # a random model repeats itself if it has only a few tokens to choose from
            options["allowed_token_ids"] = pick.sample(range(200, 300), 2)
        if seed % 3:
            options["logprob_token_ids"] = pick.choices(
                range(VOCAB_SIZE), k=pick.choice([2, 9, 300])
            )
        if seed % 5 < 3:
            options["prompt_logprobs"] = seed % 5
        prompt = stem + random_prompt(pick.randint(1, 30), VOCAB_SIZE, seed)
        yield scored(
            prompt, pick.choice([20, 90]), logprobs=pick.randint(0, 2), stop="never said", **options
        )


@pytest.mark.parametrize("name", ["tiny_server", "crowded"])
def test_a_mixed_batch_agrees_with_transformers(request, tiny_oracle, name):
    server, bodies = request.getfixturevalue(name), list(mixed_bodies())
    # Outputs that end at once make admission keep little headroom for those that might.
    brief = greedy([5], 200, stop_token_ids=[9], allowed_token_ids=[9])
    server.post_all(COMPLETIONS, 100 * [brief] if name == "crowded" else [])
    responses = server.post_all(COMPLETIONS, bodies)
    for body, (status, response) in zip(bodies, responses, strict=True):
        assert status == 200, response
        check_completion(tiny_oracle, body, response)
    assert any(each["usage"]["prompt_tokens_details"]["cached_tokens"] for _, each in responses)
    if name == "crowded":
        assert server.metric("plimsoll_parkings_total")
    server.wait_until_idle()


def test_labels_follow_accepted_and_rejected_drafts(crowded, tiny_oracle):
    def counts():
        return [crowded.metric(f"plimsoll_{kind}_tokens_total") for kind in ("drafted", "accepted")]

    before = counts()
    body = scored([5, 6], 100, n=2, allowed_token_ids=[300, 301], logprob_token_ids=LABELS)
    check_completion(tiny_oracle, body, crowded.post(COMPLETIONS, **body))
    drafted, accepted = (now - then for now, then in zip(counts(), before, strict=True))
    assert 0 < accepted < drafted


def test_one_call_gives_the_likeliest_label_and_the_logprob_of_each(tiny_server, tiny_oracle):
    options = {"allowed_token_ids": LABELS[:2], "logprob_token_ids": LABELS, "logprobs": True}
    options |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "top_logprobs": 5}
    body = {"messages": USER, "max_tokens": 3, "temperature": 0, "n": 2} | options
    response = tiny_server.post(CHAT, **body, prompt_logprobs=2)
    prompt = response["prompt_token_ids"]
    check_prompt(tiny_oracle, prompt, response["prompt_logprobs"], 2)
    texts = [
        entry[str(id_)]["decoded_token"]
        for id_, entry in zip(prompt[1:], response["prompt_logprobs"][1:], strict=True)
    ]
    assert "".join(texts) == tiny_oracle.tokenizer.decode(prompt[1:])
    assert "" in texts, "a character of several tokens"

    *chunks, _ = tiny_server.stream(CHAT, **body, stream=True, prompt_logprobs=0)
    parts = [choice for chunk in chunks for choice in chunk["choices"]]
    row = tiny_oracle.logprobs(prompt)[-1]
    for choice in response["choices"]:
        assert choice["token_ids"][0] == max(LABELS[:2], key=row.__getitem__)
        streamed = [
            part["logprobs"]["content"][0] for part in parts if part["index"] == choice["index"]
        ]
        for content in choice["logprobs"]["content"], streamed:
            listed = [
                [(top["token"], top["logprob"]) for top in each["top_logprobs"]] for each in content
            ]
            check_labels(tiny_oracle, prompt, choice["token_ids"], listed, LABELS)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_echo_has_the_likeliest_tokens_and_its_output_the_labels(
    tiny_server, tiny_oracle, is_streamed
):
    prompt = random_prompt(9, VOCAB_SIZE)
    body = scored(prompt, 4, n=2, echo=True, logprobs=1, logprob_token_ids=LABELS)
    if is_streamed:
        *chunks, _ = tiny_server.stream(COMPLETIONS, **body, stream=True)
    else:
        chunks = [tiny_server.post(COMPLETIONS, **body, prompt_logprobs=4)]
        check_prompt(tiny_oracle, prompt, chunks[0]["choices"][1]["prompt_logprobs"], 4)
    parts = [c["logprobs"] for chunk in chunks for c in chunk["choices"] if c["index"] == 1]
    tokens = [int(name.removeprefix("token_id:")) for part in parts for name in part["tokens"]]
    tops = [top for part in parts for top in part["top_logprobs"]]
    check_labels(tiny_oracle, prompt, tokens[9:], [top.items() for top in tops[9:]], LABELS)
    for token, top, row in zip(prompt[1:], tops[1:], tiny_oracle.logprobs(prompt), strict=False):
        ids = {token, int(row.argmax())}
        assert top == close_to({f"token_id:{each}": float(row[each]) for each in ids})


def test_each_choice_has_its_own_prompts_logprobs(tiny_server, tiny_oracle):
    prompts = [random_prompt(65, VOCAB_SIZE, seed) for seed in (71, 72)]
    response = tiny_server.post(COMPLETIONS, **scored(prompts, 1, n=3, prompt_logprobs=0))
    for choice in response["choices"]:
        check_prompt(tiny_oracle, prompts[choice["index"] // 3], choice["prompt_logprobs"], 0)


def test_bias_and_min_tokens_choose_among_the_allowed_tokens(tiny_server, tiny_oracle):
    bias = {9: 100, END_TOKEN: 60, 300: 30}
    options = {"allowed_token_ids": [END_TOKEN, 300, 301], "logprob_token_ids": [9, END_TOKEN]}
    body = scored([5, 6], 9, logit_bias=bias, min_tokens=3, ignore_eos=False, **options)
    response = tiny_server.post(COMPLETIONS, **body)
    assert tokens_and_logprobs(response)[0] == [300, 300, 300, END_TOKEN]
    check_completion(tiny_oracle, body, response)


TOOLS = [{"type": "function", "function": {"name": "load"}}]
REFUSALS = [
    ("allowed_token_ids", [], {}, "cannot be empty"),
    ("allowed_token_ids", [VOCAB_SIZE], {}, "from 0 to 499"),
    ("allowed_token_ids", [5] * 1025, {}, "at most 1024"),
    ("allowed_token_ids", [VOCAB_SIZE - 1], {}, "never generates"),
    ("allowed_token_ids", [5], {"guided_regex": "a"}, "combined with `guided_regex`"),
    ("allowed_token_ids", [END_TOKEN, 5], {"min_tokens": 1, "stop_token_ids": [5]}, "`min_tokens`"),
    ("logprob_token_ids", [5], {}, "needs `logprobs`"),
    ("logprob_token_ids", [-1], {"logprobs": 1}, "from 0 to 499"),
    ("logprob_token_ids", [5] * 513, {"logprobs": 1}, "at most 512"),
    ("prompt_logprobs", 21, {}, "at most 20"),
    ("prompt_logprobs", -1, {}, "whole vocabulary"),
    ("prompt_logprobs", 1, {"stream": True}, "in a stream"),
]


@pytest.mark.parametrize(
    ("path", "name", "value", "others", "reason"),
    [
        *((path, *refusal) for path in (COMPLETIONS, CHAT) for refusal in REFUSALS),
        (CHAT, "allowed_token_ids", [5], {"tools": TOOLS}, "combined with `tools`"),
        (COMPLETIONS, "logprob_token_ids", [5], {"echo": True, "max_tokens": 0}, "cannot be 0"),
        ("/v1/responses", "logprob_token_ids", [5], {"max_tokens": None}, "Use /v1/chat"),
        ("/v1/messages", "prompt_logprobs", 0, {}, "Use /v1/chat"),
    ],
)
def test_refused_by_name(tiny_server, path, name, value, others, reason):
    body = {"prompt": "x", "messages": USER, "max_tokens": 2}
    body = ({"input": "x"} if path == "/v1/responses" else body) | others | {name: value}
    response = tiny_server.http.post(path, json=body)
    message = response.json()["error"]["message"]
    assert (response.status_code, f"`{name}`" in message, reason in message) == (400, True, True), (
        message
    )


def test_labels_count_towards_a_requests_memory(tiny_server):
    body = scored([[5]] * 32, 2000, n=4, logprob_token_ids=list(range(VOCAB_SIZE)))
    assert "max_call_bytes" in tiny_server.http.post(COMPLETIONS, json=body).text
