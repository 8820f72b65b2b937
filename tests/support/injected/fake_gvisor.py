"""Importing this makes a process see its memory and its ports as it would under gVisor.

It follows fsimpl/proc/task_files.go and mm/syscalls.go in gVisor's pkg/sentry.
tests/compat/test_gvisor.py runs the real thing.
"""

import builtins
import io
import re
import resource
import socket

_NOT_IN_STATUS = re.compile(rb"^(Rss\w+|Vm(?!Size|RSS|Data)\w+):.*\n", re.MULTILINE)
_real_open, _real_setrlimit = io.open, resource.setrlimit


def _open(file, mode="r", *arguments, **options):
    if re.fullmatch(r"/proc/\w+/(clear_refs|smaps_rollup)", str(file)):
        raise FileNotFoundError(file)
    if not re.fullmatch(r"/proc/\w+/status", str(file)):
        return _real_open(file, mode, *arguments, **options)
    with _real_open(file, "rb") as status:
        content = _NOT_IN_STATUS.sub(b"", status.read())
    return io.BytesIO(content) if "b" in mode else io.StringIO(content.decode())


def _setrlimit(kind, limits):
    if kind != resource.RLIMIT_DATA:  # which malloc gets around there, by calling mmap
        _real_setrlimit(kind, limits)


def _setsockopt(self, level, option, *value):
    is_port_reuse = (level, option) == (socket.SOL_SOCKET, socket.SO_REUSEPORT)
    if not (is_port_reuse and self.getsockname()[1]):  # it has no effect after bind
        super(socket.socket, self).setsockopt(level, option, *value)


socket.socket.setsockopt = _setsockopt
builtins.open = io.open = _open
resource.setrlimit = _setrlimit
