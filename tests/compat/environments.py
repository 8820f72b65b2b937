"""Runs programs from the environments that `make compat` makes."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.server import PATIENCE, ROOT

HERE = Path(__file__).parent
# The model is already on disk, so a client has no reason to call anything but the server.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "no_proxy": "127.0.0.1"}


def program(environment, name):
    path = ROOT / ".compat" / environment / "bin" / name
    assert path.exists(), f"{path} is missing: run `make compat`"
    return path


def run(*command, succeeds=True, cwd=None, env=None):
    finished = subprocess.run(
        [str(part) for part in command],
        env=os.environ | OFFLINE | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (finished.returncode == 0) == succeeds, finished.stdout + finished.stderr
    return finished


def drive(driver, *arguments, environment="libraries", env=None):
    """Arguments go to a script in drivers/, and its result comes back, as JSON."""
    script = HERE / "drivers" / f"{driver}.py"
    python = program(environment, "python")
    return json.loads(run(python, script, json.dumps(arguments), env=env).stdout)
