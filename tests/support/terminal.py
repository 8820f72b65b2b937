"""A real pseudo-terminal, and what a user would see on it."""

import os
import re
import termios
import threading
from contextlib import suppress

from tests.support.server import PATIENCE, wait_until


class Terminal:
    def __init__(self, columns=80):
        self.columns, self.output = columns, b""
        self._master, self._slave = os.openpty()
        termios.tcsetwinsize(self._slave, (24, columns))
        # Put before a command that starts a session, it makes this its controlling terminal.
        self.prefix = "sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self._slave)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Once the command has exited. All of its output is then on the screen."""
        os.close(self._slave)
        self._reader.join(PATIENCE)
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys)

    @property
    def lines(self):
        """The cursor is on the last one. Only the last row of a wrapped line can be erased."""
        lines, column = [""], 0
        for part in re.split(r"(\r|\n|\x1b\[K)", self.output.decode()):
            line = lines[-1]
            if part == "\n":
                lines.append("")
                column = 0
            elif part == "\r":
                column -= (column - 1) % self.columns + 1 if column else 0
            elif part == "\x1b[K":
                lines[-1] = line[:column]
            else:
                lines[-1] = line[:column] + part + line[column + len(part) :]
                column += len(part)
        return lines

    def wait_for(self, pattern, process, line=slice(-1, None)):
        """By default on the status line."""

        def found():
            assert process.poll() is None, self.lines
            return re.search(pattern, "\n".join(self.lines[line]))

        return wait_until(found, pattern)

    def _read(self):
        with suppress(OSError):  # which is how a terminal ends
            while data := os.read(self._master, 2**16):
                self.output += data
