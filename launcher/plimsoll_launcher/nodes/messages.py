"""What launchers say to each other. It crosses the network, so it is JSON, and never a pickle."""

from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from pydantic import TypeAdapter

from plimsoll_launcher.supervisor.watchdog import Vitals
from plimsoll_proto.control import Failed, Ping, StartProgress

# What has to be the same on every node, by the name that the user knows it by.
Facts = dict[str, str]


# Releases have to be able to tell each other that they differ, so the first four never change.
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
    """From the leader: start shards, in place of any that run."""

    attempt: int
    rendezvous_port: int


@dataclass(frozen=True)
class Loaded:
    """From a worker: its shards take calls at these addresses."""

    addresses: list[str]


@dataclass(frozen=True)
class Serving:
    """From the leader: the group is ready."""


@dataclass(frozen=True)
class Report:
    """From a worker, for each Ping."""

    attempt: int
    shards: dict[int, Vitals]
    progress: StartProgress | None


@dataclass(frozen=True)
class Trouble:
    """From a worker. The leader decides whether it is the first cause."""

    attempt: int
    failure: Failed


@dataclass(frozen=True)
class Signalled:
    """From a worker: it was told to stop, which it can do only with the whole group."""

    number: int


Message = (
    (Challenge | Hello | Welcome | End)
    | (Launch | Serving | Ping)
    | (Prepared | Loaded | Report | Trouble | Signalled)
)
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[kind])


def encode(message: Message) -> bytes:
    kind = type(message).__name__
    return b"%s %s\n" % (kind.encode(), _adapter(kind).dump_json(message))


def decode(line: bytes) -> Message:
    """Raises ValueError for anything else."""
    kind, _, fields = line.decode().partition(" ")
    if kind not in _KINDS:
        raise ValueError(f"no message is called {kind[:40]!r}")
    message: Message = _adapter(kind).validate_json(fields)
    return message
