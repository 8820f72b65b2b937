"""A real Prometheus, set up from the chart's objects, and the dashboard's queries."""

import contextlib
import json
import math
import re
from string import Template

import httpx
import yaml

from tests.deploy.chart import CHART, container, only, selects
from tests.deploy.programs import daemon, free_ports
from tests.support.server import PATIENCE

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
PANELS = {
    panel["title"] + f" {panel['id']}": panel for panel in DASHBOARD["panels"] if "targets" in panel
}
SELECTOR = re.compile(r"[\w:]+\{[^}]*\}")


def queries(title, variables):
    (panel,) = [each for each in PANELS.values() if each["title"] == title]
    return [Template(target["expr"]).substitute(variables) for target in panel["targets"]]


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

    def variables(self):
        """As Grafana fills them in, for someone who has just opened the dashboard."""
        chosen = {"__rate_interval": "10m", "__range": "3600s"}
        for variable in DASHBOARD["templating"]["list"]:
            if variable["type"] == "query":
                query = Template(variable["query"]).substitute(chosen)
                selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
                (value,) = self.get(f"label/{label}/values", **{"match[]": selector})
                chosen[variable["name"]] = variable.get("allValue", value)
        return chosen


def _scrape_config(objects, pod, authority):
    """What the Prometheus operator makes of the ServiceMonitor, but scraping more often."""
    monitor, service = only(objects, "ServiceMonitor")["spec"], only(objects, "Service")
    assert monitor.keys() == {"selector", "endpoints"}
    assert selects(monitor["selector"]["matchLabels"], service)
    (endpoint,) = monitor["endpoints"]
    assert endpoint.keys() - {"scheme", "tlsConfig"} == {"port", "path", "interval"}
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
    config = {
        "job_name": "serviceMonitor",
        "metrics_path": endpoint["path"],
        "scrape_interval": "1s",
        "static_configs": [{"targets": [target], "labels": labels}],
    }
    if tls := endpoint.get("tlsConfig"):
        assert tls.keys() == {"ca", "serverName"}
        config["tls_config"] = {"ca_file": str(authority), "server_name": tls["serverName"]}
    return config | {"scheme": endpoint.get("scheme", "http")}


@contextlib.contextmanager
def watching(objects, pod, folder, authority=None):
    """`authority` is the file that the ServiceMonitor's CA stands for."""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    config = {
        "global": {"evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [_scrape_config(objects, pod, authority)],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "rules.yaml").write_text(yaml.safe_dump(only(objects, "PrometheusRule")["spec"]))
    options = (
        "--config.file=prometheus.yml",
        f"--web.listen-address={address}",
        "--storage.tsdb.path=data",  # Debian's default is the system's, with earlier runs in it
    )
    with daemon("prometheus", folder, f"http://{address}/-/ready", *options):
        yield Prometheus(f"http://{address}")
