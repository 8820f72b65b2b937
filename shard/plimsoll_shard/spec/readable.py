"""Says why a model's file or folder cannot be read. This does not load torch.

The libraries that open these files report most such causes as a missing or malformed file.
"""

import os
import stat
from pathlib import Path

from plimsoll_proto.errors import StartError, os_reason

_LFS_POINTER = b"version https://git-lfs."


def require_folder(path: Path, may_be_absent: bool = False) -> None:
    try:
        os.stat(f"{path}/.")  # noqa: PTH116 (Path drops the dot, which tests the right to enter)
    except FileNotFoundError:
        if may_be_absent:
            return
        link = f" (it is a dangling link to {path.readlink()})" if path.is_symlink() else ""
        raise StartError(f"Cannot read {path}: there is no such folder{link}.") from None
    except OSError as error:
        raise StartError(f"The folder {path} cannot be read: {os_reason(error)}.") from None


def require_file(path: Path) -> None:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise StartError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            opening = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        if not path.is_symlink():
            raise StartError(f"{path.parent} has no {path.name}.") from None
        raise StartError(
            f"{path} is a dangling link to {path.readlink()}. Download it again, or if this is a "
            "snapshot in a Hugging Face cache, copy or mount the cache's blobs with it."
        ) from None
    except OSError as error:
        raise StartError(f"{path} cannot be read: {os_reason(error)}.") from None
    if opening == _LFS_POINTER:
        raise StartError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
