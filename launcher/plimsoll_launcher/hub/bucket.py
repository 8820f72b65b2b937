"""Downloads a model from Google Cloud Storage, which is where Vertex AI's AIP_STORAGE_URI points.

obstore finds the credentials as Google's own clients do. It is imported where it is used.
"""

import fcntl
import hashlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from plimsoll_proto.errors import StartError, os_reason

SCHEME = "gs://"
_PARALLEL_FILES = 8


class Bucket:
    """The files under a URL, as they are when it is listed."""

    def __init__(self, url: str, cache: Path) -> None:
        from obstore.store import GCSStore

        self._url, self._cache = url, cache
        with self._explaining():
            self._store = GCSStore.from_url(
                url.rstrip("/"),
                client_options={
                    # The default limit, of 30 s for a whole request, is too short for weights.
                    "timeout": timedelta(days=1),
                    "read_timeout": timedelta(minutes=1),
                    "allow_http": True,  # only if GOOGLE_BASE_URL asks for it, as for an emulator
                },
            )
            listed = self._store.list().collect()
        # Google's console makes an empty object for each folder.
        self._files = {file["path"]: file for file in listed if file["size"]}
        if not self._files:
            raise StartError(f"There are no files under {url!r}.")
        self.sizes = {name: file["size"] for name, file in self._files.items()}
        # Like a commit's on the Hub, this folder never mixes files from two uploads.
        versions = sorted((name, file["e_tag"], file["size"]) for name, file in self._files.items())
        self.folder = cache / f"buckets--{_digest(url)}" / "snapshots" / _digest(repr(versions))

    def download(self, names: Collection[str]) -> None:
        """Fetch those of `names` that the bucket has, and that the folder lacks."""
        if not (names := self._missing(names)):
            return
        with self._explaining():
            self.folder.mkdir(parents=True, exist_ok=True)
            # Servers that share the cache take turns, so that each file is fetched once.
            with self.folder.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
                    list(threads.map(self._download_file, self._missing(names)))

    def _missing(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name in self._files and not (self.folder / name).exists()]

    def _download_file(self, name: str) -> None:
        # A partial file that a killed process left is overwritten.
        partial = self.folder.parent / f"{_digest(self.folder.name + name)}.incomplete"
        try:
            with partial.open("wb") as file:
                file.writelines(self._store.get(name).stream())
            if partial.stat().st_size != self.sizes[name]:
                raise StartError(f"{name} in {self._url!r} changed while it was downloaded.")
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # obstore follows its message with a dump of the error's Rust type.
            reason = " ".join(str(error).partition("Debug source:")[0].split())
            if isinstance(error, OSError) and error.errno:
                reason = f"the cache {self._cache} cannot be used: {os_reason(error)}"
            raise StartError(
                f"The model {self._url!r} could not be downloaded: {reason.rstrip('.')}."
            ) from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
