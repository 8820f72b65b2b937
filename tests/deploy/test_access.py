"""The chart's keys and TLS, and everything that has to follow them."""

import json

import pytest

from tests.deploy.chart import (
    GROUP,
    HTTP_TLS,
    KEYS_FILE,
    MUTUAL_TLS,
    container,
    environment,
    only,
    pod_templates,
    render,
)
from tests.deploy.programs import RefusedError
from tests.support.certificates import authority

pytestmark = pytest.mark.deploy
OPEN = {"allowAnonymous": True}
INGRESS = {"enabled": True, "host": "a"}
CERTIFICATE = authority().cert_pem.bytes().decode()


def key_from(**options):
    return {"valueFrom": {"secretKeyRef": {"name": "keys", "key": "api-key", **options}}}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"ingress": {"enabled": True, "host": "a"}}, "ingress.enabled publishes"),
        ({"route": {"enabled": True}}, "route.enabled publishes"),
        ({"service": {"type": "LoadBalancer"}}, "LoadBalancer publishes"),
        ({"service": {"type": "NodePort"}}, "NodePort publishes"),
        ({"inferencePool": {"enabled": True, "endpointPicker": {"name": "a"}}}, "Pool.* publishes"),
        ({"grpcTls": {"secretName": "a", "verifyClients": True}}, "open over HTTP"),
        ({"env": {"TLS_CLIENT_CA_CERT_PATH": "/ca.crt"}}, "open over HTTP"),
    ],
)
def test_a_keyless_server_is_opened_only_on_purpose(values, cause):
    def with_variable(source):
        return values | {"env": values.get("env", {}) | {"API_KEY": source}}

    for keyless in values, with_variable(key_from(optional=True)):
        with pytest.raises(RefusedError, match=f"{cause}.*secrets.apiKey.*allowAnonymous: true"):
            render(keyless)
    anonymous = environment(render(values | {"allowAnonymous": True}))
    assert ("API_KEY" in anonymous, anonymous["ALLOW_ANONYMOUS"]) == (False, "true")
    for keyed in values | {"secrets": {"apiKey": {"value": "key"}}}, with_variable(key_from()):
        assert "API_KEY" in environment(render(keyed))
    by_path = {"env": values.get("env", {}) | {"API_KEYS_FILE": "/vault/keys"}}
    for keyed in values | {"secrets": KEYS_FILE}, values | by_path:
        assert "API_KEYS_FILE" in environment(render(keyed))


def route(**tls):
    return {"route": {"enabled": True, "tls": tls}}


def test_client_certificates_on_both_ports_stand_in_for_a_key():
    assert "ALLOW_ANONYMOUS" not in environment(render(MUTUAL_TLS | route()))
    optional = {"TLS_CERT_PATH": "/a", "TLS_CLIENT_CA_CERT_PATH": key_from(optional=True)}
    for keyless in HTTP_TLS, {"httpTls": {"enabled": True}, "env": optional}:
        with pytest.raises(RefusedError, match="has no API key"):
            render(keyless | route())


def test_the_keys_file_is_in_a_folder_that_only_the_leader_mounts():
    objects = render(GROUP | {"secrets": GROUP["secrets"] | KEYS_FILE})
    leader, worker = pod_templates(objects)
    (mount,) = [m for m in container(leader)["volumeMounts"] if m["name"] == "api-keys"]
    (volume,) = [v["secret"] for v in leader["spec"]["volumes"] if v["name"] == "api-keys"]
    (item,) = volume["items"]
    assert {"name": volume["secretName"], "key": item["key"]} == KEYS_FILE["apiKeysFile"]
    assert environment(objects)["API_KEYS_FILE"] == f"{mount['mountPath']}/{item['path']}"
    assert "subPath" not in mount
    assert mount not in container(worker)["volumeMounts"]


def test_a_new_keys_file_changes_only_the_secret():
    old, new = (
        render({"secrets": {"hubToken": {"value": "hf"}, "apiKeysFile": {"value": text}}})
        for text in ("search: old-key", "search: new-key")
    )
    assert "old-key" not in json.dumps(old)
    assert [each["kind"] for each in new if each not in old] == ["Secret"]


def test_what_calls_the_http_port_follows_it_to_tls():
    trust = {"ca": {"secret": {"name": "certificate", "key": "ca.crt"}}}
    monitor = {"enabled": True, "tlsConfig": trust}
    objects = render(GROUP | HTTP_TLS | OPEN | {"ingress": INGRESS, "serviceMonitor": monitor})
    assert environment(objects)["HTTP_TLS"] == "true"
    for pod in pod_templates(objects):
        probes = [value for key, value in container(pod).items() if key.endswith("Probe")]
        assert [each["httpGet"].get("scheme") for each in probes] == ["HTTPS"] * 3
    assert only(objects, "Service")["spec"]["ports"][0]["appProtocol"] == "https"
    annotations = only(objects, "Ingress")["metadata"]["annotations"]
    assert annotations == {"nginx.ingress.kubernetes.io/backend-protocol": "HTTPS"}
    (endpoint,) = only(objects, "ServiceMonitor")["spec"]["endpoints"]
    assert endpoint["scheme"] == "https"
    assert endpoint["tlsConfig"] == trust | {"serverName": "llm-plimsoll.serving.svc"}


def test_an_ingress_may_pass_client_certificates_through():
    annotations = {"nginx.ingress.kubernetes.io/ssl-passthrough": "true"}
    objects = render(MUTUAL_TLS | {"ingress": INGRESS | {"annotations": annotations}})
    assert annotations.items() <= only(objects, "Ingress")["metadata"]["annotations"].items()


@pytest.mark.parametrize(
    ("values", "given", "termination"),
    [
        ({}, {}, "edge"),
        ({"grpcTls": MUTUAL_TLS["grpcTls"]}, {"insecureEdgeTerminationPolicy": "None"}, "edge"),
        (HTTP_TLS, {"destinationCACertificate": CERTIFICATE}, "reencrypt"),
        (HTTP_TLS, {"termination": "passthrough"}, "passthrough"),
        (MUTUAL_TLS, {}, "passthrough"),
    ],
)
def test_a_route_ends_tls_where_the_server_lets_it(values, given, termination):
    expected = {"termination": termination, "insecureEdgeTerminationPolicy": "Redirect"} | given
    assert only(render(values | OPEN | route(**given)), "Route")["spec"]["tls"] == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"env": {"API_KEY": key_from()}, "secrets": {"apiKey": {"value": "a"}}}, "one or the"),
        ({"env": {"API_KEYS_FILE": "/keys"}, "secrets": KEYS_FILE}, "one or the other"),
        ({"secrets": {"apiKeysFile": {"name": "a"}}}, "either a value, or the name and key"),
        ({"secrets": {"apiKeysFile": {"value": {"a": "key"}}}}, "apiKeysFile.value.*want string"),
        (
            {
                "env": {"API_KEYS_FILE": "/keys"},
                "volumes": [{"name": "keys", "secret": {"secretName": "a"}}],
                "volumeMounts": [{"name": "keys", "mountPath": "/keys", "subPath": "keys"}],
            },
            "a revoked key would keep working",
        ),
        (route() | {"envFrom": [{"secretRef": {"name": "a"}}]}, "cannot see a key in envFrom"),
        ({"env": {"HTTP_TLS": True}}, "Set httpTls.enabled instead"),
        ({"httpTls": {"enabled": True}}, "needs grpcTls.secretName"),
        (route(termination="Edge"), "termination.*'edge', 'reencrypt', 'passthrough'"),
        (route(termination="reencrypt"), "reencrypt needs httpTls.enabled"),
        (route(termination="passthrough"), "passthrough needs httpTls.enabled"),
        (route(destinationCACertificate=CERTIFICATE), "is for reencrypt"),
        (HTTP_TLS | route(destinationCACertificate="ca.crt"), "BEGIN CERTIFICATE"),
        (HTTP_TLS | route(termination="edge"), "Use reencrypt or passthrough"),
        (MUTUAL_TLS | route(termination="edge"), "Use passthrough"),
        (MUTUAL_TLS | route(termination="reencrypt"), "Use passthrough"),
        (MUTUAL_TLS | route(insecureEdgeTerminationPolicy="Allow"), "cannot allow plain HTTP"),
        (MUTUAL_TLS | {"ingress": INGRESS}, "passthrough annotation"),
        (HTTP_TLS | {"serviceMonitor": {"enabled": True}}, "needs serviceMonitor.tlsConfig"),
        ({"serviceMonitor": {"enabled": True, "tlsConfig": {"serverName": "a"}}}, "needs httpTls"),
        (
            HTTP_TLS | {"inferencePool": {"enabled": True, "endpointPicker": {"name": "a"}}},
            "inferencePool or httpTls, not both",
        ),
    ],
)
def test_keys_and_tls_that_cannot_work_are_refused(values, message):
    with pytest.raises(RefusedError, match=message):
        render(values)
