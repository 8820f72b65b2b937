"""A real `plimsoll serve`, with its real processes, on a free port of the loopback address."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from plimsoll_launcher.settings import Settings, variables
from tests.support.certificates import client_context
from tests.support.forking import ForkedLauncher, short_name

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("plimsoll")
ANY_PORTS = "--port", "0", "--grpc-port", "0"
# Only there to end a hung test: nothing is expected to come near it.
PATIENCE = 600
# Held until this process ends.
_PORT_CLAIMS = []


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    """One that stays free: the kernel does not hand it out, and no other test process picks it."""
    lowest_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in range(lowest_ephemeral - 1, 1023, -1):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0plimsoll-test-port-{port}")
            socket.create_server(("", port)).close()
        except OSError:
            claim.close()
        else:
            _PORT_CLAIMS.append(claim)
            return port
    raise AssertionError("no port below the ephemeral range is free")


def clean_environment():
    settings = {key for name in Settings.model_fields for key in variables(name)}
    return {key: value for key, value in os.environ.items() if key not in settings}


def injection(module):
    """The variables that have each process import a module of tests/support/injected."""
    path = f"{ROOT / 'tests/support/injected'}:{ROOT}"
    return {"PYTHONPATH": path, "INJECTED_MODULE": module} if module else {}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def has_halted(process):
    """Whether it has stopped or ended. A signal takes effect only once its process gets a core."""
    try:
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def runs_module(process, module):
    try:
        is_forked = process.name() == short_name(module) and is_alive(process)
        return is_forked or module in process.cmdline()
    except psutil.NoSuchProcess:  # a zombie is one too
        return False


class Server:
    """Flags are keywords. `inject` names a module of tests/support/injected for the children."""

    def __init__(self, model=None, *, env=None, inject=None, command=(COMMAND, "serve"), **flags):
        arguments = [*command] if model is None else [*command, "--model-id", model, *ANY_PORTS]
        for name, value in flags.items():
            arguments += ["--" + name.replace("_", "-"), *([] if value is True else [value])]
        environment = clean_environment() | {k: str(v) for k, v in (env or {}).items()}
        environment |= injection(inject)
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        self.process = self._launch([str(argument) for argument in arguments], environment)
        self._seen = set()
        self.url = self.http = None

    def _launch(self, command, environment):
        environment.pop("OMP_WAIT_POLICY", None)  # the tests set it, and users do not
        with self._log.open("w") as log:
            return psutil.Popen(
                command,
                env=environment,
                cwd=self._folder.name,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            self.url = self.wait_for_log(r"Ready after .* on (https?://[^\s\"]+)")[1]
        except BaseException:
            self.close()
            raise
        self.url = self.url.replace("0.0.0.0", "127.0.0.1")
        trust = client_context() if self.url.startswith("https") else True
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=trust)
        self.children()
        return self

    def __exit__(self, error_type, *_):
        log = self.log
        if error_type:
            print(log)
        self.close()
        assert error_type or "Exception in ASGI" not in log, log

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def last_line(self):
        return self.log.strip().splitlines()[-1]

    def wait_for_log(self, pattern):
        def found():
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_exited, f"exited without logging {pattern!r}:\n{self.log}"
            return match

        return wait_until(found, pattern)

    def children(self, module=None):
        """In the order they were started."""
        children = sorted(self.process.children(recursive=True), key=lambda child: child.pid)
        self._seen.update(children)
        return [child for child in children if module is None or runs_module(child, module)]

    def survivors(self):
        return [child for child in self._seen if is_alive(child)]

    def failure(self):
        """Wait for a start that is expected to fail, and return its last words."""
        try:
            wait_until(lambda: self.process.poll() is not None or "Ready after" in self.log)
            assert self.process.poll() not in (0, None), self.log
            assert "Ready after" not in self.log
            return self.last_line
        finally:
            self.close()

    def close(self):
        if self.http:
            self.http.close()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
            os.killpg(self.process.pid, signal.SIGCONT)
            self.process.wait(PATIENCE)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def post_all(self, path, bodies):
        """Send them all at once, each on its own connection."""

        async def send(body):
            reader, writer = await asyncio.open_connection(*self.address)
            writer.write(http_request(path, body, version="1.0"))
            head, _, content = (await reader.read()).partition(b"\r\n\r\n")
            writer.close()
            return int(head.split()[1]), json.loads(_without_chunks(head, content))

        async def send_all():
            async with asyncio.timeout(PATIENCE):
                return await asyncio.gather(*map(send, bodies))

        return asyncio.run(send_all())

    def stream(self, path, **body):
        with self.http.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"] == "text/event-stream"
            lines = [line.removeprefix("data: ") for line in response.iter_lines() if line]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    @property
    def address(self):
        return "127.0.0.1", httpx.URL(self.url).port

    @property
    def grpc_address(self):
        return "127.0.0.1:" + self.wait_for_log(r"gRPC on \S+:(\d+)")[1]

    @property
    def info(self):
        return self.http.get("/info").json()

    def metric(self, name, **labels):
        page = self.http.get("/metrics")
        assert page.status_code == 200, page.text
        # Parsing the whole page takes ten times as long as the server needs to write it.
        lines = [line for line in page.iter_lines() if line.startswith(name)]
        families = text_string_to_metric_families("\n".join(lines))
        samples = [sample for family in families for sample in family.samples]
        (value,) = [
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return value

    def wait_until_idle(self):
        """Nothing runs, waits or is held, but for the connection that asks."""
        gauges = "vllm:kv_cache_usage_perc", "tgi_queue_size", "plimsoll_swapped_blocks"
        wait_until(lambda: not any(map(self.metric, gauges)), "an idle scheduler")
        used = "plimsoll_request_memory_bytes"
        wait_until(lambda: self.metric(used, state="used") < 16 * 1024, "an empty byte budget")


class ForkedServer(Server):
    """Starts in a fraction of the time, because its processes have done their imports.

    Each of them holds every library, so a test of memory on the host, of what a process imports or
    of its command line and environment needs a `Server`.
    """

    def _launch(self, command, environment):
        changed = {key for key in environment if environment[key] != os.environ.get(key)}
        assert not any(key.startswith("HF_") for key in changed), "read when the Hub is imported"
        assert command[0] == str(COMMAND)
        process = ForkedLauncher(command[1:], environment, self._folder.name, self._log)
        wait_until(lambda: os.getsid(process.pid) == process.pid, "its own session")
        return process


def planned_tokens(model, *flags):
    command = [COMMAND, "plan", "--json", "--model-id", model, *map(str, flags)]
    plan = json.loads(subprocess.check_output(command, env=clean_environment()))
    return plan["max_batch_total_tokens"]


def http_request(path, body, version="1.1", key=None):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/{version}\r\nhost: test\r\ncontent-length: {len(content)}\r\n"
    head += f"authorization: Bearer {key}\r\n\r\n" if key else "\r\n"
    return head.encode() + content


def _without_chunks(head, content):
    if b"transfer-encoding: chunked" not in head:
        return content
    parts, at = [], 0
    while size := int(content[at : (end := content.index(b"\r\n", at))], 16):
        parts.append(content[end + 2 : end + 2 + size])
        at = end + 4 + size
    return b"".join(parts)


def scored(prompt, count, **options):
    return greedy(prompt, count, logprobs=0, return_tokens_as_token_ids=True) | options


def tokens_and_logprobs(response, choice=0):
    """Of the response to a `scored` body."""
    columns = response["choices"][choice]["logprobs"]
    ids = [int(token.removeprefix("token_id:")) for token in columns["tokens"]]
    return ids, columns["token_logprobs"]


def greedy(prompt, count, **options):
    """A /v1/completions body."""
    return {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True} | options
