"""Runs a part in worker processes, within its time limit."""

import contextlib
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection

from plimsoll_launcher.gpu_check.processes import killing_descendants
from plimsoll_launcher.gpu_check.report import Report
from plimsoll_launcher.gpu_check.stage import Job, Outcome, Part, Setup, Verdict
from plimsoll_launcher.supervisor.processes import describe_exit
from plimsoll_proto.control import spawn_child
from plimsoll_proto.logs import LogConfig

_WORKER = "plimsoll_launcher.gpu_check.worker"
_EXIT_SECONDS = 2


def run_part(part: Part, setup: Setup, environment: Mapping[str, str], report: Report) -> None:
    """After a failure, the stages that are left get a fresh process."""
    limit = setup.scale.part_seconds
    deadline, left = time.monotonic() + limit, deque(part)
    while left and time.monotonic() < deadline:
        job = Job(setup, [part[name] for name in left])
        with _worker(job, environment) as (process, connection):
            has_failed = False
            while left and not has_failed:
                report.begin_stage(left.popleft())
                try:
                    outcome = _follow_stage(connection, deadline, report)
                except TimeoutError:
                    process.terminate()
                    _wait_briefly(process)
                    outcome = Outcome(Verdict.FAILED, f"The part timed out after {limit:g} s.")
                except (EOFError, ConnectionError):
                    status = _wait_briefly(process)
                    ending = "stopped answering" if status is None else describe_exit(status)
                    outcome = Outcome(Verdict.FAILED, f"Its process {ending}.")
                report.end_stage(outcome)
                has_failed = outcome.verdict is Verdict.FAILED
    for name in left:
        report.begin_stage(name)
        report.end_stage(Outcome(Verdict.FAILED, "It did not run: the part had no time left."))


@contextlib.contextmanager
def _worker(
    job: Job, environment: Mapping[str, str]
) -> Iterator[tuple["subprocess.Popen[bytes]", Connection]]:
    with killing_descendants(), job.setup.log.open("ab") as log:
        process, connection = spawn_child(
            "check", _WORKER, job, LogConfig(), env=environment, stdout=log, stderr=log
        )
        with connection:
            yield process, connection


def _follow_stage(connection: Connection, deadline: float, report: Report) -> Outcome:
    while (seconds := deadline - time.monotonic()) > 0 and connection.poll(seconds):
        message = connection.recv()
        if isinstance(message, Outcome):
            return message
        report.note(str(message))
    raise TimeoutError


def _wait_briefly(process: "subprocess.Popen[bytes]") -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    return process.returncode
