"""The server's side of one TLS connection, without I/O, and the memory that OpenSSL holds for it.

The event loop's own TLS has a 256 KiB buffer for each connection, and two more that grow to its
largest read and write. It also gives no way to pace handshakes, or to close only the sending side.
"""

import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

from plimsoll_proto.sizes import KIB
from plimsoll_router.memory import TLS_BYTES

# What a client may send in a handshake. With a chain of three RSA certificates, it sends 7 KiB.
MAX_HANDSHAKE_BYTES = 32 * KIB
# OpenSSL allocates for the length that a handshake message announces, before the rest arrives.
_UNFINISHED_MESSAGE_BYTES = 176 * KIB
# It keeps copies of a hello's extensions, and a client's certificates in a far larger parsed form.
_COPIES, _CERTIFICATE_FACTOR = 3, 32
# A memory BIO never shrinks, so data passes through it in pieces.
_PIECE_BYTES = 4 * KIB
_RECORD_BYTES = 16 * KIB
_RECORD_HEADER, _MESSAGE_HEADER = 5, 4


class TlsSession:
    """After each call, `take_output` gives what the protocol itself has to send."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self.is_established = self.is_closed_by_client = False
        self.held_bytes = TLS_BYTES
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._handshake_bytes = self._parsed_bytes = 0

    def certificate(self) -> dict[str, Any] | None:
        """The client's, which the handshake has verified."""
        return self._ssl.getpeercert()

    def shake_hands(self, data: bytes) -> bytes:
        """Returns what follows the handshake in `data`, for `decrypt`. Raises SSLError."""
        is_hello = not self._handshake_bytes and _is_one_whole_message(data)
        used = 0
        for piece in _pieces(data):
            self._incoming.write(piece)
            with contextlib.suppress(ssl.SSLWantReadError):
                self._ssl.do_handshake()
                self.is_established = True
            used += len(piece) - self._incoming.pending
            if self._handshake_bytes + used > MAX_HANDSHAKE_BYTES:
                raise ssl.SSLError("The handshake is too long")
            if self.is_established:
                self._incoming.read()
                break
        self._handshake_bytes += used
        is_between_messages = is_hello or self.is_established
        may_have_certificates = not is_hello and self._ssl.context.verify_mode != ssl.CERT_NONE
        self._parsed_bytes += used * (_CERTIFICATE_FACTOR if may_have_certificates else _COPIES)
        self.held_bytes = TLS_BYTES + self._parsed_bytes
        if not is_between_messages:
            self.held_bytes += _UNFINISHED_MESSAGE_BYTES
        return data[used:]

    def decrypt(self, data: bytes) -> bytes:
        """Raises SSLError."""
        records = []
        for piece in _pieces(data):
            if self.is_closed_by_client:
                break
            self._incoming.write(piece)
            with contextlib.suppress(ssl.SSLWantReadError):
                while record := self._ssl.read(_RECORD_BYTES):
                    records.append(record)
                self.is_closed_by_client = True
        # OpenSSL refuses to renegotiate only once it has the whole hello, which may be long.
        if self._ssl.version() is None:
            raise ssl.SSLError("The client has begun a second handshake")
        return b"".join(records)

    def encrypt(self, data: bytes) -> bytes:
        records = []
        for piece in _pieces(data):
            self._ssl.write(piece)
            records.append(self._outgoing.read())
        return b"".join(records)

    def close(self) -> None:
        """Send close_notify. The session cannot be used afterwards."""
        # A clean close would leave such a session in OpenSSL's cache, which holds 20,480 and which
        # Python cannot turn off. HTTP shows where a response ends without it.
        session = self._ssl.session
        if self._ssl.version() == "TLSv1.2" and session is not None and session.id:
            return
        with contextlib.suppress(ssl.SSLError):  # it would go on to wait for the client's
            self._ssl.unwrap()

    def take_output(self) -> bytes:
        return self._outgoing.read()


def _pieces(data: bytes) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))


def _is_one_whole_message(data: bytes) -> bool:
    """Whether this is one record, which one handshake message fills (RFC 8446, 5.1 and 4)."""
    record, message = int.from_bytes(data[3:5]), int.from_bytes(data[6:9])
    return len(data) == _RECORD_HEADER + record == _RECORD_HEADER + _MESSAGE_HEADER + message
