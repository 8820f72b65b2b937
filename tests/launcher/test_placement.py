"""Finding GPUs, with a driver that is faked at its C interface."""

import json
import logging
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from plimsoll_launcher.cuda_driver import DriverError, Gpu
from plimsoll_launcher.nodes import placement
from plimsoll_launcher.settings.parsing import read_settings
from plimsoll_proto.errors import StartError
from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import GIB, MIB
from plimsoll_shard.config import GpuConfig
from plimsoll_shard.models.reading import read_spec
from tests.support.checkpoints import edit_json

T4, L4 = Gpu("Tesla T4", 15 * GIB, 7.5), Gpu("NVIDIA L4", 22 * GIB, 8.9, 13)
TWO_NODES = {"NUM_NODES": "2", "NODE_INDEX": "1", "MASTER_ADDR": "a", "GROUP_SECRET": "s" * 16}
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("STATUS")); }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_UNKNOWN"; return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = 10 + index; return 0; }
int cuDeviceGetName(char *name, int size, int d) { snprintf(name, size, "Card %d", d); return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t)device << 32; return 0; }
int cuDeviceGetAttribute(int *value, int which, int d) { *value = which == 75 ? 8 : 9; return 0; }
"""


@pytest.fixture
def place(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "plimsoll_launcher")

    def place(gpus, torch_cuda=13, shared_memory=GIB, **environment):
        def visible_gpus():
            if isinstance(gpus, Exception):
                raise gpus
            if chosen := environment.get("CUDA_VISIBLE_DEVICES"):
                return [gpus[int(name.removeprefix("GPU-"))] for name in chosen.split(",")]
            return gpus

        monkeypatch.setattr(placement, "visible_gpus", visible_gpus)
        monkeypatch.setattr(placement, "_cuda_version_of_torch", lambda: torch_cuda)
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=shared_memory))
        return placement.place(read_settings({}, environment).settings, environment)

    return place


@pytest.fixture
def model(tiny_model, tmp_path):
    (tmp_path / "config.json").write_text((tiny_model / "config.json").read_text())
    edit_json(tmp_path / "config.json", dtype="bfloat16", vocab_size=2_000_000)
    return read_spec(tmp_path)


def test_the_driver_is_asked(tmp_path):
    compiler = ["c++", "-xc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    script = "from plimsoll_launcher.cuda_driver import *; print([*map(tuple, visible_gpus())])"

    def ask(status):
        environment = {"LD_LIBRARY_PATH": str(tmp_path), "STATUS": str(status)}
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
        return (done.stdout or done.stderr).decode().splitlines()[-1]

    assert ask(0) == str([("Card 10", 40 * GIB, 8.9, 12), ("Card 11", 44 * GIB, 8.9, 12)])
    assert ask(100) == "[]"
    assert ask(999).endswith("DriverError: cuInit gave CUDA_ERROR_UNKNOWN")


def test_the_build_of_torch_is_read_rightly():
    import torch

    cuda = torch.version.cuda
    assert placement._cuda_version_of_torch() == (cuda and int(float(cuda)))


@pytest.mark.parametrize(
    ("gpus", "environment", "compute_type", "ranks"),
    [
        (0, {}, "1-cpu", [0]),
        (0, TWO_NODES, "2-cpu", [1]),
        (2, {"DEVICE": "cpu", "NUM_SHARD": "3"}, "3-cpu", [0, 1, 2]),
        (2, {"SHARDED": "true"}, "2-nvidia-l4", [0, 1]),
        (2, {"SHARDED": "false"}, "1-nvidia-l4", [0]),
        (2, {"SHARDED": "false", "NUM_SHARD": "2"}, "2-nvidia-l4", [0, 1]),
        (2, {"NUM_SHARD": "1"}, "1-nvidia-l4", [0]),
        (2, TWO_NODES, "4-nvidia-l4", [2, 3]),
        (3, {"NVIDIA_VISIBLE_DEVICES": "GPU-1,GPU-2"}, "2-nvidia-l4", [0, 1]),
        (2, {"NVIDIA_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "0,1"}, "2-nvidia-l4", [0, 1]),
        (2, {"NVIDIA_VISIBLE_DEVICES": "all"}, "2-nvidia-l4", [0, 1]),
        (2, {"NVIDIA_VISIBLE_DEVICES": "void"}, "2-nvidia-l4", [0, 1]),
    ],
)
def test_how_many_shards_run_and_where(place, gpus, environment, compute_type, ranks):
    placed = place([L4] * gpus, **environment)
    assert (placed.compute_type, list(placed.ranks)) == (compute_type, ranks)


@pytest.mark.parametrize(
    ("gpus", "options", "complaint"),
    [
        ([], {"DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "no NVIDIA GPU is visible .CUDA_"),
        ([L4], {"NUM_SHARD": "2"}, "needs 2 GPUs on this machine, but it has 1"),
        ([L4], {"SHARDED": "true"}, "--num-shard must be at least 2"),
        ([], TWO_NODES | {"NUM_SHARD": "1"}, "2 nodes, so --num-shard must be at least 2"),
        ([L4] * 8, {"shared_memory": 64 * MIB}, "/dev/shm has 64.* free"),
    ],
)
def test_what_cannot_work_is_refused(place, gpus, options, complaint):
    with pytest.raises(StartError, match=complaint):
        place(gpus, **options)


@pytest.mark.parametrize(
    ("gpus", "options", "problem"),
    [
        ([L4], {"torch_cuda": None}, "this build of torch has no CUDA"),
        ([L4._replace(cuda_version=12)], {}, "NVIDIA's driver is too old: it runs CUDA 12, and"),
        ([L4], {"PLIMSOLL_KERNELS": "avx2"}, "--kernels is avx2"),
        (DriverError("cuInit failed"), {}, "NVIDIA's driver does not work: cuInit failed"),
    ],
)
def test_an_unusable_gpu_is_a_warning_unless_asked_for(place, caplog, gpus, options, problem):
    assert place(gpus, **options).device == "cpu"
    assert f"Serving on the CPU, because {problem}" in caplog.text
    with pytest.raises(StartError, match=f"--device is cuda, but {problem}"):
        place(gpus, DEVICE="cuda", **options)


@pytest.mark.parametrize("granted", ["2", "GPU-2"])
def test_a_privileged_container_takes_the_card_that_it_was_given(place, granted):
    assert place([T4, T4, L4], NVIDIA_VISIBLE_DEVICES=granted).gpus == [L4]
    # In any other, that card is the only one, and has the number 0.
    assert place([L4], NVIDIA_VISIBLE_DEVICES=granted).gpus == [L4]


def test_small_shared_memory_matters_only_where_nccl_uses_it(place, caplog):
    place([L4], shared_memory=0)
    place([L4, L4], shared_memory=0, NCCL_SHM_DISABLE="1")
    assert "/dev/shm" not in caplog.text
    place([L4, L4], shared_memory=64 * MIB)
    assert "--shm-size 1g" in caplog.text


def test_the_caps_and_graphs_reach_the_shard_only_when_set(place):
    assert place([L4, L4], **TWO_NODES).gpu_config(3) == GpuConfig(1)
    caps = {"CUDA_MEMORY_FRACTION": "0.5", "TGI_WIGGLE_ROOM": "0.9", "MEMORY_LIMIT": "8GiB"}
    config = place([L4], CUDA_GRAPHS="8, 1,2", **caps).gpu_config(0)
    assert config == GpuConfig(0, (1, 2, 8), 8 * GIB, 0.45)
    assert place([L4], CUDA_GRAPHS="0").gpu_config(0).graph_sizes == ()


def test_steps_are_longer_on_gpus_unless_set(place):
    cases = place([]), place([L4]), place([L4], MAX_BATCH_PREFILL_TOKENS="512")
    assert [case.settings.max_batch_prefill_tokens for case in cases] == [512, 2048, 512]


@pytest.mark.parametrize("saved", ["bfloat16", "float16"])
def test_a_model_that_overflows_float16_never_gets_it(place, model, saved):
    gemma = replace(model, model_type="gemma3_text", dtype=saved, overflows_float16=True)
    assert place([]).choose_dtype(gemma) == place([L4]).choose_dtype(gemma) == "bfloat16"
    assert place([T4]).choose_dtype(gemma) == "float32"
    assert place([L4]).choose_dtype(replace(model, dtype=saved)) == saved
    for gpu, remedy in (L4, "bfloat16"), (T4, "float32"):
        with pytest.raises(StartError, match=f"gemma3_text models overflow. Use --dtype {remedy}"):
            place([gpu], DTYPE="float16").choose_dtype(gemma)


def test_a_t4_gets_float16(place, model, caplog):
    assert place([L4]).choose_dtype(model) == "bfloat16"
    assert place([T4], DTYPE="bfloat16").choose_dtype(model) == "bfloat16"
    assert place([L4, T4]).choose_dtype(model) == "float16"
    assert "the Tesla T4 (compute capability 7.5)" in caplog.text


def test_a_hopeless_start_is_refused_for_the_gpu_and_for_the_host(place, model):
    host = MemoryLimit(16 * GIB, "the cgroup")
    place([L4]).refuse_if_hopeless(model, host)
    with pytest.raises(StartError, match="5% of the NVIDIA L4 allows"):
        place([L4], CUDA_MEMORY_FRACTION="0.05").refuse_if_hopeless(model, host)
    with pytest.raises(StartError, match=r"swap 16.* the cgroup allows 16.* lower --swap-space"):
        place([L4], SWAP_SPACE="16GiB").refuse_if_hopeless(model, host)


def test_the_host_needs_room_for_cudas_libraries_on_each_gpu(place, model):
    def needed(placed):
        with pytest.raises(StartError, match="Not enough host memory") as refusal:
            placed.refuse_if_hopeless(model, MemoryLimit(MIB, "the cgroup"))
        return float(re.search(r"runtime ([\d.]+) MiB", str(refusal.value))[1]) * MIB

    assert needed(place([L4], **TWO_NODES)) - needed(place([], **TWO_NODES)) > 200 * MIB


def test_the_host_needs_room_for_the_weights_that_transformers_loads(place, tmp_path):
    config = {"model_type": "gpt2", "n_layer": 1, "n_positions": 1_000_000, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, placed = read_spec(tmp_path), place([L4, L4], MAX_TOTAL_TOKENS="1024")
    placed.refuse_if_hopeless(model, MemoryLimit(5 * GIB, "the cgroup"))
    with pytest.raises(StartError, match=r"Not enough host memory.*weights 2,930 MiB"):
        placed.refuse_if_hopeless(model, MemoryLimit(3 * GIB, "the cgroup"))


def test_only_gpus_on_several_nodes_need_locked_memory(place, monkeypatch):
    checks = []
    monkeypatch.setattr(placement, "require_locked_memory", checks.append)
    place([L4, L4]), place([], **TWO_NODES), place([L4], **TWO_NODES)
    assert checks == [TWO_NODES]
