"""`make wheelhouse`: download what a machine with its own torch lacks to run `make gpu-check`."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - this runs on whichever Python the machine has
    sys.exit(f"Plimsoll needs Python 3.11 or later, and {sys.executable} is older. Set PYTHON=.")

import tomllib

ROOT = Path(__file__).resolve().parents[1]
WHEELHOUSE = ROOT / "wheelhouse"
# In the wheelhouse: the Python version and the processor that its wheels are for.
TARGET_FILE = "target.json"
# These come from the machine. They are large, or torch and transformers restrict their versions.
MACHINE_PACKAGES = {
    "huggingface-hub",
    "numpy",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
    "triton",
}
MAX_MIB = 55
# llguidance has no wheel for a glibc older than 2.31. pip takes only the versions that are named.
_PLATFORMS = [*(f"manylinux_2_{minor}" for minor in range(31, 4, -1)), "manylinux2014"]


def package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def requirements() -> list[str]:
    """What it takes to install Plimsoll from the checkout and to run it on a GPU."""
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    triton = [each for each in extras if package_name(each) == "triton"]
    return [*config["build-system"]["requires"], *project["dependencies"], *triton]


def gather(python_version: str, architecture: str) -> None:
    """The old wheelhouse is replaced only once the new one is complete."""
    wanted = [each for each in requirements() if package_name(each) not in MACHINE_PACKAGES]
    with tempfile.TemporaryDirectory() as folder:
        # The machine's Python may have no pip, or an old one.
        _download([*wanted, "pip"], python_version, architecture, folder)
        wheels = list(Path(folder).iterdir())
        mib = sum(wheel.stat().st_size for wheel in wheels) / 2**20
        if mib >= MAX_MIB:
            largest = max(wheels, key=lambda wheel: wheel.stat().st_size)
            sys.exit(
                f"The wheels take {mib:.1f} MiB, and must stay under {MAX_MIB} MiB. "
                f"The largest is {largest.name}."
            )
        shutil.rmtree(WHEELHOUSE, ignore_errors=True)
        WHEELHOUSE.mkdir()
        for wheel in wheels:
            shutil.move(wheel, WHEELHOUSE)
    target = {"python": python_version, "architecture": architecture}
    (WHEELHOUSE / TARGET_FILE).write_text(json.dumps(target))
    print(
        f"{WHEELHOUSE} has {len(wheels)} wheels, {mib:.1f} MiB, "
        f"for Python {python_version} on {architecture}."
    )


def _download(wanted: Sequence[str], python_version: str, architecture: str, folder: str) -> None:
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"),
        f"--dest={folder}",
        f"--constraint={ROOT / 'requirements.txt'}",
        f"--python-version={python_version}",
        *(f"--platform={platform}_{architecture}" for platform in _PLATFORMS),
    ]
    if subprocess.run([*command, *wanted]).returncode:
        sys.exit(f"pip could not get the wheels for Python {python_version} on {architecture}.")


def _python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+", text) or int(text[2:]) < 11:
        raise argparse.ArgumentTypeError(f"give a version such as 3.12, from 3.11 on, not {text!r}")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", type=_python_version, required=True)
    parser.add_argument("--architecture", choices=["x86_64", "aarch64"], required=True)
    arguments = parser.parse_args()
    gather(arguments.python_version, arguments.architecture)
