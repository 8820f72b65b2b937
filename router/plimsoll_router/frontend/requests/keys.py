"""The API keys, and the caller that each one names. The keys file is read again as it changes."""

import asyncio
import logging
import os
import re
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path

from plimsoll_proto.errors import StartError, os_reason
from plimsoll_proto.sizes import KIB, format_size
from plimsoll_router.config import FrontendConfig
from plimsoll_router.messages import ANONYMOUS
from plimsoll_router.telemetry.callers import OTHER

log = logging.getLogger(__name__)

# The caller of every key that is given with --api-key.
DEFAULT = "default"
MAX_FILE_BYTES = 256 * KIB
# The path is polled, because Kubernetes updates a Secret by replacing a link above the file.
POLL_SECONDS = 0.5

# No key begins with "=", or a line with nothing but a key in base64 would pass for a name.
_LINE = re.compile(
    r"""(?P<name>[A-Za-z0-9][A-Za-z0-9_.@-]{0,62}) \s* [:=] \s*
    (?P<quote>["']?) (?P<key>[^\s="'\#]\S*?) (?P=quote) (\s+ \#.*)?""",
    re.VERBOSE,
)
# What a template leaves when its value is missing, and lists, which would pass for one key.
_NOT_A_KEY = re.compile(r"null|none|nil|~|[$<\[{].*|.*,.*", re.IGNORECASE)
# A name is published in the metrics, so a key must not be taken for one.
_LIKE_A_KEY = re.compile(r"sk-.{12,}|[0-9a-fA-F-]{24,}")


class _BadFileError(Exception):
    """Its message never quotes a line, which may be a key."""


class Keys:
    def __init__(self, config: FrontendConfig, on_callers: Callable[[Iterable[str]], None]) -> None:
        """`on_callers` is given the file's names each time that it is read."""
        self.is_file_valid = True
        self._path, self._on_callers = config.api_keys_file, on_callers
        # By digest, so that the time of a lookup says nothing about the keys.
        self._from_flags = {_digest(os.fsencode(key)): DEFAULT for key in config.api_keys}
        self._callers = self._from_flags
        if self._path is not None:
            self._content = _read(self._path)
            try:
                self._load()
            except _BadFileError as error:
                raise StartError(f"--api-keys-file {self._path} {error}.") from None

    def caller_of(self, key: bytes) -> str | None:
        return self._callers.get(_digest(key))

    async def watch(self) -> None:
        if self._path is None:
            return
        previous = self._content
        while True:
            await asyncio.sleep(POLL_SECONDS)
            content = await asyncio.to_thread(_read, self._path)
            # A file that is being written in place may end in half a key, so it has to be the same
            # twice in a row.
            if content == previous != self._content:
                self._content = content
                try:
                    self._load()
                except _BadFileError as error:
                    self.is_file_valid = False
                    log.error(f"{self._path} {error}. The keys from before stay in use.")
            previous = content

    def _load(self) -> None:
        if isinstance(self._content, str):
            raise _BadFileError(self._content)
        named = _parse(self._content)
        self._callers, self.is_file_valid = self._from_flags | named, True
        names = dict.fromkeys(named.values())
        self._on_callers(names)
        log.info(f"Read {self._path}: callers={len(names)} keys={len(named)}")


def _digest(key: bytes) -> bytes:
    return sha256(key).digest()


def _read(path: Path) -> bytes | str:
    """The file's content, or why there is none."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        return f"cannot be read: {os_reason(error)}"
    return content if len(content) <= MAX_FILE_BYTES else f"is over {format_size(MAX_FILE_BYTES)}"


def _parse(content: bytes) -> dict[bytes, str]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _BadFileError("is not UTF-8 text") from None
    if not text.strip():
        raise _BadFileError("is empty. To have no keys in it, leave a # comment")
    callers: dict[bytes, str] = {}
    spellings: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        where = f"has a mistake in line {number}"
        if not (match := _LINE.fullmatch(line)) or not line.replace("\t", " ").isprintable():
            raise _BadFileError(
                f"{where}. Write NAME: KEY, with no spaces in either. A name has up to 63 letters, "
                "digits and characters of _.@-"
            )
        name = match["name"]
        if _NOT_A_KEY.fullmatch(match["key"]):
            raise _BadFileError(
                f"{where}: its key is a placeholder or a list. Give each key a line of its own"
            )
        if _LIKE_A_KEY.fullmatch(name) and len(name) > len(match["key"]):
            raise _BadFileError(f"{where}: its name looks like a key. Write NAME: KEY")
        if name.lower() in (ANONYMOUS, OTHER):
            raise _BadFileError(f"{where}: the name {name.lower()} is reserved")
        if spellings.setdefault(name.lower(), name) != name:
            raise _BadFileError(f"{where}: an earlier line has this name in another letter case")
        if callers.setdefault(_digest(match["key"].encode()), name) != name:
            raise _BadFileError(f"{where}: an earlier line gives this key to another caller")
    return callers
