"""As much of the Containerfile as can be checked without building it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from plimsoll_launcher.settings.parsing import read_settings
from plimsoll_proto.errors import StartError
from tests.deploy import image
from tests.deploy.pod import Pod
from tests.deploy.programs import DEPLOY
from tests.support.server import COMMAND, ROOT, greedy

pytestmark = pytest.mark.deploy


def _script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_what_it_copies_builds_the_whole_wheel(tmp_path):
    patterns = (ROOT / ".containerignore").read_text().split()
    anywhere = [pattern.removeprefix("**/") for pattern in patterns if pattern.startswith("**/")]
    source = tmp_path / "source"
    source.mkdir()
    for names, destination in image.copies("wheel"):
        for name in names:
            assert not any(Path(name).match(pattern) for pattern in patterns)
            if (ROOT / name).is_dir():
                ignore = shutil.ignore_patterns(*anywhere)
                shutil.copytree(ROOT / name, source / destination, ignore=ignore)
            else:
                shutil.copy(ROOT / name, source / destination)
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source]
    environment = os.environ | {
        "PATH": f"{COMMAND.parent}:{os.environ['PATH']}",
        "CMAKE_CXX_COMPILER_LAUNCHER": _script(tmp_path / "unoptimised", 'exec "$@" -O0'),
    }
    subprocess.run(build, check=True, cwd=tmp_path, env=environment)

    (wheel,) = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    modules = {
        Path(*each.relative_to(ROOT).parts[1:]) for each in ROOT.glob("*/plimsoll_*/**/*.py")
    }
    assert modules
    assert set(map(str, modules)) <= packed
    extensions = re.findall(r"nanobind_add_module\((\w+)", (ROOT / "CMakeLists.txt").read_text())
    built = {Path(name).name.split(".")[0] for name in packed if name.endswith(".so")}
    assert built == set(extensions) >= {"_kernels"}


@pytest.mark.parametrize("stage", ["cpu", "cuda"])
def test_its_user_is_one_that_kubernetes_can_tell_is_not_root(stage):
    assert int(image.instructions(stage, "USER")[-1].split(":")[0]) > 0


@pytest.mark.parametrize(
    ("hostname", "address"),
    [
        ("3f9a1c77b2d0", "0.0.0.0"),
        ("123456789012", "0.0.0.0"),
        ("gpu.rack.example.com", "0.0.0.0"),
        ("", "0.0.0.0"),
        ("127.0.0.1", "127.0.0.1"),
        ("::", "::"),
        ("localhost", "127.0.0.1"),
        ("LOCALHOST", "127.0.0.1"),
        ("127.0.0.1\r", "127.0.0.1"),
        ('"localhost"', "127.0.0.1"),
    ],
)
def test_the_entry_point_opens_the_ports_unless_given_an_address(tmp_path, hostname, address):
    _script(tmp_path / "plimsoll", 'printf "%s\\n" "$HOSTNAME" "$@"')
    environment = {"PATH": tmp_path, "HOSTNAME": hostname}
    output = subprocess.check_output([DEPLOY / "entrypoint.sh", "a b", "-p"], env=environment)
    passed, *arguments = output.decode().removesuffix("\n").split("\n")
    assert arguments == ["serve", "a b", "-p"]
    settings, warnings = read_settings({}, {"HOSTNAME": passed})
    assert (settings.hostname, warnings) == (address, [])


@pytest.mark.parametrize("hostname", ["127.0.1", "localhost:80"])
def test_the_entry_point_leaves_a_mistyped_address_to_be_refused(tmp_path, hostname):
    _script(tmp_path / "plimsoll", 'printf %s "$HOSTNAME"')
    environment = {"PATH": tmp_path, "HOSTNAME": hostname}
    passed = subprocess.check_output([DEPLOY / "entrypoint.sh"], env=environment, text=True)
    with pytest.raises(StartError, match="HOSTNAME is"):
        read_settings({}, {"HOSTNAME": passed})


@pytest.mark.parametrize(
    ("arguments", "variables", "port"),
    [
        (["serve"], {}, 8080),
        (["serve"], {"SAGEMAKER_BIND_TO_PORT": "9001"}, 9001),
        (["serve"], {"PORT": "9000", "SAGEMAKER_BIND_TO_PORT": "9001"}, 9000),
        ([], {}, 80),
    ],
)
def test_run_as_sagemaker_runs_it_it_takes_port_8080(tmp_path, arguments, variables, port):
    _script(tmp_path / "plimsoll", 'echo "$PORT" "$@"')
    environment = image.environment("cpu") | variables | {"PATH": tmp_path}
    output = subprocess.check_output([DEPLOY / "entrypoint.sh", *arguments], env=environment)
    assert output.decode() == f"{port} serve\n"


@pytest.mark.parametrize(
    ("variables", "defaults", "port"),
    [
        ({}, {}, 80),
        ({"AIP_HTTP_PORT": "7080"}, {}, 7080),
        ({}, {"port": 8000}, 8000),
        ({"PORT": "9000"}, {"port": 8000}, 9000),
    ],
)
def test_the_images_own_port_counts_as_unset(variables, defaults, port):
    settings, warnings = read_settings({}, image.environment("cpu") | variables, defaults)
    assert (settings.port, warnings) == (port, [])


def test_it_serves_from_tgis_cache_on_tgis_port_with_flags_as_arguments(tiny_model, tmp_path):
    cached, commit = tmp_path / "cache/hub/models--someone--tiny", "a" * 40
    shutil.copytree(tiny_model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    arguments = (
        "--model-id someone/tiny --hostname 127.0.0.1 --grpc-port 0 --max-batch-total-tokens 256"
    )
    server = {
        "args": arguments.split(),
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        "startupProbe": {"httpGet": {"path": "/health", "port": 80}},
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("data", "tmp")],
    }
    volumes = [{"name": "data"}, {"name": "tmp", "emptyDir": {}}]
    template = {"spec": {"containers": [server], "volumes": volumes}}
    with Pod(template, tmp_path, {"/data": tmp_path / "cache"}) as pod:
        pod.wait_until_started()
        assert pod.post("/v1/completions", **greedy([5], 3))["model"] == "someone/tiny"
