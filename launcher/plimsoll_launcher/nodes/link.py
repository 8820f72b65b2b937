"""The connection between the leader and a worker, with mutual authentication.

GROUP_SECRET itself is never sent. Nothing is encrypted, here or in NCCL.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import secrets
from itertools import count
from typing import TypeVar

from plimsoll_launcher.nodes.messages import (
    Challenge,
    Facts,
    Hello,
    Message,
    Welcome,
    decode,
    encode,
)
from plimsoll_proto.control import HEARTBEAT_SECONDS
from plimsoll_proto.errors import StartError

T = TypeVar("T")

# A machine that loses power does not close its connections, so only a timeout can detect it.
_SILENT_SECONDS = 4
# Longer during startup: no request is waiting, and downloading and loading slow a machine down.
_STARTUP_SILENT_SECONDS = 60


class LinkLostError(Exception):
    """The message completes a sentence whose subject is the other node."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.own_host = _host(writer, "sockname")
        self.other_host = _host(writer, "peername")
        self._timeout: float = _SILENT_SECONDS

    def begin_starting(self, startup_timeout: float) -> None:
        # Time out before the watchdog does, or it would blame the silent node's shards.
        self._timeout = max(_SILENT_SECONDS, min(_STARTUP_SILENT_SECONDS, startup_timeout / 2))

    def begin_serving(self) -> None:
        self._timeout = _SILENT_SECONDS

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self) -> Message:
        ticks = count()
        try:
            while next(ticks) * HEARTBEAT_SECONDS < self._timeout:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        return decode(await self._reader.readuntil())
                if error := self._reader.exception():  # the kernel's own timeout
                    raise error
        except (OSError, EOFError):
            raise LinkLostError("closed its connection unexpectedly") from None
        except (ValueError, asyncio.LimitOverrunError):
            raise LinkLostError("sent an invalid message") from None
        raise LinkLostError(f"has been silent for {self._timeout:g} s")

    def close(self) -> None:
        self._writer.close()

    async def accept_worker(self, secret: str, session: str) -> Hello:
        """The leader's side of the handshake."""
        self.send(challenge := Challenge(secrets.token_hex()))
        hello = await self._expect(Hello)
        if not _is_signed(hello.proof, secret, "worker", challenge.nonce, hello.nonce):
            self.send(Welcome("", ""))
            raise LinkLostError("has a different GROUP_SECRET")
        self.send(Welcome(sign(secret, "leader", challenge.nonce, hello.nonce), session))
        return hello

    async def join_leader(self, secret: str, index: int, facts: Facts) -> str:
        """The worker's side of the handshake. Returns the session id."""
        theirs, ours = (await self._expect(Challenge)).nonce, secrets.token_hex()
        self.send(Hello(ours, sign(secret, "worker", theirs, ours), index, facts))
        welcome = await self._expect(Welcome)
        if not _is_signed(welcome.proof, secret, "leader", theirs, ours):
            raise StartError(f"The leader at {self.other_host} has a different GROUP_SECRET.")
        return welcome.session

    async def _expect(self, kind: type[T]) -> T:
        if not isinstance(message := await self.receive(), kind):
            raise LinkLostError("sent an unexpected message")
        return message


def sign(secret: str, *words: str) -> str:
    return hmac.digest(secret.encode(), repr(words).encode(), "sha256").hex()


def _is_signed(proof: str, secret: str, *words: str) -> bool:
    return hmac.compare_digest(proof.encode(), sign(secret, *words).encode())


def _host(writer: asyncio.StreamWriter, end: str) -> str:
    """A dual-stack listener reports an IPv4 peer as an IPv4-mapped IPv6 address."""
    host, *_ = writer.get_extra_info(end) or ["0.0.0.0"]  # None if it has already hung up
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address)
