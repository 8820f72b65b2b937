"""The real programs that `install-programs` fetches."""

import contextlib
import subprocess

import httpx

from tests.support.server import ROOT, free_port, wait_until

DEPLOY = ROOT / "deploy"


def _command(name, *arguments):
    program = ROOT / ".deploy/bin" / name
    assert program.exists(), f"{name} is missing. `make deploy-check` installs it."
    return [program, *map(str, arguments)]


class RefusedError(Exception):
    pass


def run(name, *arguments, text=None):
    result = subprocess.run(_command(name, *arguments), input=text, capture_output=True, text=True)
    if result.returncode:
        raise RefusedError(result.stdout + result.stderr)
    return result.stdout


def free_ports(count):
    return [free_port() for _ in range(count)]


@contextlib.contextmanager
def daemon(name, folder, ready_url, *arguments, **request):
    """Run a server, and enter once `ready_url` answers."""
    log = folder / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            _command(name, *arguments), cwd=folder, stdout=output, stderr=output
        )

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(ready_url, trust_env=False, **request).is_success

    try:
        wait_until(is_ready, name)
        yield
    finally:
        process.kill()
        process.wait()
