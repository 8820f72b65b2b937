"""A real kube-apiserver judges the objects. It has no controllers, so it runs none of them."""

import base64
import json
import ssl

import pytest
import trustme

from tests.deploy.chart import EXAMPLES, VARIANTS, container, helm, pod_templates, render, selects
from tests.deploy.kserve import predictor_template
from tests.deploy.programs import RefusedError, daemon, free_ports, run

pytestmark = pytest.mark.deploy
CUSTOM_KINDS = {
    "InferencePool",
    "LeaderWorkerSet",
    "PrometheusRule",
    "Route",
    "ScaledObject",
    "ServiceMonitor",
}
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


class Cluster:
    def __init__(self, folder, url):
        self._folder = folder
        self.config = folder / "kubeconfig"
        cluster = {"server": url, "certificate-authority": str(folder / "authority.pem")}
        context = {"cluster": "test", "user": "test", "namespace": "serving"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "token"}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        self.config.touch(0o600)
        self.config.write_text(json.dumps(config))

    def kubectl(self, *arguments, text=None):
        options = "--kubeconfig", self.config, "--cache-dir", self._folder / "cache"
        return run("kubectl", *options, "--warnings-as-errors", *arguments, text=text)

    def create(self, objects, *options):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        created = self.kubectl("create", "--validate=strict", "-f", "-", *options, text=text)
        assert len(created.splitlines()) == len(objects)

    def judge(self, objects):
        self.create(objects, "--dry-run=server")


def named(kind, name, api="v1", labels=None, **fields):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": labels}, **fields}


def pod(template):
    metadata = template["metadata"] | {"name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    *etcd_ports, port = free_ports(3)
    store, peer = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    url = f"https://127.0.0.1:{port}"
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.cert_pem.write_to_path(folder / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    etcd = [
        *(f"--{each}-client-urls={store}" for each in ("listen", "advertise")),
        *(f"--{each}-peer-urls={peer}" for each in ("listen", "initial-advertise")),
        f"--initial-cluster=default={peer}",
    ]
    api_server = [
        *(f"--{each}-address=127.0.0.1" for each in ("bind", "advertise")),
        *(f"--{each}-file=pem" for each in ("tls-cert", "tls-private-key")),
        *(f"--service-account-{each}-file=pem" for each in ("key", "signing-key")),
        f"--service-account-issuer={url}",
        f"--secure-port={port}",
        f"--etcd-servers={store}",
        "--token-auth-file=tokens",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--endpoint-reconciler-type=none",
    ]
    request = {"verify": trust, "headers": {"authorization": "Bearer token"}}
    with (
        daemon("etcd", folder, f"{store}/health", *etcd),
        daemon("kube-apiserver", folder, f"{url}/readyz", *api_server, **request),
    ):
        cluster = Cluster(folder, url)
        cluster.create(
            [
                named("Namespace", "serving", labels=RESTRICTED),
                named("ServiceAccount", "default"),
                named("RuntimeClass", "nvidia", "node.k8s.io/v1", handler="nvidia"),
            ]
        )
        yield cluster


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_objects_are_accepted_and_the_pods_admitted(cluster, variant):
    objects = render(VARIANTS[variant])
    built_in = [each for each in objects if each["kind"] not in CUSTOM_KINDS]
    cluster.judge([*built_in, *map(pod, pod_templates(objects))])


def test_the_kserve_pod_is_admitted(cluster):
    cluster.judge([pod(predictor_template())])


def test_a_laxer_pod_is_refused(cluster):
    (template,) = pod_templates(render({}))
    del container(template)["securityContext"]["capabilities"]
    with pytest.raises(RefusedError, match=r'forbidden: violates PodSecurity "restricted'):
        cluster.judge([pod(template)])


def test_an_unknown_field_is_refused(cluster):
    (template,) = pod_templates(render({}))
    container(template)["startProbe"] = {}
    with pytest.raises(RefusedError, match=r"unknown field.*startProbe"):
        cluster.judge([pod(template)])


def test_an_upgrade_replaces_the_pods_only_if_they_have_changed(cluster):
    def upgrade(key, **values):
        values |= {"secrets": {"apiKey": {"value": key}}}
        notes = helm("upgrade", "--install", "--kubeconfig", cluster.config, "live", values=values)
        assert "port-forward service/live-plimsoll" in notes
        found = cluster.kubectl("get", "deployment,secret", "live-plimsoll", "--output=json")
        deployment, secret = json.loads(found)["items"]
        assert base64.b64decode(secret["data"]["apiKey"]).decode() == key
        return deployment["spec"]["template"]

    first = upgrade("old")
    assert upgrade("old", replicas=2) == first
    assert upgrade("new") != first


def test_a_release_takes_labels_sidecars_and_new_keys_in_upgrades(cluster):
    def upgrade(**values):
        helm("upgrade", "--install", "--kubeconfig", cluster.config, "shared", values=values)
        return json.loads(cluster.kubectl("get", "deployment", "shared-plimsoll", "--output=json"))

    def keys(text):
        return {"secrets": {"apiKeysFile": {"value": text}}}

    servers = {"name": "plimsoll", "instance": "shared", "component": "server"}
    selector = {"matchLabels": {f"app.kubernetes.io/{key}": servers[key] for key in servers}}
    assert upgrade()["spec"]["selector"] == selector
    example = EXAMPLES["shared-platform"]
    values = {key: example[key] for key in example.keys() - {"route", "serviceMonitor", "alerts"}}
    # The API server would refuse a new selector.
    before = upgrade(**values | keys("search: old"))
    assert selects(example["commonLabels"], before["spec"]["template"])
    after = upgrade(**values | keys("search: old\nsearch: new"))
    assert after["spec"] == before["spec"]
    data = cluster.kubectl("get", "secret", "shared-plimsoll", "-o=jsonpath={.data.apiKeysFile}")
    assert base64.b64decode(data) == b"search: old\nsearch: new"
