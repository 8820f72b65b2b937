"""How the launcher and its children talk: pickled messages on a socket pair that they inherit.

Settings travel this way too, which keeps them off command lines.
"""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from plimsoll_proto.errors import StartError, describe
from plimsoll_proto.logs import LogConfig, configure_logging

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Start:
    """The first message to every child."""

    name: str
    logs: LogConfig
    config: Any


@dataclass(frozen=True)
class Listening:
    """From the router or a shard: it takes calls at this address."""

    address: str


@dataclass(frozen=True)
class Ready:
    """From the router: warmup is over."""

    pool_tokens: int


@dataclass(frozen=True)
class RestartShards:
    """From the router: warmup needs a fresh group."""


@dataclass(frozen=True)
class Failed:
    """From any child, just before it exits."""

    reason: str


def spawn_child(
    name: str, module: str, config: Any, logs: LogConfig, **options: Any
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Start a module that calls `run_child`. It is killed when the calling thread ends."""
    ours, theirs = socket.socketpair()
    with theirs:
        # In a session of its own, so that only the launcher gets Ctrl-C, and sets the order.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            **options,
        )
    connection = Connection(ours.detach())
    with contextlib.suppress(OSError):  # it has died, which the first read will show
        connection.send(Start(name, logs, config))
    return process, connection


def run_child(main: Callable[[Any, Connection], None]) -> NoReturn:
    """Call main(config, connection) and report how it ends."""
    # If the parent died before this line, the first read fails instead.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    launcher = Connection(int(sys.argv[1]))
    start: Start = launcher.recv()
    configure_logging(start.name, start.logs)
    status = 0
    try:
        main(start.config, launcher)
    except Exception as error:
        if not isinstance(error, StartError):
            logging.exception("Stopping after an unexpected error")
        launcher.send(Failed(describe(error)))
        status = 1
    sys.stderr.flush()
    # An orderly exit would wait for threads that may be stuck in a collective or a call.
    os._exit(status)
