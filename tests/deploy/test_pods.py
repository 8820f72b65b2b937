"""What the chart and the KServe runtime say to run, run for real."""

import base64
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy.chart import GROUP, MUTUAL_TLS, container, pod_templates, render
from tests.deploy.kserve import predictor_template
from tests.deploy.pod import IN_CLUSTER, ON_CPU, UID, Pod, write_certificate
from tests.deploy.programs import free_ports
from tests.support.certificates import authority, client_context
from tests.support.server import PATIENCE, greedy, wait_until

pytestmark = pytest.mark.deploy


def test_the_stand_in_confines_a_container(tiny_model, tmp_path):
    (template,) = pod_templates(render(ON_CPU))
    script = """
        echo $$ $(id -u) $(id -G) $(getent passwd $(id -u)) $(grep CapBnd /proc/self/status)
        for folder in / /etc /usr /var/tmp /root /home /models /data /tmp /dev/shm; do
            if test -w $folder; then echo $folder; fi
        done
    """
    container(template)["command"] = ["sh", "-c", script]
    with Pod(template, tmp_path, {"/models": tiny_model}) as pod:
        assert pod.process.wait(PATIENCE) == 0
        identity, *writable = pod.log.splitlines()
    assert identity == f"1 {UID} 0 CapBnd: {0:016}"
    assert writable == ["/data", "/tmp", "/dev/shm"]


def test_a_pod_starts_serves_with_its_secrets_and_drains(tiny_model, tmp_path):
    tls = write_certificate(tmp_path / "tls")
    values = {
        "secrets": {"apiKey": {"value": "the-api-key"}},
        "grpcTls": {"secretName": "certificate", "verifyClients": True},
        "env": ON_CPU["env"] | {"DRAIN_DELAY": PATIENCE},
        "drainSeconds": PATIENCE,
    }
    objects = render(ON_CPU | values)
    (template,) = pod_templates(objects)
    contents = {"/models": tiny_model, "/tls": tls}
    with Pod(template, tmp_path, contents, objects=objects, injected=IN_CLUSTER) as pod:
        pod.wait_until_started()
        assert pod.http.post("/v1/completions", json=greedy([5], 3)).status_code == 401
        pod.http.headers["authorization"] = "Bearer the-api-key"
        assert pod.post("/v1/completions", **greedy([5], 3))["model"] == "tiny"
        schema = {"type": "regex", "value": "yes|no"}
        response = pod.post("/generate", inputs="Well?", parameters={"grammar": schema})
        assert response["generated_text"] in ("yes", "no")

        files = [(tls / name).read_bytes() for name in ("ca.crt", "tls.key", "tls.crt")]
        credentials = grpc.ssl_channel_credentials(*files)
        with grpc.secure_channel(f"127.0.0.1:{pod.port('grpc')}", credentials) as channel:
            request = health_pb2.HealthCheckRequest(service="readiness")
            health = health_pb2_grpc.HealthStub(channel).Check(request, PATIENCE)
        assert health.status == health.SERVING

        pod.first_process.send_signal(signal.SIGTERM)
        wait_until(lambda: not pod.passes("readinessProbe"))
        assert pod.passes("livenessProbe")
        assert pod.post("/v1/completions", **greedy([5], 3))["usage"]["completion_tokens"] == 3
        assert pod.complaints == []


def test_a_leader_and_a_worker_start_serve_and_stop_together(tiny_model, tmp_path):
    (port,) = free_ports(1)
    # The worker has no keys file, and its probes and the leader's have no client certificate.
    secrets = GROUP["secrets"] | {"apiKeysFile": {"value": "search: search-key-0123456789"}}
    values = {"env": ON_CPU["env"] | {"MASTER_PORT": port}, "secrets": secrets}
    objects = render(ON_CPU | GROUP | MUTUAL_TLS | values)
    tls = write_certificate(tmp_path / "tls")
    client = client_context(authority().issue_cert("search", common_name="search"))
    templates = pod_templates(objects)

    def start(index):
        injected = IN_CLUSTER | {
            "LWS_LEADER_ADDRESS": "127.0.0.1",
            "LWS_GROUP_SIZE": len(templates),
            "LWS_WORKER_INDEX": index,
        }
        folder, contents = tmp_path / str(index), {"/models": tiny_model, "/tls": tls}
        return Pod(templates[index], folder, contents, objects=objects, injected=injected)

    with start(1) as worker:
        # However long it waits, the kubelet has no reason to restart it.
        wait_until(lambda: worker.passes("startupProbe"))
        assert worker.passes("livenessProbe")
        assert not worker.passes("readinessProbe")
        with start(0) as leader:
            leader.wait_until_started(client)
            leader.http.headers["authorization"] = "Bearer search-key-0123456789"
            worker.wait_until_started(client)
            assert len(worker.children("plimsoll_shard")) == 1
            response = leader.post("/v1/completions", **greedy([5], 3))
            assert response["usage"]["completion_tokens"] == 3
            for pod in (leader, worker):
                pod.first_process.send_signal(signal.SIGTERM)
            assert [pod.process.wait(PATIENCE) for pod in (leader, worker)] == [0, 0]


def test_the_kserve_runtime_serves_under_the_services_name(tiny_model, tmp_path):
    template = predictor_template()
    container(template)["args"] += ["--max-batch-total-tokens=256"]
    # Knative sets PORT to the port that is published, which may be gRPC's.
    injected = IN_CLUSTER | {"PORT": 8033}
    data = {"api-key": base64.b64encode(b"the-api-key")}
    secret = {"kind": "Secret", "metadata": {"name": "plimsoll-keys"}, "data": data}
    contents = {"/mnt/models": tiny_model}
    with Pod(template, tmp_path, contents, objects=[secret], injected=injected) as pod:
        pod.wait_until_started()
        assert pod.http.post("/v1/completions", json=greedy([5], 3)).status_code == 401
        pod.http.headers["authorization"] = "Bearer the-api-key"
        assert pod.post("/v1/completions", **greedy([5], 3))["model"] == "llama"
        annotations = template["metadata"]["annotations"]
        pod.connect(int(annotations["prometheus.kserve.io/port"]))
        assert (
            "tgi_request_success 1" in pod.http.get(annotations["prometheus.kserve.io/path"]).text
        )
        assert pod.complaints == []
