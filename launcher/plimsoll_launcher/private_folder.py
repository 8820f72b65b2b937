"""The temporary folder that holds one server's Unix sockets, rendezvous file and tokenizer."""

import errno
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plimsoll_proto.errors import NO_ROOM, StartError, os_reason

# A Unix socket's path must be shorter than 108 bytes, and gRPC and torch take paths as URLs.
_USABLE_PATH = re.compile(r"[\w./+-]{1,64}", re.ASCII)
# More than the shards' rendezvous file needs.
_TEST_WRITE_BYTES = 64 * 1024


@contextmanager
def private_folder() -> Iterator[Path]:
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:  # no candidate is writable; the test write below finds out why
        parent = os.environ.get("TMPDIR") or "/tmp"
    else:
        parent = parent if _USABLE_PATH.fullmatch(parent) else "/tmp"
    try:
        _try_writing(Path(parent))
        folder = tempfile.TemporaryDirectory(
            prefix="plimsoll-", dir=parent, ignore_cleanup_errors=True
        )
    except OSError as error:
        raise _unusable(Path(parent), error) from None
    with folder as name:
        yield Path(name)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Raise StartError if the folder fills up, or is left with no room for the shards' files."""
    try:
        yield
        _try_writing(folder)
    except OSError as error:
        if error.errno not in (*NO_ROOM, errno.EROFS):
            raise
        raise _unusable(folder.parent, error) from None


def _try_writing(folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_TEST_WRITE_BYTES))


def _unusable(folder: Path, error: OSError) -> StartError:
    state = "is full" if error.errno in NO_ROOM else "cannot be written to"
    return StartError(
        f"The temporary folder {folder} {state}: {os_reason(error)}. "
        "Set TMPDIR to a writable folder with room for the model's tokenizer."
    )
