"""One log format for all of Plimsoll's processes, which share the launcher's standard error.

Logging never waits for the log's reader. Lines wait in a bounded queue, and a thread writes them.
"""

import json
import logging
import os
import select
import sys
import threading
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime

from plimsoll_proto.sizes import KIB

# How long a process that is exiting waits for the log's reader.
FLUSH_SECONDS = 2.0
_QUEUE_BYTES = 512 * KIB
_STDERR = 2


@dataclass(frozen=True)
class LogConfig:
    level: int = logging.INFO
    as_json: bool = False


class _Formatter(logging.Formatter):
    """`extra={"fields": ...}` adds to a JSON line. A plain line has only the message."""

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        time, message = time.replace("+00:00", "Z"), super().format(record)
        if self._as_json:
            fields = {"level": record.levelname, "target": self._process, "message": message}
            return json.dumps({"timestamp": time, **fields, **getattr(record, "fields", {})})
        return f"{time} {record.levelname:7} {self._process}: {message}"


class _QueuedHandler(logging.Handler):
    """A full queue drops its oldest lines, since the last ones say why a process stopped.

    The standard QueueListener does not fit: its queue counts records and not bytes, and its thread
    holds locks while it writes, so that Python's exit would wait for ever on a full pipe.
    """

    def __init__(self, formatter: logging.Formatter) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self.dropped = self._reported_dropped = 0
        self._lines = deque[bytes]()
        self._bytes = 0
        self._is_writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode(record)
        except Exception:  # as in the standard handlers, a faulty log call does not fail its caller
            self.handleError(record)
            return
        with self._changed:
            self._lines.append(line)
            self._bytes += sys.getsizeof(line)
            while self._bytes > _QUEUE_BYTES and len(self._lines) > 1:
                self._pop()
                self.dropped += 1
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._lines or self._is_writing), FLUSH_SECONDS)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _pop(self) -> bytes:
        line = self._lines.popleft()
        self._bytes -= sys.getsizeof(line)
        return line

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines)
                self._is_writing = True
                dropped, lines = self.dropped, self._pop_batch()
            try:
                if count := dropped - self._reported_dropped:
                    _write(self._encode(_dropped_record(count)))
                    self._reported_dropped = dropped
                _write(b"".join(lines))
            except OSError:  # the reader has gone, or the disk is full
                with self._changed:
                    self.dropped += len(lines)

    def _pop_batch(self) -> list[bytes]:
        """A pipe keeps a write of up to PIPE_BUF bytes apart from other processes' writes."""
        lines = [self._pop()]
        size = len(lines[0])
        while self._lines and (size := size + len(self._lines[0])) <= select.PIPE_BUF:
            lines.append(self._pop())
        return lines


def _dropped_record(count: int) -> logging.LogRecord:
    message = f"Dropped {count} log lines, because the log was not being read fast enough."
    return logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, None, None)


def _write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:  # any process that shares the pipe can make it non-blocking
            select.select([], [_STDERR], [])


_handler: _QueuedHandler | None = None


def configure_logging(process: str, config: LogConfig) -> None:
    """A forked process must call this again, since it has not inherited the thread."""
    global _handler
    _handler = handler = _QueuedHandler(_Formatter(process, config.as_json))
    # Libraries log every HTTP request that they make at INFO, so their level is at least WARNING.
    logging.basicConfig(level=max(config.level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("launcher", "router", "shard"):
        logging.getLogger(f"plimsoll_{package}").setLevel(config.level)


def flush_log() -> None:
    """Waits until the queued lines are written, for FLUSH_SECONDS at most.

    Python's own exit does this too, but `os._exit` does not.
    """
    if _handler:
        _handler.flush()


def dropped_lines() -> int:
    """How many log lines this process has dropped."""
    return _handler.dropped if _handler else 0
