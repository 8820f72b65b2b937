"""On a real server, no request waits for another's cost. Waits are counted in steps."""

import re
import socket
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.checkpoints import VOCAB_SIZE, save_tiny_llama
from tests.support.oracle import random_prompt
from tests.support.server import ForkedServer, greedy, http_request, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SLOTS = 8


def chat(text="Hello", **options):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0} | options


class Counted:
    def __init__(self, server, expected_file):
        self.server, self._expected_file = server, expected_file
        self._log_start = 0

    @contextmanager
    def sending(self, *requests):
        """Each is a path and a body. All are queued, in order, by the first one's fourth step."""
        self._expected_file.write_text(str(len(requests)))
        self._log_start = len(self.server.log)
        with ExitStack() as stack:
            for index, (path, body) in enumerate(requests):
                connection = stack.enter_context(socket.create_connection(self.server.address))
                connection.sendall(http_request(path, body))
                wait_until(lambda index=index: f"request {index}: queued" in self._log)
            yield
        wait_until(lambda: not self.server.metric("vllm:num_requests_running"))
        self.server.wait_until_idle()

    def steps_to(self, event, request):
        pattern = rf"request {request}: {event} after (\d+) steps"
        wait_until(lambda: re.search(pattern, self._log), f"the {event} of request {request}")
        return int(re.search(pattern, self._log)[1])

    def order_of(self, event):
        return [int(each) for each in re.findall(rf"request (\d+): {event}", self._log)]

    @property
    def _log(self):
        return self.server.log[self._log_start :]


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fairness")
    model = save_tiny_llama(folder / "model", max_position_embeddings=12_288)
    flags = {"max_batch_total_tokens": 12_288, "max_batch_size": SLOTS}
    env = {"EXPECTED_REQUESTS": folder / "expected"}
    with ForkedServer(model, env=env, inject="counted_steps", **flags) as server:
        assert server.info["max_total_tokens"] == 12_288
        yield Counted(server, folder / "expected")


def test_seven_chats_with_no_token_limit_run_together(counted):
    with counted.sending(*[(CHAT, chat(f"Hello {i}", min_tokens=50)) for i in range(7)]):
        assert max(counted.steps_to("first token", index) for index in range(7)) <= 5


def test_a_chat_gets_a_slot_from_a_request_of_400_prompts(counted):
    prompts = [random_prompt(5, VOCAB_SIZE, seed) for seed in range(400)]
    with counted.sending((COMPLETIONS, greedy(prompts, 1000)), (CHAT, chat(max_tokens=1))):
        assert counted.steps_to("end", 1) <= 5
        assert counted.order_of("end")[0] == 1


def test_a_short_request_passes_a_prompt_of_8000_tokens(counted):
    long, short = greedy(random_prompt(8000, VOCAB_SIZE), 1), greedy([5, 6, 7], 4)
    with counted.sending((COMPLETIONS, long), (COMPLETIONS, short)):
        assert counted.steps_to("first token", 1) <= 5
        counted.steps_to("end", 0)
        assert counted.order_of("end") == [1, 0]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_the_lowest_priority_value_goes_first(counted, path):
    def request(tokens, priority, n=1):
        options = {"max_tokens": tokens, "ignore_eos": True, "priority": priority, "n": n}
        body = chat(**options) if path == CHAT else greedy([5], tokens) | options
        return path, body | {"temperature": 1}

    # The most urgent requests fill the batch, and leave the others one slot to take in turn.
    fillers = [request(1000, -(2**63), n=SLOTS - 1), request(10, -(2**63))]
    priorities = 2**63 - 1, 0, -7, 0, 3
    with counted.sending(*fillers, *[request(5, each) for each in priorities]):
        counted.steps_to("end", 2)
        assert [index - 2 for index in counted.order_of("end") if index >= 2] == [2, 1, 3, 4, 0]
