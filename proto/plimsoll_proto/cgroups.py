"""Decides whether a cgroup is dedicated to Plimsoll, which may then fill its memory limit.

The kernel does not record what a cgroup is for. The evidence is its name, which systemd and the
container runtimes choose by convention, and the processes in it. docs/memory.md states the rule.
"""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from plimsoll_proto.process_memory import process_memory
from plimsoll_proto.sizes import MIB

_POD = re.compile(
    r"pod[-0-9a-f]*|kube.*-pod[_0-9a-f]+\.slice|(.+libpod_pod_|ecstasks-)[0-9a-f]+\.slice"
)
# The empty name is the root of a cgroup namespace, which is how a container sees itself.
_CONTAINER_OR_SERVICE = re.compile(r"|.+\.(service|scope)|(.+-)?[0-9a-f]{32,}|lxc\.payload\..+")
_LOGIN = re.compile(r"user(-\d+)?\.slice|user@\d+\.service|session-\w+\.scope")

# Inits, shells, wrappers and what goes with them, by the first 15 characters that /proc shows.
_SUPPORT_PROGRAMS = re.compile(
    r"(docker-|dumb-|podman-)?init|catatonit|tini(-static)?|pause|conmon"
    r"|systemd(-.+)?|\(sd-pam\)|dbus-.+|agetty|rsyslogd|s6-.+|runit|runsv(dir)?|supervisord"
    r"|(ba|da|a|z|k|fi)?sh|busybox|su|sudo|runuser|make|uvx?|time(out)?|sleep|tail|tee|cat"
)
# Programs that run many jobs. A server that one of them started shares its cgroup with the rest.
_JOB_HOSTS = re.compile(
    r"\b(sshd|crond?|atd|jupyter|jupyterhub|ipykernel_launcher|code-server|vscode-server|raylet"
    r"|dropbear|airflow|celery|gnome-terminal-?\w*"
    r"|Runner\.Worker|gitlab-runner)\b"
)
# A script that starts the server holds less than this. An application that embeds it holds more.
_LARGEST_WRAPPER_BYTES = 256 * MIB
# Enough for a health check in Python or an operator's top, and too little for a second server.
_STRAY_PROCESS_BYTES = 32 * MIB


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    name: str


@dataclass(frozen=True)
class _Process:
    pid: int
    parent: int
    name: str


def is_dedicated(chain: Sequence[Cgroup], proc: Path, is_mostly_taken: bool) -> bool:
    """Whether the last cgroup of `chain` is dedicated. `chain` runs from our own cgroup upwards.

    `is_mostly_taken` says that other programs already hold over half of its limit.
    """
    *below, cgroup = chain
    if _LOGIN.fullmatch(cgroup.name):
        return False
    if below and _POD.fullmatch(cgroup.name):
        # Its other containers are sidecars, unless they use most of its memory.
        return not is_mostly_taken and _runs_only_plimsoll(below[-1].folder, proc)
    if cgroup.name.endswith(".slice") or any(_LOGIN.fullmatch(each.name) for each in below):
        return False
    # Any other parent is there to hold several cgroups, even if it has only one just now.
    if below and not _CONTAINER_OR_SERVICE.fullmatch(cgroup.name):
        return False
    return _runs_only_plimsoll(cgroup.folder, proc)


def _runs_only_plimsoll(cgroup: Path, proc: Path) -> bool:
    this = _read_process(proc / "self")
    own_pid = this.pid if this else os.getpid()
    ancestors = set(_ancestors(this, proc))
    stray_bytes = 0.0
    for pid in _members(cgroup) - {own_pid}:
        process = _read_process(proc / str(pid))
        if process is None:
            if pid in _members(cgroup):  # still listed, so it is hidden from us and has not exited
                return False
        elif _SUPPORT_PROGRAMS.fullmatch(process.name) or own_pid in _ancestors(process, proc):
            continue
        elif pid in ancestors:
            is_large = _private_bytes(pid, proc) > _LARGEST_WRAPPER_BYTES
            if is_large or _JOB_HOSTS.search(_program(process, proc)):
                return False
        elif pid == 1:
            return False  # a container's first process is what it was made for
        else:
            stray_bytes += _private_bytes(pid, proc)
    return stray_bytes <= _STRAY_PROCESS_BYTES


def _members(cgroup: Path) -> set[int]:
    """The processes in this cgroup and below it. Those of another PID namespace are listed as 0."""
    lists = (Path(folder, "cgroup.procs") for folder, _, _ in os.walk(cgroup))
    return {int(pid) for path in lists for pid in _read(path).split()}


def _ancestors(process: _Process | None, proc: Path) -> Iterator[int]:
    while process and process.parent:
        yield process.parent
        process = _read_process(proc / str(process.parent))


def _read_process(folder: Path) -> _Process | None:
    status = dict(re.findall(r"^(\w+):[ \t]*(.*)$", _read(folder / "status"), re.MULTILINE))
    if "Pid" not in status:
        return None
    return _Process(
        pid=int(status["Pid"]),
        parent=int(status.get("PPid", 0)),
        name=status.get("Name", ""),
    )


def _private_bytes(pid: int, proc: Path) -> float:
    try:
        return process_memory(pid, proc).anonymous
    except OSError:
        # Unless it has just exited, it may be of any size.
        return math.inf if (proc / str(pid)).exists() else 0


def _program(process: _Process, proc: Path) -> str:
    """Its name and the start of its command line, where an interpreter names what it runs."""
    words = _read(proc / str(process.pid) / "cmdline").split("\0")
    return " ".join([process.name, *(Path(word).name for word in words[:3])])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
