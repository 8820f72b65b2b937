"""Expected errors, which are reported in one line without a traceback."""

import errno
import os

# A file could not be written or opened because of how the machine is set up, not because of a bug.
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
NOT_ALLOWED = errno.EROFS, errno.EACCES, errno.EPERM
_OUT_OF_HANDLES = errno.EMFILE, errno.ENFILE


class StartError(Exception):
    """The server cannot start. The message says why and what to change, and needs no traceback."""


class SecondaryError(Exception):
    """A secondary failure: another process has gone, and its failure is the root cause."""


def needs_traceback(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno not in (*NO_ROOM, *NOT_ALLOWED, *_OUT_OF_HANDLES)
    return not isinstance(error, StartError | SecondaryError)


def os_reason(error: OSError) -> str:
    """The error's text.

    A permission error also gives the UID, which in a container is often not the expected one.
    """
    reason = error.strerror or str(error)
    return f"{reason} for user {os.geteuid()}" if error.errno == errno.EACCES else reason


def describe(error: BaseException) -> str:
    """One line for the log. An unexpected error keeps its name and those of its causes."""
    if isinstance(error, StartError | SecondaryError):
        return str(error)
    line = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return f"{line} (caused by {describe(error.__cause__)})" if error.__cause__ else line
