"""Tests the promise on a running Plimsoll: the costliest legal traffic, all at once."""

import asyncio
import io
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from plimsoll_launcher.bench import USUAL_TIME_LIMIT, USUAL_VOCAB_SIZE, BenchError
from plimsoll_launcher.bench.costly_requests import CostlyRequests, Request
from plimsoll_launcher.bench.target import OUT_OF_TIME, Target, describe_failure, describe_refusal

_HEADROOM = "plimsoll_memory_headroom_bytes"
_OVERLOADED = 429
_PAUSE_SECONDS = 0.2


@dataclass(frozen=True)
class WorstCase:
    model: str
    memory_limit: int
    least_headroom: int | None  # bytes; None if the server never gave it
    statuses: dict[str, dict[int, int]]  # how often each was seen, by kind of request
    failures: dict[str, int]  # empty if the promise held


def send_worst_case(
    target: Target,
    vocab_size: int = USUAL_VOCAB_SIZE,
    time_limit: float = USUAL_TIME_LIMIT,
    on_stage: Callable[[str], object] = lambda _: None,
) -> WorstCase:
    """Returns within `time_limit` seconds. What has not finished by then has failed."""
    return uvloop.run(_send(target, vocab_size, time_limit, on_stage))


async def _send(
    target: Target, vocab_size: int, time_limit: float, on_stage: Callable[[str], object]
) -> WorstCase:
    deadline = asyncio.get_running_loop().time() + time_limit
    try:
        async with asyncio.timeout_at(deadline):
            info = await target.get_json("info")
    except TimeoutError:
        raise BenchError(f"Reading {target.url}/info was {OUT_OF_TIME}.") from None
    if not isinstance(info, dict) or info.get("router") != "plimsoll":
        raise BenchError(f"{target.url} is not a Plimsoll, so its limits are not known.")
    async with target.connect() as session:
        trial = _Trial(session, info, CostlyRequests(info, vocab_size))
        try:
            async with asyncio.timeout_at(deadline):
                await trial.run(on_stage)
        except TimeoutError:
            trial.failures[f"the traffic: {OUT_OF_TIME}"] += 1
    headroom = min(trial.headrooms, default=None)
    if headroom is not None and headroom < 0:
        trial.failures["the memory limit was passed"] += 1
    statuses = {what: dict(sorted(seen.items())) for what, seen in trial.statuses.items()}
    return WorstCase(
        info["model_id"], info["memory_limit"], headroom, statuses, dict(trial.failures)
    )


class _Trial:
    def __init__(
        self, session: aiohttp.ClientSession, info: dict[str, Any], requests: CostlyRequests
    ) -> None:
        self.statuses: dict[str, Counter[int]] = {}
        self.failures: Counter[str] = Counter()
        self.headrooms: list[int] = []
        self._session = session
        self._requests = requests
        self._most_calls: int = info["max_concurrent_requests"]
        self._may_hang_up = asyncio.Event()

    async def run(self, on_stage: Callable[[str], object]) -> None:
        async with asyncio.TaskGroup() as group:
            watch = group.create_task(self._watch_headroom())
            await self._crowd(on_stage)
            on_stage("checking that it still serves")
            await self._insist(self._requests.smallest())
            watch.cancel()

    async def _crowd(self, on_stage: Callable[[str], object]) -> None:
        requests = self._requests
        async with asyncio.TaskGroup() as group:

            async def send(some: Iterable[Request], pause: float, reads: bool = True) -> None:
                for request in some:
                    group.create_task(self._call(request, reads))
                    await asyncio.sleep(pause)

            on_stage("the longest context and the widest batch, with every option")
            longest = group.create_task(self._insist(requests.longest_context()))
            await asyncio.sleep(_PAUSE_SECONDS)
            for request in requests.widest_batch():
                group.create_task(self._insist(request))
            await asyncio.sleep(_PAUSE_SECONDS)
            # The queue is two thirds full while large bodies are worked on, and then too full.
            on_stage("a queue of the longest prompts, whose clients do not read")
            await send(requests.longest_prompts(self._most_calls * 2 // 3), 0.002, reads=False)
            on_stage("grammars and the largest bodies")
            await send(requests.grammars(), 0)
            for _ in range(2):
                await send(requests.largest_bodies(), _PAUSE_SECONDS)
            on_stage("more calls than it takes")
            await send(requests.longest_prompts(self._most_calls // 2 + 1), 0.002, reads=False)
            on_stage("waiting for the replies")
            await longest
            self._may_hang_up.set()

    async def _insist(self, request: Request) -> None:
        """Being told to wait is legal, but these have tested nothing until they are served."""
        while await self._call(request) == _OVERLOADED:  # noqa: ASYNC110
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _call(self, request: Request, reads: bool = True) -> int | None:
        try:
            body = io.BytesIO(request.body)  # so that it is sent in pieces
            async with self._session.post(request.path, data=body, allow_redirects=False) as reply:
                self.statuses.setdefault(request.what, Counter())[reply.status] += 1
                if reply.status not in (200, _OVERLOADED, *request.refusals):
                    refusal = describe_refusal(reply.status, await reply.read())
                    self.failures[f"{request.what}: {refusal}"] += 1
                elif reads or reply.status != 200:
                    while await reply.content.readany():
                        pass
                else:
                    await self._may_hang_up.wait()
                return reply.status
        except (aiohttp.ClientError, TimeoutError) as error:
            self.failures[f"{request.what}: {describe_failure(error)}"] += 1
            return None

    async def _watch_headroom(self) -> None:
        while True:
            try:
                async with self._session.get("metrics") as reply:
                    content = await reply.read()
                if reply.status == 200:
                    self.headrooms += _headrooms(content.decode())
                elif reply.status != _OVERLOADED:
                    self.failures[f"/metrics: {describe_refusal(reply.status, content)}"] += 1
            except (aiohttp.ClientError, TimeoutError) as error:
                self.failures[f"/metrics: {describe_failure(error)}"] += 1
            await asyncio.sleep(_PAUSE_SECONDS)


def _headrooms(metrics: str) -> list[int]:
    lines = "".join(line for line in metrics.splitlines(True) if line.startswith(_HEADROOM))
    families = text_string_to_metric_families(lines)
    return [int(sample.value) for family in families for sample in family.samples]
