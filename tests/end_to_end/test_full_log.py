"""A log that nobody reads holds nothing up, and one that is read loses nothing."""

import contextlib
import fcntl
import os
import re
import subprocess
import sys

import pytest

from tests.support.server import PATIENCE, ForkedServer, greedy, wait_until

LONG_IDS = {"x-request-id": "r" * 128, "x-correlation-id": "c" * 128}
PROGRAM = """
import logging, sys
from plimsoll_proto import control, logs
logs.configure_logging("test", logs.LogConfig())
for number in range(int(sys.argv[1])):
    logging.warning(f"line {number}")
print("logged", flush=True)
exec(sys.argv[2])
"""
ENDINGS = {
    "returns": "",
    "exits": "sys.exit(0)",
    "fails": "control.fail(type('Launcher', (), {'send': print})(), control.SecondaryError('x'))",
}


class PipedServer(ForkedServer):
    """Its log is a pipe of one page, which is read only when the test looks at the log."""

    def _launch(self, command, environment):
        self._log.unlink()
        os.mkfifo(self._log)
        self._pipe, self._read = os.open(self._log, os.O_RDONLY | os.O_NONBLOCK), bytearray()
        fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, 4096)
        return super()._launch(command, environment)

    @property
    def log(self):
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._pipe, 2**16):
                self._read += data
        return self._read.decode()

    def __exit__(self, *error):
        super().__exit__(*error)
        os.close(self._pipe)


def test_serving_goes_on_while_nobody_reads_the_log(tiny_model):
    def flood(count):
        for _ in range(count):
            assert server.http.get("/nowhere", headers=LONG_IDS).status_code == 404

    with PipedServer(tiny_model, max_batch_total_tokens=2048) as server:
        sent = 0
        while not server.metric("plimsoll_dropped_log_lines_total"):
            flood(200)
            sent += 200
            assert sent < 5000
        assert server.post("/v1/completions", **greedy("Ahoy", 3))["choices"]
        assert server.http.get("/health").status_code == 200

        server.wait_for_log("/v1/completions")
        dropped = sum(map(int, re.findall(r"Dropped (\d+) log lines", server.log)))
        assert dropped == server.metric("plimsoll_dropped_log_lines_total") > 0
        assert server.log.count("/nowhere: ") + dropped == sent

        # With the pipe full again, it still stops.
        flood(20)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        wait_until(lambda: not server.survivors())


@contextlib.contextmanager
def logging_program(lines, ending):
    command = [sys.executable, "-c", PROGRAM, str(lines), ending]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() == "logged\n"
        yield process


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_an_exit_writes_what_is_queued_in_order(ending):
    """More than the pipe holds, and less than the queue does."""
    with logging_program(3000, ending) as process:
        numbers = re.findall(r"line (\d+)", process.stderr.read())
    assert list(map(int, numbers)) == list(range(3000))


def test_a_full_queue_keeps_the_last_lines_and_says_where_the_gap_is():
    with logging_program(10_000, "") as process:
        log = process.stderr.read()
    number = 0
    for line in log.splitlines():
        if dropped := re.search(r"Dropped (\d+) log lines", line):
            number += int(dropped[1])
        else:
            assert line.endswith(f"line {number}")
            number += 1
    assert (number, "Dropped" in log, log.endswith("line 9999\n")) == (10_000, True, True)


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_an_exit_does_not_wait_for_ever_on_a_full_pipe(ending):
    with logging_program(3000, f"logs.FLUSH_SECONDS = 0.05\n{ending}") as process:
        assert process.wait(PATIENCE) == ("fail" in ending)


def test_logging_survives_a_reader_that_has_gone():
    ending = "input(); logging.error('x'); logs.flush_log(); print(logs.dropped_lines())"
    with logging_program(0, ending) as process:
        process.stderr.close()
        process.stdin.write("\n")
        process.stdin.close()
        assert (process.stdout.read(), process.wait(PATIENCE)) == ("1\n", 0)
