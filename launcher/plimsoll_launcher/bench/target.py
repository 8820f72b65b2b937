"""A server to send load to, and the HTTP client that sends it."""

import resource
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import orjson

from plimsoll_launcher.bench import BenchError

OUT_OF_TIME = "not finished within the time limit"
_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Target:
    name: str
    url: str
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str, api_key: str | None = None) -> Self:
        """From URL or NAME=URL. The scheme may be left out, and /v1 may be left on."""
        name, _, url = text.rpartition("=")
        url = url if "://" in url else f"http://{url}"
        try:
            parts = urlsplit(url)
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or parts.query or parts.username:
            raise BenchError(f"{text!r} is not a URL such as http://localhost:3000.")
        return cls(name or parts.netloc, url.rstrip("/").removesuffix("/v1"), api_key)

    def connect(self) -> aiohttp.ClientSession:
        # Each request in progress is a socket.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        return aiohttp.ClientSession(
            self.url + "/",
            headers=headers,
            # A connection that is kept can be closed by the server just as it is used again.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        )

    async def get_json(self, path: str) -> Any:
        try:
            async with self.connect() as session, session.get(path) as response:
                content = await response.read()
            if response.status == 200:
                return orjson.loads(content)
            problem = describe_refusal(response.status, content)
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
            problem = describe_failure(error)
        raise BenchError(f"Cannot read {self.url}/{path}: {problem}")


def describe_refusal(status: int, content: bytes) -> str:
    return f"HTTP {status} {' '.join(content[:300].decode(errors='replace').split())}".strip()


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
