"""Sends one HTTP request, and decides from the response whether to go on, retry or stop."""

import asyncio
import io
import logging
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, NoReturn

import aiohttp

from plimsoll_launcher.batch import BatchError, StoppedError
from plimsoll_launcher.batch.responses import Response
from plimsoll_launcher.bench.target import Target, describe_failure
from plimsoll_proto.errors import os_reason
from plimsoll_proto.sizes import KIB

log = logging.getLogger(__name__)

MODELS = "/v1/models"
_TRY_LATER = 408, 429, 502, 503, 504
_WRONG_KEY = 401, 403, 407
_BUFFER_BYTES = 16 * KIB
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0
_CHECK_SECONDS = 10.0
_WARNING_INTERVAL = 60.0


class UnavailableError(Exception):
    """The failure says nothing about the request, so it is never recorded as its result."""

    def __init__(self, reason: str, is_overload: bool = False, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.is_overload, self.retry_after = is_overload, retry_after


class Client:
    def __init__(
        self, target: Target, session: aiohttp.ClientSession, retry_timeout: float, folder: Path
    ) -> None:
        """Large responses wait in `folder`, since the temporary folder may be in memory."""
        self.url = target.url
        self._has_key, self._session = bool(target.api_key), session
        self._retry_timeout, self._folder = retry_timeout, folder
        self._last_heard = time.monotonic()
        self._failing_since: float | None = None
        self._last_warning = -_WARNING_INTERVAL

    @asynccontextmanager
    async def send(self, path: str, body: bytes | None = None) -> AsyncIterator[Response]:
        """Raises UnavailableError if a retry may help, and BatchError if no request can succeed."""
        with SpooledTemporaryFile(_BUFFER_BYTES, dir=str(self._folder)) as file:
            response = await self._receive(path, body, file)
            self._last_heard = time.monotonic()
            # A gateway may forbid the pages that it does not know, such as /info.
            if response.status in _WRONG_KEY and (body is not None or path == MODELS):
                remedy = "Check" if self._has_key else "Give a key with"
                raise BatchError(
                    f"{self.url} refused access. {remedy} --api-key or API_KEY. "
                    f"{response.description}"
                )
            if response.status in _TRY_LATER:
                is_overload = response.status == 429
                raise UnavailableError(response.description, is_overload, response.retry_after)
            yield response

    async def get(self, path: str) -> Response:
        """Waits for a server that is starting. Only the status and the fields can be used."""
        attempt = 0
        while True:
            try:
                async with asyncio.timeout(max(self._retry_timeout, _CHECK_SECONDS)):
                    async with self.send(path) as response:
                        self.note_success()
                        return response
            except TimeoutError:
                raise self._gone("it does not respond") from None
            except UnavailableError as error:
                await self.back_off(error, attempt := attempt + 1)

    def note_success(self) -> None:
        self._failing_since = None

    async def back_off(self, error: UnavailableError, attempt: int) -> None:
        """Raises StoppedError once all requests have failed for the whole retry timeout."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        elapsed = now - self._failing_since
        if elapsed >= self._retry_timeout:
            raise self._gone(str(error))
        if now - self._last_warning >= _WARNING_INTERVAL:
            self._last_warning = now
            log.warning(f"Retrying, for up to {self._retry_timeout:g} s (--retry-timeout): {error}")
        delay = min(_LONGEST_DELAY, max(_FIRST_DELAY * 2 ** min(attempt - 1, 10), elapsed / 4))
        # The jitter keeps requests that failed together from coming back together.
        delay = max(delay * random.uniform(0.5, 1), error.retry_after)
        await asyncio.sleep(min(delay, self._retry_timeout - elapsed))

    async def watch(self) -> NoReturn:
        """Raises StoppedError if the server hangs, or vanishes without closing its connections.

        Requests have no timeout of their own, because a long output may take hours.
        """
        interval = max(1, min(_CHECK_SECONDS, self._retry_timeout))
        while True:
            await asyncio.sleep(interval)
            if time.monotonic() - self._last_heard < interval:
                continue
            try:
                async with asyncio.timeout(interval), self.send(MODELS):
                    pass
            except (TimeoutError, UnavailableError):
                if time.monotonic() - self._last_heard >= max(self._retry_timeout, interval):
                    raise self._gone("it does not respond") from None

    def _gone(self, reason: str) -> StoppedError:
        return StoppedError(
            f"Gave up on {self.url} after {self._retry_timeout:g} s (--retry-timeout): {reason}"
        )

    async def _receive(self, path: str, body: bytes | None, file: IO[bytes]) -> Response:
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                path.removeprefix("/"),
                # aiohttp sends a file in chunks. It would copy plain bytes all at once.
                data=None if body is None else io.BytesIO(body),
                allow_redirects=False,
                read_bufsize=_BUFFER_BYTES,
            ) as http:
                async for piece in http.content.iter_chunked(_BUFFER_BYTES):
                    self._spool(piece, file)
        except aiohttp.ClientConnectorCertificateError as error:
            raise BatchError(
                f"The certificate of {self.url} is not trusted: {error.certificate_error}. "
                "SSL_CERT_FILE can name its CA."
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise UnavailableError(describe_failure(error)) from None
        wait = http.headers.get("Retry-After", "")
        request_id = http.headers.get("X-Request-Id", "").encode(errors="replace").decode()
        return Response(http.status, request_id, float(wait) if wait.isdecimal() else 0, file)

    def _spool(self, piece: bytes, file: IO[bytes]) -> None:
        try:
            file.write(piece)
            file.flush()
        except OSError as error:
            raise StoppedError(f"Cannot write in {self._folder}: {os_reason(error)}.") from None


@asynccontextmanager
async def connect(target: Target, retry_timeout: float, folder: Path) -> AsyncIterator[Client]:
    async with target.connect() as session:
        yield Client(target, session, retry_timeout, folder)
