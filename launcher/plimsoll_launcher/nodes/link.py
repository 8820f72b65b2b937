"""The connection between the leader and a worker, and how each proves that it belongs.

The secret itself never crosses it. Nothing is encrypted, here or in NCCL.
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
from plimsoll_proto.control import BEAT_SECONDS
from plimsoll_proto.errors import StartError

T = TypeVar("T")

# A machine that loses power closes no connections, so silence is all there is to notice.
_SILENT_SECONDS = 4
# No request waits on a start, and its downloads and loading crowd the network, disk and memory.
_SILENT_SECONDS_AT_START = 60


class LinkLostError(Exception):
    """The message continues a sentence about the other node."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.own_host = _host(writer, "sockname")
        self.other_host = _host(writer, "peername")
        self._patience: float = _SILENT_SECONDS

    def begin_starting(self, startup_timeout: float) -> None:
        # Before the watchdog, which would blame the shards that it no longer hears of.
        self._patience = max(_SILENT_SECONDS, min(_SILENT_SECONDS_AT_START, startup_timeout / 2))

    def begin_serving(self) -> None:
        self._patience = _SILENT_SECONDS

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self) -> Message:
        beats = count()
        try:
            while next(beats) * BEAT_SECONDS < self._patience:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(BEAT_SECONDS):
                        return decode(await self._reader.readuntil())
                if error := self._reader.exception():  # the kernel's own timeout
                    raise error
        except (OSError, EOFError):
            raise LinkLostError("closed its connection without a word") from None
        except (ValueError, asyncio.LimitOverrunError):
            raise LinkLostError("sent what no Plimsoll launcher would") from None
        raise LinkLostError(f"has been silent for {self._patience:g} s")

    def close(self) -> None:
        self._writer.close()

    async def admit(self, secret: str, session: str) -> Hello:
        """The leader's half of a meeting."""
        self.send(challenge := Challenge(secrets.token_hex()))
        hello = await self._expect(Hello)
        if not _is_signed(hello.proof, secret, "worker", challenge.nonce, hello.nonce):
            self.send(Welcome("", ""))
            raise LinkLostError("has another GROUP_SECRET")
        self.send(Welcome(sign(secret, "leader", challenge.nonce, hello.nonce), session))
        return hello

    async def apply(self, secret: str, index: int, facts: Facts) -> str:
        """A worker's half. Returns the session."""
        theirs, ours = (await self._expect(Challenge)).nonce, secrets.token_hex()
        self.send(Hello(ours, sign(secret, "worker", theirs, ours), index, facts))
        welcome = await self._expect(Welcome)
        if not _is_signed(welcome.proof, secret, "leader", theirs, ours):
            raise StartError(f"The leader at {self.other_host} has another GROUP_SECRET.")
        return welcome.session

    async def _expect(self, kind: type[T]) -> T:
        if not isinstance(message := await self.receive(), kind):
            raise LinkLostError("spoke out of turn")
        return message


def sign(secret: str, *words: str) -> str:
    return hmac.digest(secret.encode(), repr(words).encode(), "sha256").hex()


def _is_signed(proof: str, secret: str, *words: str) -> bool:
    return hmac.compare_digest(proof.encode(), sign(secret, *words).encode())


def _host(writer: asyncio.StreamWriter, end: str) -> str:
    """A listener for both families shows an IPv4 address as an IPv6 one."""
    host, *_ = writer.get_extra_info(end) or ["0.0.0.0"]  # None if it has already hung up
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address)
