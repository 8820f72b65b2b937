"""A real Prometheus scrapes the chart's pod under load, and answers every query that we ship."""

import contextlib
import json
import math
import re
from pathlib import Path
from string import Template

import httpx
import pytest
import yaml

from tests.deploy.chart import (
    CHART,
    EXAMPLES,
    container,
    only,
    pod_templates,
    render,
    selects,
)
from tests.deploy.pod import IN_CLUSTER, ON_CPU, Pod
from tests.deploy.programs import daemon, free_ports, run
from tests.support.server import PATIENCE, greedy

pytestmark = pytest.mark.deploy
ALERT_TESTS = Path(__file__).with_name("alert_tests.yaml")
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
PANELS = {
    panel["title"] + f" {panel['id']}": panel for panel in DASHBOARD["panels"] if "targets" in panel
}
RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
ALERTS = [rule["alert"] for group in RULES["groups"] for rule in group["rules"]]
BATCH_SIZE = 8
SELECTOR = re.compile(r"[\w:]+\{[^}]*\}")


class Prometheus:
    def __init__(self, url):
        self._url = url

    def get(self, path, **parameters):
        url = f"{self._url}/api/v1/{path}"
        response = httpx.get(url, params=parameters, timeout=PATIENCE, trust_env=False).json()
        assert response["status"] == "success", response
        return response["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.get("query", query=query)["result"]]

    def answer(self, query):
        """Its values, once each series that it names has been found."""
        selectors = SELECTOR.findall(query)
        assert selectors, query
        for selector in selectors:
            assert self.values(selector), selector
        values = self.values(query)
        assert values, query
        assert all(map(math.isfinite, values)), query
        return values

    @property
    def rules(self):
        return {
            rule["name"]: rule for group in self.get("rules")["groups"] for rule in group["rules"]
        }


@pytest.fixture(scope="module")
def objects():
    # It fills its limit, as a pod does, which must not look like trouble.
    env = {"MEMORY_LIMIT": "1GiB", "MAX_BATCH_SIZE": BATCH_SIZE}
    keyless = {"secrets": {}, "allowAnonymous": True}
    return render(EXAMPLES["several-gpus"] | ON_CPU | keyless | {"env": env})


def scrape_config(objects, pod):
    """What the Prometheus operator makes of the ServiceMonitor, but scraping more often."""
    monitor, service = only(objects, "ServiceMonitor")["spec"], only(objects, "Service")
    assert monitor.keys() == {"selector", "endpoints"}
    assert selects(monitor["selector"]["matchLabels"], service)
    (endpoint,) = monitor["endpoints"]
    assert endpoint.keys() == {"port", "path", "interval"}
    (port,) = [each for each in service["spec"]["ports"] if each["name"] == endpoint["port"]]
    labels = {
        "namespace": service["metadata"]["namespace"],
        "job": service["metadata"]["name"],
        "service": service["metadata"]["name"],
        "pod": "pod-7d9f",
        "container": container(pod.template)["name"],
        "endpoint": port["name"],
    }
    target = f"127.0.0.1:{pod.port(port['targetPort'])}"
    return {
        "job_name": "serviceMonitor",
        "metrics_path": endpoint["path"],
        "scrape_interval": "1s",
        "static_configs": [{"targets": [target], "labels": labels}],
    }


def send_load_until_scraped(pod, prometheus):
    bodies = [greedy([5] * 40 + [6 + index] * 20, 100) for index in range(4 * BATCH_SIZE)]
    seen = "max_over_time(tgi_queue_size[10s]) > 0 and increase(tgi_request_success[5m]) > 64"
    for _ in range(1000):
        responses = pod.post_all("/v1/completions", [*bodies, greedy([5], -1)])
        assert [status for status, _ in responses] == [200] * len(bodies) + [400]
        if prometheus.values(seen):
            return
    pytest.fail("Prometheus never saw the load")


@pytest.fixture(scope="module")
def prometheus(objects, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    with contextlib.ExitStack() as stack:
        (template,) = pod_templates(objects)
        pod = stack.enter_context(
            Pod(template, folder, {"/models": tiny_model}, injected=IN_CLUSTER)
        )
        config = {
            "global": {"evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [scrape_config(objects, pod)],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (folder / "rules.yaml").write_text(yaml.safe_dump(only(objects, "PrometheusRule")["spec"]))
        options = (
            "--config.file=prometheus.yml",
            f"--web.listen-address={address}",
            "--storage.tsdb.path=data",  # Debian's default is the system's, with earlier runs in it
        )
        stack.enter_context(daemon("prometheus", folder, f"http://{address}/-/ready", *options))
        prometheus = Prometheus(f"http://{address}")
        pod.wait_until_started()

        send_load_until_scraped(pod, prometheus)
        yield prometheus


@pytest.fixture(scope="module")
def variables(prometheus):
    """As Grafana fills them in, for someone who has just opened the dashboard."""
    chosen = {"__rate_interval": "10m"}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            query = Template(variable["query"]).substitute(chosen)
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
            (value,) = prometheus.get(f"label/{label}/values", **{"match[]": selector})
            chosen[variable["name"]] = variable.get("allValue", value)
    return chosen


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
    if alert != "PlimsollQueueSlow":  # which depends on this machine's speed
        assert prometheus.values(query) == []
    # Without its threshold it must have a value, or it could never fire.
    prometheus.answer(re.sub(r" (==|>=|<|>) [\d.]+", "", query))


def test_every_alert_fires_when_it_should():
    assert "SUCCESS" in run("promtool", "test", "rules", ALERT_TESTS)
    assert set(re.findall(r'alertname="(\w+)"', ALERT_TESTS.read_text())) == set(ALERTS)
