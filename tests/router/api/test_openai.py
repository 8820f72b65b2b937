import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.oracle import TOLERANCE, random_prompt
from tests.support.server import greedy, scored, tokens_and_logprobs

MESSAGES = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "Größe? 🚢 "}]


def complete(server, **body):
    return server.post("/v1/completions", **body)


def test_text_and_token_ids_are_the_same_prompt(tiny_server, tiny_oracle):
    ids = tiny_oracle.tokenizer.encode("Fresh water")
    by_text, by_ids = (complete(tiny_server, **greedy(p, 9)) for p in ("Fresh water", ids))
    assert by_text["choices"] == by_ids["choices"]
    assert by_text["choices"][0]["finish_reason"] == "length"
    assert by_text["usage"]["total_tokens"] == len(ids) + 9


def test_max_tokens_is_16_when_left_out_or_null(tiny_server):
    body = {"prompt": [5] * 2000, "ignore_eos": True}
    assert complete(tiny_server, **body)["usage"]["completion_tokens"] == 16
    assert complete(tiny_server, **body, max_tokens=None)["usage"]["completion_tokens"] == 16


def test_batches_and_choices_are_in_order_and_share_their_prompt(tiny_server):
    prompts = [random_prompt(70, VOCAB_SIZE, "batch"), random_prompt(3, VOCAB_SIZE)]

    def computed():
        drafted = tiny_server.metric("plimsoll_drafted_tokens_total")
        return tiny_server.metric("vllm:iteration_tokens_total_sum") - drafted

    tiny_server.wait_until_idle()
    before = computed()
    response = complete(tiny_server, **greedy(prompts, 6, n=3, temperature=1, seed=7))
    assert 3 * 73 - 2 * 64 < computed() - before <= 3 * 73 - 2 * 64 + 6 * 5
    assert [choice["index"] for choice in response["choices"]] == list(range(6))
    assert (response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"]) == (73, 36)
    singles = [greedy(p, 6, temperature=1, seed=7 + i) for p in prompts for i in range(3)]
    expected = [complete(tiny_server, **body)["choices"][0]["text"] for body in singles]
    assert [choice["text"] for choice in response["choices"]] == expected


@pytest.mark.parametrize("options", [{}, {"echo": True}, {"stop": ["e", "a "]}, {"n": 3}])
def test_a_stream_joins_into_the_unary_response(tiny_server, options):
    body = greedy("Grain 🚢", 30, temperature=1, seed=1, logprobs=2, **options)
    unary = complete(tiny_server, **body)
    *chunks, usage, done = tiny_server.stream(
        "/v1/completions", **body, stream=True, stream_options={"include_usage": True}
    )
    assert (usage["choices"], usage["usage"], done) == ([], unary["usage"], "[DONE]")
    for whole in unary["choices"]:
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == whole["index"]]
        assert "".join(part["text"] for part in parts) == whole["text"]
        *early, last = [part["finish_reason"] for part in parts]
        assert (set(early) - {None}, last) == (set(), whole["finish_reason"])
        for name, column in whole["logprobs"].items():
            assert [item for part in parts for item in part["logprobs"][name]] == column


def test_echo_scores_the_prompt_as_evaluation_harnesses_expect(tiny_server, tiny_oracle):
    prompt = random_prompt(50, VOCAB_SIZE)
    response = complete(tiny_server, **scored(prompt, 1, echo=True, logprobs=1))
    tokens, (first, *logprobs) = tokens_and_logprobs(response)
    assert (tokens[:-1], first) == (prompt, None)
    assert logprobs == pytest.approx(tiny_oracle.logprobs_of(tokens), abs=TOLERANCE)
    assert max(response["choices"][0]["logprobs"]["top_logprobs"][-1].values()) == logprobs[-1]


def test_text_offsets_point_into_the_echoed_text(tiny_server):
    (choice,) = complete(tiny_server, **greedy("Fresh water", 0, echo=True, logprobs=0))["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], tokens[0]) == ("Fresh water", "<s>")
    for token, offset in zip(tokens[1:], offsets[1:], strict=True):
        assert choice["text"][offset:].startswith(token)


def test_stop_strings_are_removed_unless_asked_for(tiny_server):
    text = complete(tiny_server, **greedy("Grain", 30))["choices"][0]["text"]
    stop = text[8:11]
    for include in False, True:
        body = greedy("Grain", 30, stop=stop, include_stop_str_in_output=include)
        (choice,) = complete(tiny_server, **body)["choices"]
        assert choice["text"] == text[: text.index(stop) + 3 * include]
        assert choice["finish_reason"] == "stop"


def test_the_end_token_is_held_back_by_min_tokens_and_passed_by_ignore_eos(tiny_server):
    eager = {"prompt": "x", "max_tokens": 9, "logit_bias": {"2": 100}}
    for options, count in ({}, 1), ({"min_tokens": 4}, 5), ({"ignore_eos": True}, 9):
        assert complete(tiny_server, **eager, **options)["usage"]["completion_tokens"] == count


def test_a_request_that_leaves_no_token_to_choose_fails_with_a_reason(tiny_server):
    body = {"prompt": "x", "min_tokens": 1, "stop_token_ids": list(range(VOCAB_SIZE))}
    assert tiny_server.http.post("/v1/completions", json=body).status_code == 424
    *_, error, done = tiny_server.stream("/v1/completions", **body, stream=True)
    assert ("no token" in error["error"]["message"], done) == (True, "[DONE]")


@pytest.mark.parametrize("is_continued", [False, True])
def test_chat_uses_the_prompt_that_transformers_makes(tiny_server, tiny_oracle, is_continued):
    options = {"continue_final_message": is_continued, "add_generation_prompt": not is_continued}
    prompt = tiny_oracle.tokenizer.apply_chat_template(MESSAGES, return_dict=False, **options)
    assert prompt.count(1) == 1  # the template's BOS, and not the tokenizer's as well
    response = tiny_server.post(
        "/v1/chat/completions", messages=MESSAGES, temperature=0, max_completion_tokens=9, **options
    )
    assert response["usage"]["prompt_tokens"] == len(prompt)
    expected = complete(tiny_server, **greedy(prompt, 9))["choices"][0]["text"]
    assert response["choices"][0]["message"] == {"role": "assistant", "content": expected}


def test_a_chat_stream_with_content_parts_joins_into_the_unary_response(tiny_server):
    body = {"seed": 3, "max_tokens": 25, "logprobs": True, "top_logprobs": 2}
    (whole,) = tiny_server.post("/v1/chat/completions", messages=MESSAGES, **body)["choices"]
    messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    *chunks, _ = tiny_server.stream("/v1/chat/completions", messages=messages, **body, **options)
    parts = [chunk["choices"][0] for chunk in chunks]
    assert parts[0]["delta"]["role"] == "assistant"
    assert "".join(part["delta"]["content"] for part in parts) == whole["message"]["content"]
    assert [part["logprobs"]["content"][0] for part in parts] == whole["logprobs"]["content"]
    assert [c["usage"]["completion_tokens"] for c in chunks] == list(range(1, len(chunks) + 1))
    raw = bytes(byte for entry in whole["logprobs"]["content"] for byte in entry["bytes"])
    assert raw.decode(errors="replace") == whole["message"]["content"]
