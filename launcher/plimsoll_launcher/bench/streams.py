"""One streamed completion. Its bytes are timed as they come, and parsed after the round."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import aiohttp
import orjson
import pydantic_core

from plimsoll_launcher.bench.target import OUT_OF_TIME, describe_failure, describe_refusal
from plimsoll_launcher.bench.workloads import Job


class FailedRequestError(Exception):
    pass


@dataclass(frozen=True)
class Response:
    """Times are in seconds."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token: float
    latency: float
    gaps: list[float]  # one before each token but the first


class Stream:
    def __init__(self, job: Job, fields: dict[str, Any]) -> None:
        self._job = job
        # Only a schema may end an output early.
        self._has_schema = "ignore_eos" not in fields
        self._body = orjson.dumps(fields | {"prompt": job.prompt, "max_tokens": job.output_tokens})
        self._pieces: list[tuple[float, bytes]] = []
        self._failure: str | None = OUT_OF_TIME

    async def run(self, session: aiohttp.ClientSession) -> None:
        start = time.perf_counter()
        try:
            request = session.post("v1/completions", data=self._body, allow_redirects=False)
            async with request as response:
                if response.status != 200:
                    self._failure = describe_refusal(response.status, await response.read())
                    return
                while piece := await response.content.readany():
                    self._pieces.append((time.perf_counter() - start, piece))
            self._failure = None
        except (aiohttp.ClientError, TimeoutError) as error:
            self._failure = describe_failure(error)

    def response(self) -> Response:
        """Raises FailedRequestError unless the server did exactly what was asked."""
        if self._failure is not None:
            raise FailedRequestError(self._failure)
        try:
            return self._parse()
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise FailedRequestError(f"not an OpenAI stream: {describe_failure(error)}") from None

    def _parse(self) -> Response:
        arrivals, text, usage = [], "", None
        for arrival, event in self._events():
            if error := event.get("error"):
                raise FailedRequestError(f"the stream ended with {str(error)[:300]}")
            if choices := event.get("choices"):
                arrivals.append(arrival)
                text += choices[0]["text"]
            usage = event.get("usage") or usage
        if not arrivals or usage is None:
            raise FailedRequestError("the stream ended without its tokens and their `usage`")
        count = usage["completion_tokens"]
        if self._has_schema:
            _check_json(text)
        elif count != self._job.output_tokens:
            raise FailedRequestError("an output has the wrong length: is `ignore_eos` obeyed?")
        if usage["prompt_tokens"] < len(self._job.prompt):
            raise FailedRequestError("a prompt was truncated")
        # A closing event may carry no token. Tokens that share an event have no time between them.
        del arrivals[count:]
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        return Response(
            prompt_tokens=len(self._job.prompt),
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            output_tokens=count,
            first_token=arrivals[0],
            latency=arrivals[-1],
            gaps=gaps + [0.0] * (count - len(arrivals)),
        )

    def _events(self) -> Iterator[tuple[float, Any]]:
        rest = b""
        for arrival, piece in self._pieces:
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield arrival, orjson.loads(data)


def _check_json(text: str) -> None:
    try:
        pydantic_core.from_json(text.strip() or "{", allow_partial="trailing-strings")
    except ValueError:
        raise FailedRequestError("an output is not JSON: is the schema obeyed?") from None
