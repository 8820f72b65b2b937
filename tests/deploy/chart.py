"""Rendering the chart, and finding things in what it renders."""

import yaml

from tests.deploy.programs import DEPLOY, run

CHART = DEPLOY / "chart"
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in CHART.glob("examples/*.yaml")}
_RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
ALERTS = [rule["alert"] for group in _RULES["groups"] for rule in group["rules"]]
GROUP = {"nodes": 2, "secrets": {"group": {"value": "a secret of the group"}}}
KEYS_FILE = {"apiKeysFile": {"name": "callers", "key": "keys"}}
HTTP_TLS = {"grpcTls": {"secretName": "certificate"}, "httpTls": {"enabled": True}}
MUTUAL_TLS = HTTP_TLS | {"grpcTls": {"secretName": "certificate", "verifyClients": True}}
# What no example has.
_RARE = {
    "image": {"tag": "1@sha256:" + "0" * 64, "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "registry"}],
    "model": {"revision": "1234567", "name": "yes", "cache": {"emptyDir": {"sizeLimit": "9Gi"}}},
    "gpuResource": "nvidia.com/mig-3g.40gb",
    "env": {"POD": {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}, "HOSTNAME": "::"},
    "envFrom": [{"secretRef": {"name": "more", "optional": True}, "prefix": "OTEL_"}],
    "secrets": {
        "hubToken": {"value": "hf_token"},
        "apiKey": {"value": "key"},
        "apiKeysFile": {"value": "search: one\nsearch: two\n"},
    },
    "grpcTls": {"secretName": "certificate", "verifyClients": True},
    "rollout": {"maxSurge": "50%"},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "service": {"type": "LoadBalancer", "port": 80, "extraPorts": [{"name": "proxy", "port": 443}]},
    "initContainers": [{"name": "logs", "image": "logs", "restartPolicy": "Always"}],
    "sidecars": [{"name": "proxy", "image": "proxy", "ports": [{"containerPort": 443}]}],
    "commonLabels": {"team": "platform", "cost-center": "0123"},
    "ingress": {"enabled": True, "host": "*.example.com"},
    "podLabels": {"team": "search"},
    "podAnnotations": {"example.com/note": "true"},
    "serviceAccountName": "default",
    "priorityClassName": "system-cluster-critical",
    "runtimeClassName": "nvidia",
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
    "topologySpreadConstraints": [
        {
            "maxSkew": 1,
            "topologyKey": "zone",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {},
        }
    ],
    "volumes": [{"name": "template", "configMap": {"name": "template"}}],
    "volumeMounts": [{"name": "template", "mountPath": "/template"}],
    "fullnameOverride": "tgi",
}
VARIANTS = {
    "defaults": {},
    **dict(sorted(EXAMPLES.items())),
    "scaled-groups": EXAMPLES["several-gpus"] | GROUP | {"allowAnonymous": True},
    "shared-groups": EXAMPLES["shared-platform"]
    | GROUP
    | {"secrets": GROUP["secrets"] | KEYS_FILE},
    "rare-values": _RARE,
}


def helm(*arguments, values):
    """Run Helm on the chart, with the one value that has no default."""
    image = {"repository": "localhost/plimsoll"} | values.get("image", {})
    text = yaml.safe_dump(values | {"image": image})
    return run("helm", *arguments, CHART, "--values", "-", text=text)


def render(values, release="llm"):
    text = helm("template", "--namespace", "serving", release, values=values)
    return [each for each in yaml.safe_load_all(text) if each]


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def only(objects, *kinds):
    (found,) = of_kind(objects, *kinds)
    return found


def workload(objects):
    return only(objects, "Deployment", "LeaderWorkerSet")


def pod_templates(objects):
    """The server's, and then the workers' if there are any."""
    spec = workload(objects)["spec"]
    if group := spec.get("leaderWorkerTemplate"):
        return [group["leaderTemplate"], group["workerTemplate"]]
    return [spec["template"]]


def container(template):
    """The server's, which is first so that `kubectl logs` and `exec` choose it."""
    return template["spec"]["containers"][0]


def environment(objects):
    return {each["name"]: each.get("value") for each in container(pod_templates(objects)[0])["env"]}


def container_port(template, port):
    """The number of a port that is given by name or number."""
    named = {each["name"]: each["containerPort"] for each in container(template).get("ports", [])}
    return named[port] if isinstance(port, str) else port


def selects(labels, target):
    return labels.items() <= target["metadata"]["labels"].items()
