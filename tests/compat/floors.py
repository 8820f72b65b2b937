"""The lowest version that pyproject.toml allows of each requirement.

Run as a script, it prints them as a requirements file. It needs only the standard library.
"""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def lowest_versions():
    """By name. All that users install must have a floor. Development tools need none."""
    file = tomllib.loads(PYPROJECT.read_text())
    extras = file["project"]["optional-dependencies"]
    requirements = [line for line in extras.pop("dev", []) if ">=" in line]
    for group in (
        file["build-system"]["requires"],
        file["project"]["dependencies"],
        *extras.values(),
    ):
        requirements += group
    versions = {}
    for requirement in requirements:
        match = re.fullmatch(r"([\w.-]+)>=([\d.]+)(,<[\d.]+)?", requirement)
        if not match:
            raise ValueError(f"Write {requirement!r} in pyproject.toml as NAME>=VERSION.")
        versions[match[1]] = match[2]
    return versions


if __name__ == "__main__":
    for name, version in lowest_versions().items():
        print(f"{name}=={version}")
