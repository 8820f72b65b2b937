"""The GPU check, with parts that fail, crash and hang in place of its own."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

from plimsoll_launcher.gpu_check import runner
from plimsoll_launcher.gpu_check.command import main
from plimsoll_launcher.gpu_check.report import Report
from plimsoll_launcher.gpu_check.scale import Scale
from plimsoll_proto.control import run_child, spawn_child
from plimsoll_proto.logs import LogConfig

MODULE = "tests.cuda.troubled_parts"
# As a CUDA error does, a failure spoils the process for all that follows.
poison = []


def fail(_):
    poison.append("an illegal memory access")
    print("the last words of a kernel")
    raise RuntimeError(poison[0])


def crash(_):
    os.kill(os.getpid(), signal.SIGKILL)


def succeed(setup):
    assert not poison
    yield f"{setup.dtype}, NCCL_DEBUG={os.environ.get('NCCL_DEBUG')}"


def hang_beside_a_daemon(_):
    """The daemon has its own session, and has lost its parent."""
    start = "import subprocess as s; print(s.Popen(['sleep', '600'], stdout=s.DEVNULL, "
    start += "start_new_session=True).pid)"
    yield f"out of time, beside {int(subprocess.check_output([sys.executable, '-c', start]))}"
    time.sleep(600)


def hang_beside_a_server(_):
    server, connection = spawn_child("server", MODULE, None, LogConfig())
    connection.recv()
    yield f"waiting in {os.getpid()} and {server.pid}"
    time.sleep(600)


def _serve(_, parent):
    parent.send("ready")
    time.sleep(600)


def _run_out_of_time_on_cue():
    """A part's clock stands still until a stage says so, and then has 0.1 s left."""
    cues, note = [], Report.note

    def listen(report, text):
        note(report, text)
        if text.startswith("out of time"):
            cues.append(time.monotonic())

    def clock():
        return Scale.part_seconds - 0.1 + time.monotonic() - cues[0] if cues else 0

    Report.note, runner.time = listen, SimpleNamespace(monotonic=clock)


def check():
    from tests.support.injected import fake_cuda  # in a worker, this import would load torch

    fake_cuda.patch_launcher()
    _run_out_of_time_on_cue()
    parts = {
        "failing": {"fails": fail, "follows a failure": succeed},
        "crashing": {"crashes": crash, "follows a crash": succeed},
        "hanging": {"hangs": hang_beside_a_daemon, "follows a hang": succeed},
        "sound": {"succeeds": succeed},
        "waiting": {"waits": hang_beside_a_server},
    }
    main(parts=parts)


if __name__ == "__main__":
    run_child(_serve)
