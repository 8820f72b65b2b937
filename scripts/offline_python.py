"""Runs this Python with the given arguments, with the wheelhouse and the checkout on its path.

They are installed once, with no network, into a virtual environment that falls back on this
Python's own packages. Nothing is installed into this Python.
"""

import json
import os
import platform
import subprocess
import sys
import venv
from importlib.metadata import distributions
from pathlib import Path

from gather_wheels import (
    MACHINE_PACKAGES,
    ROOT,
    TARGET_FILE,
    WHEELHOUSE,
    package_name,
    requirements,
)

ENVIRONMENT = ROOT / "build/offline-venv"
PYTHON = ENVIRONMENT / "bin/python"
_GATHER = "Run `make wheelhouse{}` on a machine with a network, and copy wheelhouse/ here."


def check_target() -> None:
    if not (WHEELHOUSE / TARGET_FILE).exists():
        sys.exit(f"{WHEELHOUSE} is incomplete. {_GATHER.format('')}")
    target = json.loads((WHEELHOUSE / TARGET_FILE).read_text())
    python, architecture = ".".join(platform.python_version_tuple()[:2]), platform.machine()
    if (target["python"], target["architecture"]) != (python, architecture):
        remedy = _GATHER.format(f" WHEELHOUSE_PYTHON={python} WHEELHOUSE_ARCH={architecture}")
        sys.exit(
            f"The wheelhouse is for Python {target['python']} on {target['architecture']}, and "
            f"{sys.executable} is Python {python} on {architecture}. {remedy} "
            "Or choose another Python with PYTHON=, or delete wheelhouse/ to use .venv."
        )


def check_versions(wheels: list[str], own_path: list[str]) -> None:
    """Name everything that is missing or has the wrong version, all at once."""
    sys.path.insert(0, _wheel_of("packaging", wheels))
    from packaging.requirements import Requirement

    problems, remedies = [], set()
    for text in requirements():
        requirement, name = Requirement(text), package_name(text)
        if name in MACHINE_PACKAGES:
            place, path = sys.executable, own_path
            remedy = "Choose the Python that has torch with PYTHON=, or upgrade its packages."
        else:
            place, path, remedy = "the wheelhouse", wheels, _GATHER.format("")
        found = next((each.version for each in distributions(name=name, path=path)), None)
        if found is None or not requirement.specifier.contains(found, prereleases=True):
            problems.append(f"  {text} is needed, and {place} has {found or 'none'}")
            remedies.add(remedy)
    if problems:
        sys.exit("\n".join(["Packages are missing or too old:", *problems, *sorted(remedies)]))


def install(wheels: list[str], own_path: list[str]) -> None:
    # Contents and not times, since copying the checkout again gives every file a new time.
    inputs = json.dumps([sys.executable, own_path, wheels, (ROOT / "pyproject.toml").read_text()])
    record = ENVIRONMENT / "inputs.json"
    if record.exists() and record.read_text() == inputs:
        return
    print(f"Installing the wheelhouse into {ENVIRONMENT}", flush=True)
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    _pip_install(wheels, *wheels)
    # The checkout is used in place, so an edit takes effect at once. The C++ extensions are not
    # built: only shards on the CPU load them.
    settings = "--config-settings=wheel.cmake=false", "--config-settings=editable.mode=inplace"
    _pip_install(wheels, "--no-deps", "--no-build-isolation", *settings, f"--editable={ROOT}")
    # --system-site-packages would miss the packages of a Python that is a virtual environment too.
    (packages,) = ENVIRONMENT.glob("lib/*/site-packages")
    (packages / "zz-machine.pth").write_text("\n".join(own_path))  # these files load in name order
    record.write_text(inputs)


def _pip_install(wheels: list[str], *arguments: str) -> None:
    # No setting of the machine's may send pip to an index, or to another folder.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PIP_")}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PYTHONPATH": _wheel_of("pip", wheels)}
    options = "--quiet", "--no-index", "--no-compile", "--no-cache-dir", "--ignore-installed"
    command = [str(PYTHON), "-m", "pip", "install", *options, *arguments]
    if subprocess.run(command, env=environment).returncode:
        sys.exit(f"The wheelhouse could not be installed. {_GATHER.format('')}")


def _wheel_of(name: str, wheels: list[str]) -> str:
    for wheel in wheels:
        if Path(wheel).name.startswith(f"{name}-"):
            return wheel
    sys.exit(f"The wheelhouse has no {name}. {_GATHER.format('')}")


if __name__ == "__main__":
    check_target()
    wheels = sorted(map(str, WHEELHOUSE.glob("*.whl")))
    own_path = [entry for entry in sys.path if entry != str(ROOT / "scripts")]
    check_versions(wheels, own_path)
    install(wheels, own_path)
    # Its entries are in own_path. As a variable they would come before the wheelhouse's packages.
    os.environ.pop("PYTHONPATH", None)
    os.execv(PYTHON, [str(PYTHON), *sys.argv[1:]])
