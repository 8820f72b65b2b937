"""How the launcher and its children talk: pickled messages on a socket pair that they inherit.

Settings travel this way too, which keeps them off command lines.
"""

import ctypes
import logging
import os
import signal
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


def run_child(main: Callable[[Any, Connection], None]) -> NoReturn:
    """Be a child of the launcher: call main(config, connection) and report how it ends."""
    # If the launcher died before this line, the first read fails instead.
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
