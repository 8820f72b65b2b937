"""A deployment written for TGI starts unchanged."""

import json
import shutil

from tests.support.server import COMMAND, Server, free_port, greedy

LAUNCHER = [COMMAND.with_name("text-generation-launcher")]


def test_from_variables_alone(tiny_model):
    variables = {
        "MODEL_ID": tiny_model,
        "NUM_SHARD": 2,
        "MAX_INPUT_TOKENS": 1024,
        "MAX_TOTAL_TOKENS": 2048,
        "MAX_BATCH_PREFILL_TOKENS": 2048,
        "TRUST_REMOTE_CODE": "true",
        "JSON_OUTPUT": "true",
        "CUDA_GRAPHS": 0,
        "PORT": (port := free_port()),
        "HOSTNAME": "some-pod-7d9f",
        "PROMETHEUS_PORT": "tcp://prometheus:9090",
        "GRPC_PORT": "tcp://grpc:8033",
        "MASTER_PORT": "tcp://master:80",
    }
    with Server(env=variables, command=LAUNCHER) as server:
        info = server.info
        assert server.address[1] == port
        assert (info["num_shard"], info["max_input_tokens"], info["max_total_tokens"]) == (
            2,
            1024,
            2048,
        )
        assert server.post("/generate", inputs="x", parameters={"max_new_tokens": 3})
        lines = [json.loads(line) for line in server.log.splitlines()]
        assert any(
            "some-pod-7d9f" in line["message"] for line in lines if line["level"] == "WARNING"
        )


def test_from_flags_that_name_its_sockets_and_folders(tiny_model, tmp_path):
    rest = shutil.copytree(
        tiny_model, tmp_path / "rest", ignore=shutil.ignore_patterns("*.safetensors")
    )
    flags = {
        "sharded": "true",
        "num_shard": 2,
        "shard_uds_path": tmp_path / "shard",
        "master_addr": "127.0.0.1",
        "master_port": free_port(),
        "weights_cache_override": tiny_model,
        "max_input_length": 30,
        "max_batch_total_tokens": 64,
        "max_waiting_tokens": 20,
        "disable_custom_kernels": True,
    }
    with Server(rest, command=LAUNCHER, env={"COMPUTE_TYPE": "raft"}, **flags) as server:
        assert sorted(path.name for path in tmp_path.glob("shard-*")) == ["shard-0", "shard-1"]
        assert "--max-waiting-tokens has no effect" in server.log
        assert server.info["max_input_length"] == 30
        assert (
            server.http.post("/generate", json={"inputs": "x"}).headers["x-compute-type"] == "raft"
        )

        second = Server(tiny_model, shard_uds_path=tmp_path / "shard")
        assert "another server is using it" in second.failure()
        server.post("/v1/completions", **greedy("x", 3))


def test_a_cached_model_starts_offline_from_the_folder_given(real_model):
    variables = {
        "HUGGINGFACE_HUB_CACHE": real_model.parents[2],
        "HF_HOME": "/nowhere",
        "HF_HUB_OFFLINE": 1,
    }
    flags = {"port": 0, "grpc_port": 0, "max_batch_total_tokens": 32, "max_batch_prefill_tokens": 8}
    with Server(env=variables | {"REVISION": real_model.name}, **flags) as server:
        assert server.info["model_sha"] == real_model.name
