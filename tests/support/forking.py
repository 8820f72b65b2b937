"""A fork server that has already imported torch and Plimsoll, and servers that are forked from it.

Most of a tiny model's start is spent on imports. A forked server has the same processes, sockets
and signals as one that is run by its command, and is ready several times sooner.
"""

import asyncio
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import psutil

from plimsoll_launcher import cli
from plimsoll_proto import control
from plimsoll_proto.logs import flush_log

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preloaded"])
ROLES = {
    "plimsoll_router.frontend": "frontend",
    "plimsoll_router.engine": "router",
    "plimsoll_shard": "shard",
}


def short_name(module):
    """For a forked process. The kernel keeps only 15 characters of a name."""
    return module.removeprefix("plimsoll_")[:15]


class ForkedLauncher(psutil.Process):
    """Stands in for psutil.Popen."""

    def __init__(self, arguments, environment, folder, log):
        details = arguments, environment, folder, log
        self._fork = FORKS.Process(target=_run_launcher, args=details, daemon=True)
        self._fork.start()
        super().__init__(self._fork.pid)

    @property
    def returncode(self):
        return self._fork.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._fork.join(timeout)
        if self.returncode is None:
            raise psutil.TimeoutExpired(timeout, self.pid)
        return self.returncode


def _run_launcher(arguments, environment, folder, log):
    os.chdir(folder)
    output = os.open(log, os.O_WRONLY)
    os.dup2(output, 1)
    os.dup2(output, 2)
    _become("launcher", environment)
    real = control.subprocess
    control.subprocess = SimpleNamespace(Popen=_ForkedChild, DEVNULL=real.DEVNULL, real=real)
    try:
        cli.main(arguments)
    finally:
        flush_log()  # a real process does so at exit, and a forked one skips that


class _ForkedChild:
    """Stands in for the subprocess.Popen with which the launcher runs `python -m MODULE FD`."""

    def __init__(self, command, *, pass_fds, env, stdin, start_new_session):
        self._status = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _run_child(*command[-2:], pass_fds, env)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def poll(self):
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_child(module, argument, files, environment):
    """Drop what an exec would have dropped of the launcher, and run the module."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)
    asyncio.set_event_loop_policy(None)
    # The numbers stay taken, since objects that own them may still be collected and close them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {1, 2, *files}:
        if number != nothing:
            os.dup2(nothing, number, inheritable=number == 0)
    control.subprocess = control.subprocess.real  # the router has threads, so it must not fork
    Path("/proc/self/comm").write_text(
        short_name(module)
    )  # its command line is still the fork server's
    _become(ROLES.get(module), environment)
    sys.argv = [module, argument]
    runpy.run_module(module, run_name="__main__")


def _become(role, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    if name := environment.get("INJECTED_MODULE"):
        injected = importlib.import_module(f"tests.support.injected.{name}")
        if hasattr(injected, f"patch_{role}"):
            getattr(injected, f"patch_{role}")()
