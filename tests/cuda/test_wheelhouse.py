"""What `make wheelhouse` and an offline `make gpu-check` refuse. `make compat` runs them whole."""

import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import packaging
import pytest

from tests.support.server import ROOT

THIS_PYTHON = ".".join(platform.python_version_tuple()[:2])
PYPROJECT = """
build-system.requires = []
project.dependencies = {}
project.optional-dependencies.dev = ["ruff", "triton>=3.6"]
"""


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "wheelhouse").mkdir()
    return tmp_path


def write_wheel(folder, name, version, files=()):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0")
        for path, content in dict(files).items():
            wheel.writestr(path, content)


def write_target(checkout, python):
    target = {"python": python, "architecture": platform.machine()}
    (checkout / "wheelhouse/target.json").write_text(json.dumps(target))


def complaint_of(checkout, script, *arguments, **variables):
    command = [sys.executable, checkout / "scripts" / script, *arguments]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    assert not (checkout / "build").exists()
    return run.stderr


def test_a_wheelhouse_for_another_python_is_refused(checkout):
    write_target(checkout, "3.99")
    complaint = complaint_of(checkout, "offline_python.py")
    assert "The wheelhouse is for Python 3.99" in complaint
    assert f"make wheelhouse WHEELHOUSE_PYTHON={THIS_PYTHON}" in complaint


def test_all_that_is_missing_or_too_old_is_named(checkout):
    wanted = ["numpy>=2", "torch>=99", "orjson>=3", "grpcio>=1.86", "uvloop>=0.21"]
    (checkout / "pyproject.toml").write_text(PYPROJECT.format(wanted))
    write_target(checkout, THIS_PYTHON)
    source = Path(packaging.__file__).parent
    files = {str(path.relative_to(source.parent)): path.read_text() for path in source.glob("*.py")}
    write_wheel(checkout / "wheelhouse", "packaging", packaging.__version__, files)
    write_wheel(checkout / "wheelhouse", "grpcio", "1.74")
    write_wheel(checkout / "wheelhouse", "uvloop", "0.21")
    lines = complaint_of(checkout, "offline_python.py").splitlines()
    torch, *others = [line.strip() for line in lines if "is needed" in line]
    assert torch.startswith(f"torch>=99 is needed, and {sys.executable} has 2.")
    assert others == [
        "orjson>=3 is needed, and the wheelhouse has none",
        "grpcio>=1.86 is needed, and the wheelhouse has 1.74",
    ]


def test_wheels_that_are_too_large_leave_the_old_wheelhouse(checkout):
    (checkout / "pyproject.toml").write_text(PYPROJECT.format(["torch", "large"]))
    (checkout / "requirements.txt").write_text("large==1")
    write_target(checkout, "3.12")
    write_wheel(checkout, "large", "1", {"data": bytes(55 * 2**20)})
    write_wheel(checkout, "large", "2")
    write_wheel(checkout, "pip", "1")
    arguments = "--python-version=3.12", "--architecture=x86_64"
    local = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(checkout)}
    complaint = complaint_of(checkout, "gather_wheels.py", *arguments, **local)
    assert "must stay under 55 MiB. The largest is large-1-" in complaint
    assert list((checkout / "wheelhouse").iterdir()) == [checkout / "wheelhouse/target.json"]
