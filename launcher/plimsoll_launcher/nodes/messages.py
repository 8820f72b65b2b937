"""The messages between launchers. They cross the network, so they are JSON and never pickles."""

from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from pydantic import TypeAdapter

from plimsoll_launcher.supervisor.watchdog import Liveness
from plimsoll_proto.control import Failed, Ping, StartProgress

# The values that must be the same on every node, keyed by the names that errors show.
Facts = dict[str, str]


# The first four messages must never change: nodes need them to report a version mismatch.
@dataclass(frozen=True)
class Challenge:
    nonce: str


@dataclass(frozen=True)
class Hello:
    nonce: str
    proof: str
    index: int
    facts: Facts


@dataclass(frozen=True)
class Welcome:
    # Empty if the worker's proof was wrong.
    proof: str
    session: str


@dataclass(frozen=True)
class End:
    """From the leader: exit."""

    failure: str | None


@dataclass(frozen=True)
class Prepared:
    """From a worker: it has the model."""

    facts: Facts


@dataclass(frozen=True)
class Launch:
    """From the leader: start shards, replacing any that are running."""

    attempt: int
    rendezvous_port: int


@dataclass(frozen=True)
class Loaded:
    """From a worker: its shards listen at these addresses."""

    addresses: list[str]


@dataclass(frozen=True)
class Serving:
    """From the leader: the group is ready."""


@dataclass(frozen=True)
class Report:
    """From a worker, for each Ping."""

    attempt: int
    shards: dict[int, Liveness]
    progress: StartProgress | None


@dataclass(frozen=True)
class WorkerFailed:
    """From a worker. The leader decides whether it is the root cause."""

    attempt: int
    failure: Failed


@dataclass(frozen=True)
class Signalled:
    """From a worker: it got a signal, so the whole node group has to stop."""

    number: int


Message = (
    (Challenge | Hello | Welcome | End)
    | (Launch | Serving | Ping)
    | (Prepared | Loaded | Report | WorkerFailed | Signalled)
)
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[kind])


def encode(message: Message) -> bytes:
    kind = type(message).__name__
    return b"%s %s\n" % (kind.encode(), _adapter(kind).dump_json(message))


def decode(line: bytes) -> Message:
    """Raises ValueError if the line is not a valid message."""
    kind, _, fields = line.decode().partition(" ")
    if kind not in _KINDS:
        raise ValueError(f"no message is called {kind[:40]!r}")
    message: Message = _adapter(kind).validate_json(fields)
    return message
