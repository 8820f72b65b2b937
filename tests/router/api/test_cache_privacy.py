"""What a request can learn from the prefix cache of the prompts that others have sent."""

from array import array

import pytest

from tests.router.api.outcomes import CHAT, COMPLETIONS
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.oracle import random_prompt
from tests.support.server import ForkedServer, greedy


def cached(server, prompt, **options):
    usage = server.post(COMPLETIONS, **greedy(prompt, 1, **options))["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_only_requests_with_the_same_salt_share_blocks(tiny_server):
    prompt = random_prompt(70, VOCAB_SIZE, "salted")
    salts = ["a", "b", None, "é" * 1024]
    assert [cached(tiny_server, prompt, cache_salt=salt) for salt in salts] == [0] * 4
    assert [cached(tiny_server, prompt, cache_salt=salt) for salt in salts] == [64] * 4


def test_a_salt_cannot_stand_in_for_the_first_block_of_a_prompt(tiny_server):
    first, rest = list(range(40, 72)), random_prompt(40, VOCAB_SIZE, "after the first block")
    cached(tiny_server, first + rest)
    assert cached(tiny_server, rest, cache_salt=array("i", first).tobytes().decode()) == 0


@pytest.fixture(scope="module")
def open_server(tiny_model):
    with ForkedServer(tiny_model, hostname="0.0.0.0", max_batch_total_tokens=1024) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        (COMPLETIONS, {"prompt": "1 " * 99}),
        (CHAT, {"messages": [{"role": "user", "content": "1 " * 99}]}),
        ("/invocations", {"prompt": "2 " * 99}),
    ],
    ids=range(3),
)
def test_an_open_server_reports_cached_tokens_only_with_a_salt(open_server, path, prompt):
    def details(**options):
        body = prompt | {"max_tokens": 2} | options
        usage = open_server.post(path, **body)["usage"]
        every = {"include_usage": True, "continuous_usage_stats": True}
        *chunks, _ = open_server.stream(path, **body, stream=True, stream_options=every)
        usages = [usage, *(chunk["usage"] for chunk in chunks)]
        return usage["prompt_tokens"], [each.get("prompt_tokens_details") for each in usages]

    for _ in range(2):
        assert not any(details()[1])
    length, (first, *later) = details(cache_salt="mine")
    assert first == {"cached_tokens": 0}
    assert {each["cached_tokens"] for each in later} == {(length - 1) // 32 * 32}


def test_an_open_servers_responses_have_no_cached_tokens_without_a_salt(open_server):
    def count(**options):
        body = {"input": "3 " * 99, "max_output_tokens": 1} | options
        usage = open_server.post("/v1/responses", **body)["usage"]
        return usage["input_tokens_details"]["cached_tokens"]

    assert [count(), count(), count(cache_salt="mine")] == [0, 0, 0]
    assert count(cache_salt="mine") > 0
