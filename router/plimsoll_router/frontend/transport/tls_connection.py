"""An HTTP connection over TLS.

It is in the pool from the moment that it is accepted. So one that stalls in the handshake is
charged, timed out and evicted like any other that has not sent its first request.
"""

import asyncio
import logging
import ssl
import time
from collections import deque
from collections.abc import Callable

from plimsoll_router.errors import MalformedHttpError, OverloadedError
from plimsoll_router.frontend.transport.http_connection import HttpConnection, ServerState
from plimsoll_router.frontend.transport.http_response import error_response
from plimsoll_router.frontend.transport.socket_writer import SocketWriter
from plimsoll_router.frontend.transport.tls import TlsSession
from plimsoll_router.frontend.transport.tls_files import TlsFiles

log = logging.getLogger(__name__)

# For handshakes, in each turn of the event loop. One takes about a millisecond.
HANDSHAKE_SECONDS_PER_TURN = 0.003
# The pool's reserve holds about 100 TLS connections. A probe must finish before it is the oldest.
_ACCEPTS_PER_TURN = 4
_HANDSHAKE_RECORD = 22


class Handshakes:
    """Spreads the work of handshakes over turns of the event loop, so that streams go on."""

    def __init__(self, files: TlsFiles) -> None:
        self.files = files
        self._waiting: deque[Callable[[], None]] = deque()
        self._seconds_left = HANDSHAKE_SECONDS_PER_TURN
        self._is_turn_counted = self._is_behind = False

    @property
    def accepts_this_turn(self) -> int:
        """While handshakes wait, new connections stay in the kernel, where they evict nobody."""
        return 0 if self._is_behind else _ACCEPTS_PER_TURN

    def run(self, step: Callable[[], None], is_urgent: bool) -> None:
        """Now, if this turn has time left."""
        if is_urgent:
            self._waiting.appendleft(step)
        else:
            self._waiting.append(step)
        self._work()

    def _work(self) -> None:
        if self._waiting and not self._is_turn_counted:
            self._is_turn_counted = True
            asyncio.get_running_loop().call_soon(self._begin_turn)
        while self._waiting and self._seconds_left > 0:
            began = time.perf_counter()
            self._waiting.popleft()()
            self._seconds_left -= time.perf_counter() - began

    def _begin_turn(self) -> None:
        self._seconds_left, self._is_turn_counted = HANDSHAKE_SECONDS_PER_TURN, False
        self._work()
        self._is_behind = bool(self._waiting)


class _TlsWriter(SocketWriter):
    # None before the client's first bytes, and once nothing more will be sent.
    session: TlsSession | None = None

    def write(self, data: bytes) -> bool:
        if self.session is None or not self.session.is_established:
            return False
        return super().write(self.session.encrypt(data))

    def write_raw(self, data: bytes) -> None:
        if data:
            super().write(data)

    def close(self) -> None:
        self._end_session()
        super().close()

    def linger(self) -> None:
        self._end_session()
        super().linger()

    def abort(self) -> None:
        self.session = None
        super().abort()

    def on_closed(self) -> None:
        self.session = None
        super().on_closed()

    def _end_session(self) -> None:
        session, self.session = self.session, None
        if session is not None and session.is_established:
            session.close()
            self.write_raw(session.take_output())


class TlsConnection(HttpConnection):
    _writer: _TlsWriter

    def __init__(self, server: ServerState, handshakes: Handshakes) -> None:
        super().__init__(server)
        self._handshakes = handshakes
        self._steps = self._tls_bytes = 0
        self._waiting_data = b""  # for its turn in `handshakes`. Nothing more is read meanwhile.

    def _new_writer(self) -> _TlsWriter:
        return _TlsWriter(self._transport, self._server.config.client_timeout)

    def _read(self, data: bytes) -> None:
        session = self._writer.session
        if session is not None and session.is_established:
            self._decrypt(session, data)
        elif self._parser is None:
            pass  # it is lingering
        elif session is None and data[0] != _HANDSHAKE_RECORD:
            error = MalformedHttpError("This port uses TLS. Send the request to https://")
            self._give_up(error, error_response(400, self._server.error_body("", error), "GET"))
        else:
            self._waiting_data = data
            # The second step usually ends the handshake, so it goes before those that begin one.
            self._handshakes.run(self._shake_hands, is_urgent=self._steps == 1)
            if self._waiting_data:
                self._transport.pause_reading()
                self._charge_tls(self._tls_bytes + len(data))

    def _resume_reading(self) -> None:
        if not self._waiting_data:
            super()._resume_reading()

    def _stop_parsing(self) -> None:
        self._waiting_data = b""
        super()._stop_parsing()

    def _shake_hands(self) -> None:
        data, self._waiting_data = self._waiting_data, b""
        if not data or self._transport.is_closing():
            return
        self._resume_reading()
        self._steps += 1
        if self._writer.session is None:
            self._writer.session = TlsSession(self._handshakes.files.current().context)
            self._pool.mark_evictable(self)  # the time that it waited was not the client's fault
        session = self._writer.session
        try:
            rest = session.shake_hands(data)
        except ssl.SSLError as error:
            self._give_up(error, session.take_output())
            return
        if self._charge_tls(session.held_bytes):
            self._writer.write_raw(session.take_output())
            if session.is_established:
                self._certificate = session.certificate()
                self._decrypt(session, rest)

    def _decrypt(self, session: TlsSession, data: bytes) -> None:
        try:
            plain = session.decrypt(data)
        except ssl.SSLError:
            self._abort()
            return
        if answer := session.take_output():
            if self._writer.is_blocked:  # answers to a client that does not read would pile up
                self._abort()
                return
            self._writer.write_raw(answer)
        if plain:
            super()._read(plain)
        if session.is_closed_by_client:
            # In the next turn, as the end of a plain socket would be: a GET is still answered.
            asyncio.get_running_loop().call_soon(self._writer.close)

    def _charge_tls(self, total: int) -> bool:
        try:
            if total > self._tls_bytes:
                self._pool.charge(self, total - self._tls_bytes, may_evict=True)
            else:
                self._pool.refund(self, self._tls_bytes - total)
        except OverloadedError as error:
            self._report_refusal(error)
            self._abort()
            return False
        self._tls_bytes = total
        return True

    def _give_up(self, error: Exception, last_words: bytes) -> None:
        # Scanners and load balancers do this all day, and a real client shows the reason itself.
        log.debug(f"A TLS handshake with {self._addresses['client']} failed: {error}")
        self._writer.session = None
        self._writer.write_raw(last_words)
        self._charge_tls(0)
        self._stop_parsing()
        self._close()
