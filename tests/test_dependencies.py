"""pyproject.toml declares what the source imports, and nothing else."""

import ast
import sys
import tomllib
from importlib.metadata import distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.compat.floors import PYPROJECT, lowest_versions

# torch's CUDA build brings the version of Triton that it works with, and a CPU needs none.
COMES_WITH_TORCH = {"triton"}


def imported_modules(packages):
    for path in (path for package in packages for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distributions_by_module():
    """By full name, since several distributions share `opentelemetry` and `google`."""
    owners = {}
    for distribution in distributions():
        name = canonicalize_name(distribution.name)
        for line in (distribution.read_text("RECORD") or "").splitlines():
            if (path := line.partition(",")[0]).endswith(".py"):
                owners[path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")] = name
    return owners


def test_the_declared_dependencies_are_the_imported_ones():
    file = tomllib.loads(PYPROJECT.read_text())
    packages = [
        PYPROJECT.parent / path for path in file["tool"]["scikit-build"]["wheel"]["packages"]
    ]
    not_dependencies = sys.stdlib_module_names | {package.name for package in packages}
    owners, imported = distributions_by_module(), set()
    for module in imported_modules(packages):
        if module.partition(".")[0] not in not_dependencies:
            while module not in owners and "." in module:
                module = module.rpartition(".")[0]
            imported.add(owners.get(module, module))

    project = file["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["plot"]
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    assert imported - COMES_WITH_TORCH == declared
    assert declared <= lowest_versions().keys()
