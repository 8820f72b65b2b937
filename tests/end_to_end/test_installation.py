"""A wheel, installed away from the checkout, serves with its own kernels and runs `batch`."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.batches import Batch, results_of, write_lines
from tests.support.server import ROOT, Server, greedy

PIP = [sys.executable, "-m", "pip", "--quiet"]


def run_batch(command, output, **flags):
    prompts = write_lines(output.with_suffix(".in"), [greedy([5], 3)])
    with Batch(prompts, output, command=command, **flags) as batch:
        assert batch.status() == 0
    assert results_of(output)["line-1"]["response"]["body"]["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_an_installed_copy_serves_and_runs_a_batch(tiny_model, tmp_path, source):
    venv.create(tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    # It borrows the dependencies. A folder named this way has its own .pth files ignored, so the
    # checkout stays out of sight.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        build = [*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT]
        # `make setup` has compiled the kernels there. The git case compiles them from nothing.
        build += ["--config-settings", "build-dir=build"]
        subprocess.run(build, check=True, env=os.environ | {"PATH": path})
        (requirement,) = tmp_path.glob("*.whl")
    install = ["--python", tmp_path / "venv/bin/python", "install", "--no-deps", "-I", requirement]
    subprocess.run([*PIP, *install], check=True)

    command = tmp_path / "venv/bin/plimsoll"
    with Server(tiny_model, command=(command, "serve"), max_batch_total_tokens=64) as server:
        assert server.post("/v1/completions", **greedy([5], 3))["usage"]["completion_tokens"] == 3
        (shard,) = server.children("plimsoll_shard")
        (kernels,) = [Path(m.path) for m in shard.memory_maps() if "/_kernels." in m.path]
        assert kernels.is_relative_to(packages)
        run_batch(command, tmp_path / "shared", url=server.url)
    if source == "git":  # a second start takes too long for the default tests
        run_batch(command, tmp_path / "private", model_id=tiny_model, max_batch_total_tokens=64)
