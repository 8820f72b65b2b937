"""A real Prometheus scrapes the chart's pod under load, and answers every query that we ship."""

import re
from concurrent.futures import ThreadPoolExecutor
from string import Template

import pytest

from tests.deploy.chart import ALERTS, EXAMPLES, only, pod_templates, render
from tests.deploy.pod import IN_CLUSTER, ON_CPU, Pod
from tests.deploy.prometheus import PANELS, SELECTOR, watching
from tests.support.server import greedy

pytestmark = pytest.mark.deploy
BATCH_SIZE = 8


@pytest.fixture(scope="module")
def objects():
    # It fills its limit, as a pod does, which must not look like trouble.
    env = {"MEMORY_LIMIT": "1GiB", "MAX_BATCH_SIZE": BATCH_SIZE}
    secrets = {"apiKeysFile": {"value": "search: search-key-0123456789"}}
    return render(EXAMPLES["several-gpus"] | ON_CPU | {"env": env, "secrets": secrets})


def send_load_until_scraped(pod, prometheus):
    bodies = [greedy([5] * 40 + [6 + index] * 20, 100) for index in range(4 * BATCH_SIZE)]
    seen = "max_over_time(tgi_queue_size[10s]) > 0 and increase(tgi_request_success[5m]) > 64"
    pod.http.headers["authorization"] = "Bearer search-key-0123456789"

    def send(body):
        return pod.http.post("/v1/completions", json=body).status_code

    with ThreadPoolExecutor(len(bodies)) as clients:
        for _ in range(1000):
            assert list(clients.map(send, [*bodies, greedy([5], -2)])) == [200] * len(bodies) + [
                400
            ]
            if prometheus.values(seen):
                return
    pytest.fail("Prometheus never saw the load")


@pytest.fixture(scope="module")
def prometheus(objects, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    (template,) = pod_templates(objects)
    with (
        Pod(template, folder, {"/models": tiny_model}, objects=objects, injected=IN_CLUSTER) as pod,
        watching(objects, pod, folder) as prometheus,
    ):
        pod.wait_until_started()
        send_load_until_scraped(pod, prometheus)
        yield prometheus


@pytest.fixture(scope="module")
def variables(prometheus):
    return prometheus.variables()


def test_keda_gets_one_value_from_each_trigger_and_sees_the_load(prometheus, objects):
    triggers = only(objects, "ScaledObject")["spec"]["triggers"]
    assert [trigger["name"] for trigger in triggers] == ["pool-use", "running", "waiting"]
    for trigger in triggers:
        (value,) = prometheus.answer(trigger["metadata"]["query"])
        assert value > 0, trigger


@pytest.mark.parametrize("panel", PANELS)
def test_a_panel_has_data(prometheus, variables, panel):
    for target in PANELS[panel]["targets"]:
        query = Template(target["expr"]).substitute(variables)
        prometheus.answer(query)
        for series in prometheus.get("query", query=query)["result"]:
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == series["metric"].keys()


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_watches_this_release_and_is_quiet(prometheus, alert):
    query = prometheus.rules[alert]["query"]
    for selector in SELECTOR.findall(query):
        assert 'job="llm-plimsoll",namespace="serving"' in selector
    if alert not in (
        "PlimsollQueueSlow",
        "PlimsollQueueStalled",
    ):  # which depend on this machine's speed
        assert prometheus.values(query) == []
    # Without its threshold it must have a value, or it could never fire.
    prometheus.answer(re.sub(r" (==|>=|<|>) [\d.]+", "", query))


# What the three Grafana dashboards of vLLM 0.32 read.
VLLM_GAUGES = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
VLLM_COUNTERS = "prompt_tokens_total", "generation_tokens_total", "request_success_total"
VLLM_HISTOGRAMS = (
    *(f"request_{stage}_time_seconds" for stage in ("queue", "prefill", "decode")),
    *(f"request_{kind}_tokens" for kind in ("prompt", "generation", "max_num_generation")),
    "e2e_request_latency_seconds",
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
    "request_time_per_output_token_seconds",
    "iteration_tokens_total",
)


def test_vllms_dashboards_find_their_series_by_the_models_name(prometheus):
    (model,) = prometheus.get("label/model_name/values")
    chosen = f'{{model_name="{model}"}}[10m]'
    queries = [f"max_over_time(vllm:{name}{chosen})" for name in VLLM_GAUGES]
    queries += [f"sum(rate(vllm:{name}{chosen}))" for name in VLLM_COUNTERS]
    for name in VLLM_HISTOGRAMS:
        queries.append(f"rate(vllm:{name}_sum{chosen}) / rate(vllm:{name}_count{chosen})")
        queries.append(f"histogram_quantile(0.9, sum by (le) (rate(vllm:{name}_bucket{chosen})))")
    assert [query for query in queries if not min(prometheus.answer(query)) > 0] == []
