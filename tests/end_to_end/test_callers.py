"""A real server that several callers share."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import grpc
import httpx
import pytest

from plimsoll_proto import generation_pb2 as fmaas
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from tests.support.certificates import authority, client_context, tls_flags
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.oracle import random_prompt
from tests.support.server import PATIENCE, ForkedServer, greedy, http_request, wait_until

COMPLETIONS, QUEUE, SLOTS, POOL = "/v1/completions", 500, 8, 2048
KEYS = "ads: ads-key\nsearch: search-key\n"
_VERSIONS = count()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Platform:
    def __init__(self, folder):
        self.folder = folder
        self.hold_steps_until(0)
        self.write_keys(KEYS)
        (folder / "keys").symlink_to("..data/keys")

    def write_keys(self, text):
        """As the kubelet updates a Secret: the link to its folder is replaced."""
        version = self.folder / f"..{next(_VERSIONS)}"
        version.mkdir()
        (version / "keys").write_text(text)
        (self.folder / "..new").symlink_to(version)
        (self.folder / "..new").replace(self.folder / "..data")

    def hold_steps_until(self, requests):
        (self.folder / "expected").write_text(str(requests))

    def post(self, key, body, path=COMPLETIONS, **headers):
        return self.server.http.post(path, json=body, headers=bearer(key) | headers)

    def accepts(self, key):
        return self.post(key, {"inputs": "x"}, "/tokenize").status_code == 200

    @contextmanager
    def sending(self, key, bodies):
        """Their clients hang up at the end, once all have reached the router."""
        expected = self.server.log.count(": queued") + len(bodies)
        with ExitStack() as stack:
            for body in bodies:
                connection = stack.enter_context(socket.create_connection(self.server.address))
                connection.sendall(http_request(COMPLETIONS, body, key=key))
            wait_until(lambda: self.server.log.count(": queued") >= expected)
            yield

    def lines(self, **fields):
        logged = [json.loads(line) for line in self.server.log.split("\n")[:-1] if line[:1] == "{"]
        return [line for line in logged if fields.items() <= line.items()]

    def line(self, **fields):
        return wait_until(lambda: self.lines(**fields), fields)[-1]


@pytest.fixture(scope="module")
def shared_platform(tiny_model, tmp_path_factory):
    platform = Platform(tmp_path_factory.mktemp("callers"))
    flags = {"max_concurrent_requests": QUEUE, "max_batch_size": SLOTS, "json_output": True}
    with ForkedServer(
        tiny_model,
        env={"EXPECTED_REQUESTS": platform.folder / "expected"},
        inject="counted_steps",
        api_keys_file=platform.folder / "keys",
        api_key="flag-key",
        max_batch_total_tokens=POOL,
        **flags,
    ) as platform.server:
        yield platform


@pytest.fixture
def platform(shared_platform):
    yield shared_platform
    shared_platform.hold_steps_until(0)
    wait_until(lambda: not shared_platform.server.metric("vllm:num_requests_running"))
    shared_platform.server.wait_until_idle()


def test_the_caller_with_500_requests_gets_the_429_and_another_its_first_token_at_once(platform):
    server = platform.server
    platform.hold_steps_until(QUEUE + 1)
    with platform.sending("ads-key", [greedy([5, 6, 7], 200, priority=-9)] * QUEUE):
        assert platform.post("ads-key", greedy([5], 1)).status_code == 429
        assert server.metric("plimsoll_caller_requests_waiting", caller="ads") >= QUEUE - SLOTS
        response = platform.post(
            "search-key", greedy(random_prompt(60, VOCAB_SIZE), 8, stream=True)
        )
    assert (response.status_code, response.text[-14:]) == (200, "data: [DONE]\n\n")
    assert int(re.search(rf"request {QUEUE}: first token after (\d+) steps", server.log)[1]) <= 5
    refused = "plimsoll_caller_requests_total"
    counts = [server.metric(refused, caller=c, outcome="overloaded") for c in ("ads", "search")]
    assert counts == [1, 0]


def test_a_key_is_rotated_under_load_with_no_failed_request(platform):
    keys, statuses, is_over = ["ads-key"], [], threading.Event()

    def keep_calling():
        while not is_over.is_set():
            key = keys[-1]
            statuses.append((key, platform.post(key, greedy("x", 20, stream=True)).status_code))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_calling) for _ in range(4)]
        try:
            platform.write_keys(f"{KEYS}ads: next-key\n")
            wait_until(lambda: platform.accepts("next-key"))
            keys.append("next-key")
            wait_until(lambda: statuses.count(("next-key", 200)) > 8)
            platform.write_keys(KEYS.replace("ads-key", "next-key"))
            wait_until(lambda: not platform.accepts("ads-key"))
        finally:
            is_over.set()
    assert [client.result() for client in clients] == [None] * 4
    assert set(statuses) == {("ads-key", 200), ("next-key", 200)}

    platform.write_keys("ads: ads-key\nleaked-key\n")
    error = wait_until(lambda: platform.lines(level="ERROR"))[-1]["message"]
    assert re.search("line 2.*The keys from before stay in use", error)
    assert platform.server.metric("plimsoll_api_keys_file_valid") == 0
    assert (platform.accepts("next-key"), platform.accepts("ads-key")) == (True, False)
    platform.write_keys(KEYS)
    wait_until(lambda: platform.server.metric("plimsoll_api_keys_file_valid"))
    assert not re.search("(ads|next|leaked|flag)-key", platform.server.log)


def test_callers_share_no_cached_prefix_and_are_counted_as_their_usage_says(platform):
    def counted(caller):
        names = [
            f"plimsoll_caller_{kind}_tokens_total" for kind in ("prompt", "cached", "generated")
        ]
        return [platform.server.metric(name, caller=caller) for name in names]

    body = greedy(random_prompt(100, VOCAB_SIZE, seed=1), 5, n=2)
    for caller, key, cached in [
        ("ads", "ads-key", 0),
        ("search", "search-key", 0),
        ("default", "flag-key", 0),
        ("ads", "ads-key", 96),
    ]:
        before = counted(caller)
        usage = platform.post(key, body).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached
        added = [after - earlier for after, earlier in zip(counted(caller), before, strict=True)]
        assert added == [usage["prompt_tokens"], cached, usage["completion_tokens"]]


def test_the_log_has_the_caller_the_peer_and_the_user_as_text(platform):
    user = "Zoë\n2030-01-01 ERROR forged \x1b[2J"
    platform.post("search-key", greedy("x", 1, user=user), **{"x-request-id": "who"})
    line = platform.line(request_id="who")
    assert (line["caller"], line["user"]) == ("search", user)
    assert re.fullmatch(r"127\.0\.0\.1:\d+", line["peer"])
    assert f"caller search, peer {line['peer']}, user {user!r}" in line["message"]

    message = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1, "model": "any"}
    platform.post("ads-key", message | {"metadata": {"user_id": 500 * "u"}}, "/v1/messages")
    assert platform.line(route="/v1/messages")["user"] == 128 * "u"

    platform.post("wrong", greedy("x", 1), **{"x-request-id": "stranger"})
    line = platform.line(request_id="stranger")
    assert ("caller" in line, line["peer"][:10]) == (False, "127.0.0.1:")


@pytest.mark.parametrize(
    ("reason", "running"),
    [("slot", greedy([5], 100, n=SLOTS)), ("blocks", greedy([[5] * 600, [6] * 1500], 100))],
)
def test_clients_that_give_up_in_the_queue_are_counted_with_what_they_waited_for(
    platform, reason, running
):
    server, oldest = platform.server, "plimsoll_oldest_waiting_request_seconds"

    def counters():
        first_token = "gen_ai_server_time_to_first_token_seconds_count"
        return [
            server.metric("plimsoll_abandoned_requests_total", priority="normal"),
            server.metric("tgi_request_queue_duration_count"),
            sum(
                map(float, re.findall(rf"{first_token}.* (\d+)", server.http.get("/metrics").text))
            ),
        ]

    platform.hold_steps_until(QUEUE)
    waiting = [greedy(random_prompt(1500, VOCAB_SIZE, seed), 1, user=reason) for seed in range(5)]
    with platform.sending("ads-key", [running]):
        wait_until(lambda: server.metric("plimsoll_caller_requests_running", caller="ads"))
        before = counters()
        with platform.sending("ads-key", waiting):
            wait_until(lambda: server.metric(oldest, priority="normal") > 0.2)
            assert server.metric(oldest, priority="low") == 0
            assert server.metric("plimsoll_caller_requests_waiting", caller="ads") == 5
        wait_until(lambda: len(platform.lines(user=reason)) == 5)
        assert counters() == [each + 5 for each in before]
        assert server.metric(oldest, priority="normal") == 0
    line = max(platform.lines(user=reason), key=lambda each: each["wait_seconds"])
    assert 0.2 < line["wait_seconds"] <= line["seconds"]
    assert f"s for {reason}" in line["message"]
    assert server.metric("plimsoll_wait_seconds_total", reason=reason) > 0


def test_the_wait_for_a_grammar_is_named(platform):
    platform.post("ads-key", {"prompt": "x", "guided_regex": "port|starboard", "user": "regex"})
    assert platform.line(user="regex")["grammar_wait_seconds"] > 0


def test_a_client_certificate_names_the_caller_on_both_ports(tiny_model, tmp_path):
    flags = tls_flags(tmp_path, client_authority=authority())
    identities = {
        "ads": authority().issue_cert("ads.example", common_name="ads"),
        "search.example": authority().issue_cert("search.example"),
    }
    with ForkedServer(tiny_model, max_batch_total_tokens=256, **flags) as server:
        assert server.http.get("/health").status_code == 200
        refusal = server.http.post(COMPLETIONS, json=greedy("x", 1))
        assert (refusal.status_code, "client certificate" in refusal.text) == (401, True)
        for name, identity in identities.items():
            with httpx.Client(verify=client_context(identity), trust_env=False) as http:
                http.post(server.url + COMPLETIONS, json=greedy("x", 3), timeout=PATIENCE)
            credentials = grpc.ssl_channel_credentials(
                authority().cert_pem.bytes(),
                identity.private_key_pem.bytes(),
                identity.cert_chain_pems[0].bytes(),
            )
            options = [("grpc.enable_http_proxy", 0)]
            with grpc.secure_channel(server.grpc_address, credentials, options) as channel:
                stopping = {"min_new_tokens": 4, "max_new_tokens": 4}
                request = fmaas.BatchedGenerationRequest(
                    requests=[{"text": "x"}], params={"stopping": stopping}
                )
                GenerationServiceStub(channel).Generate(request)
            assert server.metric("plimsoll_caller_generated_tokens_total", caller=name) == 3 + 4
            server.wait_for_log(rf"Generate: success.* caller {name}, peer 127\.0\.0\.1:\d+")
