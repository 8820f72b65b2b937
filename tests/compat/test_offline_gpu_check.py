"""`make wheelhouse`, and then `make gpu-check` on a Python that has only torch and transformers."""

import platform
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.server import ROOT, clean_environment

pytestmark = pytest.mark.compat


def with_dependencies(names):
    found, left = {}, list(names)
    while left:
        package = distribution(left.pop())
        if package.name not in found:
            found[package.name] = package
            needs = map(Requirement, package.requires or [])
            left += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return found.values()


def python_with_only(folder, *names):
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    for package in with_dependencies(names):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    return folder / "bin/python", packages


def test_the_check_runs_from_the_wheelhouse_and_installs_it_once(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "wheelhouse"))
    python, packages = python_with_only(tmp_path / "machine", "torch", "triton", "transformers")
    own_packages = sorted(packages.iterdir())

    def make(*arguments, **variables):
        environment = clean_environment() | {"TRITON_INTERPRET": "0"} | variables
        run = subprocess.run(
            ["make", *arguments], cwd=checkout, env=environment, capture_output=True, text=True
        )
        return run.returncode, run.stdout + run.stderr

    version = ".".join(platform.python_version_tuple()[:2])
    target = f"WHEELHOUSE_PYTHON={version}", f"WHEELHOUSE_ARCH={platform.machine()}"
    status, output = make("wheelhouse", f"PYTHON={sys.executable}", *target)
    assert status == 0, output

    # The machine's own, older packages must not take the place of the wheelhouse's.
    (tmp_path / "old").mkdir()
    (tmp_path / "old/grpc.py").write_text("raise ImportError('too old')")
    machine = {"PYTHON": str(python), "PYTHONPATH": str(tmp_path / "old")}
    status, output = make("gpu-check", "REHEARSE=1", PARTS="graphs", **machine)
    assert status == 0, output
    assert "Installing the wheelhouse" in output
    assert "Rehearsed: graphs." in output

    with Path(checkout, "launcher/plimsoll_launcher/gpu_check/__init__.py").open("a") as source:
        source.write("print('an edit')\n")
    status, output = make("gpu-check", CUDA_VISIBLE_DEVICES="", REHEARSE="1", **machine)
    assert status != 0
    assert "an edit\nThis check needs a GPU" in output
    assert "Installing" not in output
    assert sorted(packages.iterdir()) == own_packages
    assert not (checkout / ".venv").exists()
