"""The sending side of a connection: backpressure, and closing without losing a response."""

import asyncio
from collections.abc import Callable


class Deadline:
    """A timer of which only the latest setting counts."""

    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    def set(self, seconds: float, action: Callable[[], None]) -> None:
        self.clear()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def clear(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class SocketWriter:
    def __init__(self, transport: asyncio.Transport, timeout: float) -> None:
        # Whether the kernel's buffer is full, so that some of what was written is still held here.
        self.is_blocked = False
        self._transport, self._timeout = transport, timeout
        self._has_sent_eof = False
        self._unblocked: asyncio.Future[None] | None = None
        self._read_deadline, self._linger_deadline = Deadline(), Deadline()
        transport.set_write_buffer_limits(high=0)

    def write(self, data: bytes) -> bool:
        """Returns whether more can be written at once. If not, the caller awaits `drain`."""
        if self._has_sent_eof or self._transport.is_closing():
            return False
        self._transport.write(data)
        return not self.is_blocked

    async def drain(self) -> None:
        if self.is_blocked:
            self._unblocked = asyncio.get_running_loop().create_future()
            await self._unblocked
        else:
            await asyncio.sleep(0)  # the connection is closing, and the caller is to be cancelled

    def on_blocked(self) -> None:
        self.is_blocked = True
        self._read_deadline.set(self._timeout, self.abort)

    def on_unblocked(self) -> None:
        self.is_blocked = False
        self._read_deadline.clear()
        if self._unblocked is not None and not self._unblocked.done():
            self._unblocked.set_result(None)

    def on_closed(self) -> None:
        self.on_unblocked()
        self._linger_deadline.clear()

    def close(self) -> None:
        """Close once what was written has left."""
        self._transport.close()

    def linger(self) -> None:
        """End only our side, and close when the client does (RFC 9112, section 9.6).

        Closing a socket while the client still sends resets it, and the response is lost.
        """
        if not self._has_sent_eof and not self._transport.is_closing():
            self._has_sent_eof = True
            self._transport.write_eof()
            self._linger_deadline.set(self._timeout, self.abort)

    def abort(self) -> None:
        self._transport.abort()
