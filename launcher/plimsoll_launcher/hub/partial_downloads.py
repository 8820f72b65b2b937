"""Removes the partial files that stopped downloads leave in the Hugging Face cache.

huggingface_hub writes each attempt to a new file and never resumes one, so a killed process leaves
its file behind. A running download holds its blob's lock, which tells the two apart.
"""

import contextlib
import os
import time
from pathlib import Path

# <etag>.<attempt>.incomplete. Older versions write <etag>.incomplete, which they do resume.
_PARTIAL_FILES = "models--*/blobs/*.????????.incomplete"
# On these, a lock may not reach other machines, so a file must also have stopped growing.
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "weka", "ceph", "cifs", "smb", "fuse")
# How volumes look from inside gVisor or Kata Containers, whose locks do not leave the sandbox.
_SANDBOX_FILE_SYSTEMS = ("9p", "virtiofs")
_IDLE_SECONDS = 600


def remove_abandoned(cache: Path) -> None:
    """Best effort: the cache may be read-only, or hold other users' files."""
    with contextlib.suppress(OSError):
        for partial in cache.glob(_PARTIAL_FILES):
            with contextlib.suppress(OSError):  # including the timeout when the lock is held
                _remove_if_abandoned(cache, partial)


def _remove_if_abandoned(cache: Path, partial: Path) -> None:
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    status = partial.stat()
    is_recent = time.time() - status.st_mtime < _IDLE_SECONDS
    without_shared_locks = _NETWORK_FILE_SYSTEMS + _SANDBOX_FILE_SYSTEMS
    if is_recent and _file_system(status.st_dev).startswith(without_shared_locks):
        return
    repository, etag = partial.parents[1].name, partial.name.rsplit(".", 2)[0]
    lock = cache / ".locks" / repository / f"{etag}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock, timeout=0.1):
        partial.unlink()


def _file_system(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        if mount.split()[2] == number:
            return source.split()[0]
    return ""
