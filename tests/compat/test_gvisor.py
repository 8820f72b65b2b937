"""Real servers under gVisor, which GKE Sandbox and some GPU clouds put their containers in."""

import json
import os
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

from plimsoll_proto.sizes import GIB, KIB, MIB
from tests.compat.environments import HERE, run
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.oracle import random_prompt
from tests.support.server import ROOT, tokens_and_logprobs

pytestmark = pytest.mark.compat


def in_sandbox(*arguments):
    """Run Python on a copy-on-write view of this machine's files, and return the JSON it prints."""
    assert shutil.which("runsc"), "runsc is missing: install gVisor, as Debian's package `runsc`"
    # runsc is gVisor's runtime. With ptrace it needs no /dev/kvm.
    flags = ["--network=none", "--platform=ptrace", *["--rootless"] * (os.geteuid() != 0)]
    python = "env", f"PYTHONPATH={ROOT}", sys.executable
    return json.loads(run("runsc", *flags, "do", "--quiet", *python, *arguments, cwd=ROOT).stdout)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_server_keeps_its_promise(tiny_model, tiny_oracle, shards):
    flags = {"memory_limit": "2GiB", "max_concurrent_requests": 32, "num_shard": shards}
    prompt = random_prompt(70, VOCAB_SIZE)
    arguments = json.dumps([str(tiny_model), flags, prompt, 400])
    seen = in_sandbox(HERE / "drivers/serve_in_sandbox.py", arguments)
    memory, worst_case = seen["memory"], seen["worst_case"]
    print(seen["start_log"], worst_case, seen["headroom"], seen["taken_from_the_sandbox"])

    tiny_oracle.check_greedy(prompt, *tokens_and_logprobs(seen["greedy"]))
    assert seen["grpc_tokens"] == 3
    assert "too complex" in seen["costly_grammar"]
    assert seen["grammar"]["choices"][0]["text"].isdigit()
    assert worst_case["failures"] == {}
    assert worst_case["least_headroom"] > 0
    # Warmup may have had to shrink the pool once.
    assert 0.95 * 2 * GIB < sum(memory.values()) <= 2 * GIB
    # The metric may count too much, but never less than the server took from the sandbox.
    assert memory["pool"] < seen["taken_from_the_sandbox"] < 2 * GIB - seen["headroom"]
    assert seen["exit_status"] == 0


def test_growth_beyond_the_limit_is_refused():
    script = """
from plimsoll_proto.process_memory import limit_growth
limit_growth(32 << 20)
held = []
try:
    while len(held) < 64:
        held.append(bytearray(1 << 20))
except MemoryError:
    pass
print(len(held))
"""
    assert 28 <= in_sandbox("-c", script) <= 32


@pytest.mark.parametrize(
    ("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_reading_a_few_rows_does_not_put_the_whole_file_in_the_peak(tmp_path, name, save):
    """Warmup would take that peak, which cannot be reset here, for the cost of a step."""
    path = tmp_path / name
    save({"weight": torch.zeros(256 * KIB, KIB, dtype=torch.uint8)}, path)
    script = f"""
from pathlib import Path
from plimsoll_proto.process_memory import PeakMeter
from plimsoll_shard.weights.stored import list_tensors
before = PeakMeter().peak()
list_tensors(Path({str(path)!r}))["weight"][100:200,]
print(PeakMeter().peak() - before)
"""
    assert in_sandbox("-c", script) < 32 * MIB
