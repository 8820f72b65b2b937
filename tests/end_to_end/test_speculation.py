"""`--speculate` on real shards: it changes how soon tokens come, and nothing else."""

import pytest

from plimsoll_router.frontend.api.lazy_json import dumps
from plimsoll_router.memory import WRITE_BYTES
from tests.support.checkpoints import REAL_MODEL, REAL_REVISION, VOCAB_SIZE
from tests.support.oracle import random_prompt
from tests.support.questions import NOVEL, REPEATING, continue_answer
from tests.support.server import ForkedServer, scored, tokens_and_logprobs

DRAFTED, ACCEPTED = "plimsoll_drafted_tokens_total", "plimsoll_accepted_tokens_total"
OPTIONS = {
    "greedy": {},
    "sampled": {"temperature": 0.3, "top_p": 0.9, "seed": 1},
    "penalised": {"repetition_penalty": 1.02, "frequency_penalty": 0.02, "presence_penalty": 0.1},
    "all at once": {"temperature": 0.3, "seed": 2, "frequency_penalty": 0.01, "logprobs": 3},
}


def repetitive(seed, options):
    """A random model repeats itself if it has only a few tokens to choose from."""
    bias = dict.fromkeys(range(300 + seed, 303 + seed), 30)
    return scored(random_prompt(20 + seed, VOCAB_SIZE, seed), 150, logit_bias=bias) | options


def check_same(response, expected):
    tokens, logprobs = tokens_and_logprobs(expected)
    assert tokens_and_logprobs(response) == (tokens, pytest.approx(logprobs, abs=1e-4))
    ours, theirs = (each["choices"][0] for each in (response, expected))
    assert (ours["text"], ours["finish_reason"]) == (theirs["text"], theirs["finish_reason"])
    tops = [pytest.approx(top, abs=1e-4) for top in theirs["logprobs"]["top_logprobs"]]
    assert ours["logprobs"]["top_logprobs"] == tops


@pytest.fixture(scope="module", params=[1, 2], ids=["1 shard", "2 shards"])
def drafting(tiny_model, request):
    flags = {"speculate": 5, "num_shard": request.param, "max_batch_total_tokens": 4096}
    with ForkedServer(tiny_model, **flags) as server:
        yield server


@pytest.mark.parametrize("name", OPTIONS)
def test_tokens_and_logprobs_are_the_same_with_drafts(drafting, tiny_server, name):
    before = drafting.metric(DRAFTED), drafting.metric(ACCEPTED)
    bodies = [repetitive(seed, OPTIONS[name]) for seed in range(4)]
    responses = [drafting.post("/v1/completions", **bodies[0])]
    responses += [response for _, response in drafting.post_all("/v1/completions", bodies[1:])]
    for body, response in zip(bodies, responses, strict=True):
        check_same(response, tiny_server.post("/v1/completions", **body))
    assert 0 < drafting.metric(ACCEPTED) - before[1] < drafting.metric(DRAFTED) - before[0]


@pytest.mark.parametrize("count", range(20, 26))
def test_an_output_ends_where_it_should_inside_a_draft(drafting, tiny_server, count):
    drafted = drafting.metric(DRAFTED)
    body = scored([5, 6], 60, logit_bias={300: 50})
    piece = tiny_server.post("/v1/completions", **body | {"max_tokens": 1})["choices"][0]["text"]
    ends = {"logit_bias": {300: 50, 9: 100}, "stop_token_ids": [9], "min_tokens": count - 1}
    for ending in {"stop": count * piece}, {"max_tokens": count}, ends:
        response = drafting.post("/v1/completions", **body | ending)
        check_same(response, tiny_server.post("/v1/completions", **body | ending))
        assert response["usage"]["completion_tokens"] == count
    assert drafting.metric(DRAFTED) > drafted
    events = drafting.stream("/v1/completions", **body, stream=True)
    assert [event["choices"][0]["text"] for event in events[:-1]] == 60 * [piece]


def test_a_step_that_gives_a_stream_more_than_one_write_loses_nothing(tiny_model, tiny_server):
    body = scored([5, 6], 300, logit_bias={300: 50}, logprobs=20, stream=True, n=2)
    with ForkedServer(tiny_model, speculate=16, max_batch_total_tokens=4096) as server:
        *events, end = server.stream("/v1/completions", **body)
        assert server.metric(ACCEPTED) > 500
    assert 16 * len(dumps(events[9])) > WRITE_BYTES
    whole = tiny_server.post("/v1/completions", **body | {"stream": False})
    for expected in whole["choices"]:
        choices = [
            c for event in events for c in event["choices"] if c["index"] == expected["index"]
        ]
        offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
        assert offsets == expected["logprobs"]["text_offset"]
        assert "".join(choice["text"] for choice in choices) == expected["text"]
    assert end == "[DONE]"


@pytest.mark.soak
def test_the_real_model_gives_the_same_text_with_drafts():
    flags = {"max_total_tokens": 1024, "max_batch_total_tokens": 4096, "no_prefix_caching": True}
    with (
        ForkedServer(REAL_MODEL, revision=REAL_REVISION, **flags) as plain,
        ForkedServer(REAL_MODEL, revision=REAL_REVISION, speculate=8, **flags) as drafting,
    ):
        for question in REPEATING + NOVEL:
            assert continue_answer(drafting, *question) == continue_answer(plain, *question)
        assert drafting.metric(ACCEPTED) > 0
