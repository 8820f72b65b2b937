"""Models with a recurrent state on real servers: what is reused, and that it changes no result."""

import pytest

from tests.support.checkpoints import CORPUS, VOCAB_SIZE
from tests.support.families import save_family
from tests.support.oracle import Oracle, random_prompt
from tests.support.server import ForkedServer, scored, tokens_and_logprobs

BLOCK = 32
# As Qwen's does, it opens a thought for the new turn, and leaves that out of past turns.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n<think>\n\n</think>\n\n{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe")


@pytest.fixture(scope="module")
def server(folder):
    flags = {"max_batch_prefill_tokens": 128, "max_batch_size": 16, "max_batch_total_tokens": 16384}
    with ForkedServer(folder, chat_template=TEMPLATE, speculate=4, **flags) as server:
        yield server


def computed(reply):
    usage = reply["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def chat(messages):
    return {"messages": messages, "max_tokens": 6, "temperature": 0, "logprobs": True}


def test_each_turn_of_a_conversation_computes_little_more_than_its_new_tokens(server):
    messages, length = [], 0
    for turn in range(10):
        messages.append({"role": "user", "content": CORPUS[turn % 4][turn:]})
        reply = server.post("/v1/chat/completions", **chat(messages))
        new, length = reply["usage"]["prompt_tokens"] - length, reply["usage"]["prompt_tokens"]
        assert computed(reply) < new + 2 * BLOCK
        answer = reply["choices"][0]
        messages.append({"role": "assistant", "content": "Aye."})
    assert length > 10 * BLOCK
    afresh = server.post("/v1/chat/completions", **chat(messages[:-1]), cache_salt="another")
    assert computed(afresh) == length
    assert afresh["choices"][0] == answer


@pytest.mark.parametrize("arrive_together", [True, False])
def test_sixteen_requests_with_one_system_prompt_compute_it_once(server, arrive_together):
    system = {"role": "system", "content": f"{arrive_together} {' '.join(CORPUS)}"}
    bodies = [chat([system, {"role": "user", "content": f"{n}?"}]) for n in range(16)]
    if arrive_together:
        replies = [reply for _, reply in server.post_all("/v1/chat/completions", bodies)]
    else:
        replies = [server.post("/v1/chat/completions", **body) for body in bodies]
    *others, first = sorted(map(computed, replies))
    assert first > 8 * BLOCK
    assert max(others) < 2 * BLOCK


def test_each_of_n_choices_goes_on_from_the_prompts_state(server, folder):
    prompt, oracle = random_prompt(150, VOCAB_SIZE), Oracle(folder)
    body = scored(prompt, 8) | {"n": 4, "temperature": 1, "seed": 1}
    choices = server.post("/v1/completions", **body)["choices"]
    outputs = [tokens_and_logprobs({"choices": [each]}) for each in choices]
    assert len({tuple(tokens) for tokens, _ in outputs}) > 1
    for tokens, logprobs in outputs:
        assert logprobs == pytest.approx(oracle.logprobs_of([*prompt, *tokens])[-8:], abs=1e-3)
