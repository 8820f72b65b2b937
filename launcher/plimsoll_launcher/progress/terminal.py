"""A status line on a terminal, kept below the output of every process.

C libraries write straight to standard error, and would break the line. So all output is redirected
into a pipe, and one thread copies it to the terminal and redraws the line.

rich's Live would still need that pipe, and would stay in the launcher's memory after startup.
"""

import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from plimsoll_proto.logs import FLUSH_SECONDS, flush_log

_STDOUT, _STDERR = 1, 2
_ERASE_LINE = b"\r\x1b[K"
_REDRAW_SECONDS = 0.25
_READ_BYTES = 2**16  # a pipe's capacity
# A line that wrapped could not be erased, and the terminal adds "^C" to it on Ctrl-C.
_SPARE_COLUMNS = 3


def can_show_status_line() -> bool:
    is_dumb = os.environ.get("TERM") in ("dumb", "unknown")
    return os.isatty(_STDERR) and not is_dumb and not _is_in_background(_STDERR)


@contextmanager
def status_line(text: Callable[[int], str]) -> Iterator[None]:
    """`text` is given the width, and returns ASCII, or "" for no line. It runs on another thread.

    Child processes that start in this block inherit the pipe, and should end in it too.
    """
    terminal, is_over = os.dup(_STDERR), threading.Event()
    shares_terminal = os.isatty(_STDOUT) and os.path.sameopenfile(_STDOUT, _STDERR)
    streams = [_STDOUT, _STDERR] if shares_terminal else [_STDERR]
    reader, writer = os.pipe()
    thread = threading.Thread(
        target=_relay, args=(reader, terminal, text, is_over), name="terminal", daemon=True
    )
    thread.start()
    for stream in streams:
        os.dup2(writer, stream)
    os.close(writer)
    try:
        yield
    finally:
        flush_log()  # while the pipe is still being read
        is_over.set()
        for stream in streams:
            os.dup2(terminal, stream)
        thread.join(FLUSH_SECONDS)  # a terminal takes no output after Ctrl-S
        if not thread.is_alive():
            os.close(reader)
            os.close(terminal)


def _relay(
    reader: int, terminal: int, text: Callable[[int], str], is_over: threading.Event
) -> None:
    shown, is_mid_line, is_last = b"", False, False
    while not is_last:
        # Do not wait for end-of-file: a process stuck in a driver never closes it.
        is_last = is_over.is_set()
        is_readable = select.select([reader], [], [], 0 if is_last else _REDRAW_SECONDS)[0]
        if output := os.read(reader, _READ_BYTES) if is_readable else b"":
            is_mid_line = not output.endswith(b"\n")
        # Once the terminal has gone, the pipe must still be read, or its writers would block.
        with suppress(OSError):
            status = b""
            if _is_in_background(terminal):
                shown = b""  # the cursor is on the shell's line now
            elif not (is_last or is_mid_line):
                width = (os.get_terminal_size(terminal).columns or 80) - _SPARE_COLUMNS
                status = text(width)[:width].encode()
            if output or status != shown:
                _write_all(terminal, (_ERASE_LINE if shown else b"") + output + status)
                shown = status
    if is_mid_line:
        with suppress(OSError):
            _write_all(terminal, b"\n")


def _write_all(terminal: int, data: bytes) -> None:
    while data:
        data = data[os.write(terminal, data) :]


def _is_in_background(terminal: int) -> bool:
    """A background job's status line would erase what the user is typing."""
    try:
        return os.tcgetpgrp(terminal) != os.getpgrp()
    except OSError:  # it is not this session's terminal, so no shell shares it
        return False
