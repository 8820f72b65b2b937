"""What a platform team sees in Prometheus when several callers share the chart's pod, over TLS."""

import contextlib
import math
import socket
import time
from collections import Counter, defaultdict

import pytest

from tests.deploy.chart import EXAMPLES, pod_templates, render
from tests.deploy.pod import IN_CLUSTER, ON_CPU, Pod, write_certificate
from tests.deploy.prometheus import queries, watching
from tests.support.certificates import client_context
from tests.support.server import PATIENCE, greedy, http_request, wait_until

pytestmark = pytest.mark.deploy
KEYS = {name: f"{name}-key-0123456789" for name in ("search", "support", "idle")}
KEYS_FILE = "".join(f"{name}: {key}\n" for name, key in KEYS.items())
AT_ONCE = {"for": "0s"}
# Only what is measured in seconds is shortened.
RULES = {
    "PlimsollQueueStalled": AT_ONCE | {"threshold": 1},
    "PlimsollQueueSlow": AT_ONCE | {"threshold": 1},
    "PlimsollRequestsAbandoned": AT_ONCE,
    "PlimsollWrongKeys": AT_ONCE,
    "PlimsollKeysFileIgnored": AT_ONCE,
}


def release(keys_file=KEYS_FILE):
    values = {
        "env": ON_CPU["env"] | {"MAX_BATCH_SIZE": 2, "STEP_TIMEOUT": PATIENCE},
        "secrets": {"apiKeysFile": {"value": keys_file}},
        "alerts": {"enabled": True, "customRules": RULES},
    }
    return render(EXAMPLES["shared-platform"] | ON_CPU | values)


@pytest.fixture(scope="module")
def platform(tiny_model, tmp_path_factory):
    folder, objects = tmp_path_factory.mktemp("platform"), release()
    tls = write_certificate(folder / "tls", "llm-plimsoll.serving.svc")
    (template,) = pod_templates(objects)
    contents = {"/models": tiny_model, "/tls": tls}
    with (
        Pod(template, folder, contents, objects=objects, injected=IN_CLUSTER) as pod,
        watching(objects, pod, folder, tls / "ca.crt") as prometheus,
    ):
        pod.wait_until_started(client_context())
        wait_until(lambda: prometheus.values("plimsoll_ready == 1"), "a scrape over TLS")
        yield pod, prometheus


def complete(pod, key, body):
    headers = {"authorization": f"Bearer {key}"}
    return pod.http.post("/v1/completions", json=body, headers=headers)


def wait_for_scrape(prometheus):
    """The time of one that began after this call."""
    query = f"timestamp(plimsoll_ready) > {time.time()}"
    return wait_until(lambda: prometheus.values(query), "a scrape")[0]


def is_firing(prometheus, alert):
    return prometheus.rules[alert]["state"] == "firing"


def panel(prometheus, title, label):
    (query,) = queries(title, prometheus.variables())
    result = prometheus.get("query", query=query)["result"]
    return {each["metric"][label]: float(each["value"][1]) for each in result}


def send(pod, caller, body):
    """The connection of a client that waits until it is closed."""
    connection = socket.create_connection(pod.address, PATIENCE)
    connection = client_context().wrap_socket(connection, server_hostname="127.0.0.1")
    header = f"\r\nauthorization: Bearer {KEYS[caller]}\r\n".encode()
    connection.sendall(http_request("/v1/completions", body).replace(b"\r\n", header, 1))
    return connection


@contextlib.contextmanager
def slots_taken(pod):
    """A request that has begun its output holds both slots, on a shard that has all but stopped."""
    (shard,) = pod.children("plimsoll_shard")

    def has_begun_after_a_moment():
        shard.resume()
        time.sleep(0.005)
        shard.suspend()
        return pod.metric("plimsoll_caller_generated_tokens_total", caller="search") > before

    before = pod.metric("plimsoll_caller_generated_tokens_total", caller="search")
    shard.suspend()
    try:
        with send(pod, "search", greedy([5] * 8, 400, n=2)):
            wait_until(has_begun_after_a_moment)
            yield
    finally:
        shard.resume()
    wait_until(lambda: pod.metric("tgi_batch_current_size") == 0)


def test_five_clients_that_time_out_in_the_queue_fire_alerts_and_show_in_the_panels(platform):
    pod, prometheus = platform
    on_leaving = "PlimsollRequestsAbandoned", "PlimsollQueueSlow"
    with slots_taken(pod):
        wait_for_scrape(prometheus)
        wait_until(lambda: not is_firing(prometheus, "PlimsollQueueStalled"))
        with contextlib.ExitStack() as clients:
            for _ in range(5):
                clients.enter_context(send(pod, "support", greedy([7] * 8, 8)))
            wait_until(lambda: is_firing(prometheus, "PlimsollQueueStalled"))
            wait_for_scrape(prometheus)
            nobody = dict.fromkeys(KEYS, 0)
            running = panel(prometheus, "Running requests, by caller", "caller")
            waiting = panel(prometheus, "Waiting requests, by caller", "caller")
            assert (running, waiting) == (nobody | {"search": 1}, nobody | {"support": 5})
            assert not any(is_firing(prometheus, alert) for alert in on_leaving)
        wait_until(lambda: pod.metric("plimsoll_abandoned_requests_total", priority="normal") == 5)
        wait_for_scrape(prometheus)
        for alert in on_leaving:
            wait_until(lambda alert=alert: is_firing(prometheus, alert), alert)
        # No request has ended well, so all that these show is the five.
        assert prometheus.values("increase(tgi_request_success[10m])") == [0]
        for title in "Time in the queue", "Time to first token":
            for query in queries(title, prometheus.variables()):
                (seconds,) = prometheus.answer(query)
                assert seconds > 1
        assert panel(prometheus, "Abandoned requests", "priority")["normal"] > 0
        reasons = panel(prometheus, "Mean wait, by reason", "reason")
        assert max(reasons, key=reasons.get) == "slot"
        assert panel(prometheus, "Mean wait, by caller", "caller").keys() == {"support"}


def test_each_callers_tokens_on_the_dashboard_are_the_sum_of_its_usage(platform):
    pod, prometheus = platform
    prompt = list(range(5, 105))
    bodies = {
        "search": [greedy(prompt, 7), greedy(prompt, 11, n=2), greedy([prompt[:9], [8]], 5)],
        "support": [greedy(prompt[::-1], 13, n=2), greedy(prompt[::-1], 3), greedy("Hello", 17)],
    }
    # The counters are not at zero when the time range begins.
    assert complete(pod, KEYS["search"], greedy([9] * 50, 20)).status_code == 200
    wait_for_scrape(prometheus)
    start = wait_for_scrape(prometheus)
    expected = defaultdict(Counter)
    for caller, requests in bodies.items():
        for body in requests:
            usage = complete(pod, KEYS[caller], body).raise_for_status().json()["usage"]
            expected["Prompt"][caller] += usage["prompt_tokens"]
            expected["Cached"][caller] += usage["prompt_tokens_details"]["cached_tokens"]
            expected["Generated"][caller] += usage["completion_tokens"]
    wait_for_scrape(prometheus)
    seconds = math.ceil(time.time() - start)
    variables = prometheus.variables() | {"__range": f"{seconds}s"}
    for kind, tokens in expected.items():
        (query,) = queries(f"{kind} tokens, by caller", variables)
        result = prometheus.get("query", query=query, time=start + seconds)["result"]
        shown = {each["metric"]["caller"]: float(each["value"][1]) for each in result}
        assert all(tokens.values())
        assert shown == dict(tokens) | {"idle": 0}


def test_a_run_of_wrong_keys_fires_an_alert(platform):
    pod, prometheus = platform
    assert not is_firing(prometheus, "PlimsollWrongKeys")
    for _ in range(25):
        assert complete(pod, "revoked", greedy([5], 1)).status_code == 401
    wait_until(lambda: is_firing(prometheus, "PlimsollWrongKeys"))


def test_a_bad_keys_file_fires_an_alert_until_a_good_one_reaches_the_pod(platform):
    pod, prometheus = platform
    assert not is_firing(prometheus, "PlimsollKeysFileIgnored")
    pod.update_secrets(release("a line with no name"))
    wait_until(lambda: is_firing(prometheus, "PlimsollKeysFileIgnored"))
    assert complete(pod, KEYS["search"], greedy([5], 1)).status_code == 200
    pod.update_secrets(release(KEYS_FILE + "search: next-key-0123456789"))
    wait_until(lambda: not is_firing(prometheus, "PlimsollKeysFileIgnored"))
    assert complete(pod, "next-key-0123456789", greedy([5], 1)).status_code == 200
