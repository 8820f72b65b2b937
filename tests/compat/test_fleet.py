"""Two replicas behind the real vllm-router, which routes by prefix."""

import os
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Event
from types import SimpleNamespace

import httpx
import openai
import pytest

from tests.compat.environments import program
from tests.support.server import PATIENCE, ForkedServer, free_port, wait_until

pytestmark = [pytest.mark.compat, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
CONVERSATIONS, BLOCK = 8, 32
# As in docs/deployment.md.
ROUTER_FLAGS = [
    *("--policy", "cache_aware"),
    *("--health-check-interval-secs", "5"),
    *("--cb-failure-threshold", "3"),
]


@pytest.fixture
def fleet(tiny_model, tmp_path):
    (tmp_path / "keys").write_text("search: search-key\nsupport: support-key\n")
    flags = {"api_keys_file": tmp_path / "keys", "max_batch_total_tokens": 32_768}
    with ExitStack() as stack, (tmp_path / "log").open("w") as log:
        replicas = [
            stack.enter_context(
                ForkedServer(tiny_model, served_model_name="tiny", json_output=True, **flags)
            )
            for _ in range(2)
        ]
        port = free_port()
        command = [program("fleet", "vllm-router"), *ROUTER_FLAGS, "--port", str(port)]
        command += ["--prometheus-port", str(free_port()), "--worker-urls"]
        command += [replica.url for replica in replicas]
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        router = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        stack.callback(router.wait)
        stack.callback(router.kill)

        def is_ready():
            assert router.poll() is None, (tmp_path / "log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        wait_until(is_ready, "the router")
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="search-key",
            max_retries=0,
            timeout=PATIENCE,
            http_client=httpx.Client(trust_env=False),
        )
        yield SimpleNamespace(replicas=replicas, client=client)


class Conversation:
    def __init__(self, fleet, index):
        self._fleet = fleet
        self._messages = [{"role": "user", "content": f"{index} is the log of a voyage. " * 6}]
        self.turns = []  # the replica that served each, and whether it reused the turn before
        self._earlier_tokens = 0

    def take_turn(self):
        response = self._fleet.client.chat.completions.create(
            model="tiny", messages=self._messages, max_tokens=30, extra_body={"ignore_eos": True}
        )
        usage, replicas = response.usage, self._fleet.replicas
        logs = wait_until(lambda: [each for each in replicas if response.id in each.log])
        reusable = self._earlier_tokens // BLOCK * BLOCK
        is_hit = usage.prompt_tokens_details.cached_tokens >= reusable > 0
        self.turns.append((replicas.index(logs[0]), is_hit))
        self._earlier_tokens = usage.prompt_tokens
        self._messages += [
            {"role": "assistant", "content": "Aye"},
            {"role": "user", "content": "On"},
        ]


def kill_all(replica):
    """Its connections close."""
    os.killpg(replica.process.pid, signal.SIGKILL)
    replica.process.wait()


def kill_shard(replica):
    """Its front end lives to answer with an error."""
    replica.children("plimsoll_shard")[0].kill()
    replica.process.wait()


@pytest.mark.parametrize("kill", [kill_all, kill_shard])
def test_the_fleet_survives_a_replica_and_conversations_keep_their_prefix_hits(fleet, kill):
    conversations = [Conversation(fleet, index) for index in range(CONVERSATIONS)]
    victim, load, is_over = fleet.replicas[0], Counter(), Event()

    def keep_busy(index):
        while not is_over.is_set():
            options = {"max_tokens": 200, "extra_body": {"ignore_eos": True}}
            prompt = f"{index}{load[index]} " * 20
            usage = fleet.client.completions.create(model="tiny", prompt=prompt, **options).usage
            assert usage.completion_tokens == 200
            load[index] += 1

    with ThreadPoolExecutor(CONVERSATIONS + 8) as pool:
        clients = [pool.submit(keep_busy, index) for index in range(8)]
        try:
            for turn in range(8):
                if turn == 4:
                    wait_until(lambda: victim.metric("vllm:num_requests_running"))
                    kill(victim)
                list(pool.map(Conversation.take_turn, conversations))
        finally:
            is_over.set()
    assert [client.result() for client in clients] == [None] * 8

    stayed = [(1, False)] + 7 * [(1, True)]
    moved = [(0, False)] + 3 * [(0, True)] + [(1, False)] + 3 * [(1, True)]
    histories = [each.turns for each in conversations]
    assert histories.count(stayed) + histories.count(moved) == CONVERSATIONS, histories
    assert stayed in histories
    assert moved in histories
    assert fleet.replicas[1].metric("plimsoll_caller_generated_tokens_total", caller="search")
    assert '"reason"' not in fleet.replicas[1].log, (
        "the router asked for something that was refused"
    )


def test_a_lone_request_outlasts_the_routers_retries_on_a_dead_replica(fleet):
    conversation = Conversation(fleet, 0)
    conversation.take_turn()
    ((first, _),) = conversation.turns
    kill_all(fleet.replicas[first])
    conversation.take_turn()
    assert conversation.turns[1] == (1 - first, False)


def test_the_router_drops_a_clients_key_on_responses_and_messages(fleet):
    """docs/deployment.md warns of this, for as long as it holds."""
    body = {"model": "tiny", "input": "x", "messages": [{"role": "user", "content": "x"}]}
    for path in "/responses", "/messages":
        with pytest.raises(openai.AuthenticationError):
            fleet.client.post(path, cast_to=httpx.Response, body=body | {"max_tokens": 1})
