"""Runs workloads against servers that take turns, and reduces the replies to figures."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from statistics import median
from typing import Any, Self

import uvloop

from plimsoll_launcher.bench import USUAL_TIME_LIMIT, BenchError
from plimsoll_launcher.bench.streams import FailedRequestError, Reply, Stream
from plimsoll_launcher.bench.target import OUT_OF_TIME, Target
from plimsoll_launcher.bench.workloads import Job, RequestOptions, Workload, random_prompt


@dataclass(frozen=True)
class Figures:
    output_tokens_per_second: float
    prompt_tokens_per_second: float
    first_token_p50_ms: float
    first_token_p99_ms: float
    token_gap_p50_ms: float
    token_gap_p99_ms: float
    latency_p50_ms: float
    output_tokens: float
    cached_tokens: float  # as far as the server says

    @classmethod
    def of(cls, replies: list[Reply], seconds: float) -> Self:
        first_tokens = [reply.first_token for reply in replies]
        gaps = [gap for reply in replies for gap in reply.gaps] or [0.0]
        output_tokens = sum(reply.output_tokens for reply in replies)
        return cls(
            output_tokens_per_second=output_tokens / seconds,
            prompt_tokens_per_second=sum(reply.prompt_tokens for reply in replies) / seconds,
            first_token_p50_ms=1000 * median(first_tokens),
            first_token_p99_ms=1000 * _p99(first_tokens),
            token_gap_p50_ms=1000 * median(gaps),
            token_gap_p99_ms=1000 * _p99(gaps),
            latency_p50_ms=1000 * median(reply.latency for reply in replies),
            output_tokens=output_tokens,
            cached_tokens=sum(reply.cached_tokens for reply in replies),
        )


@dataclass
class Result:
    """Of one workload on one server. A round in which any request failed gives no figures."""

    server: str
    model: str
    workload: Workload
    rounds: list[Figures] = field(default_factory=list)
    failures: dict[str, int] = field(default_factory=dict)  # how many requests, by cause

    @property
    def medians(self) -> Figures | None:
        columns = zip(*map(astuple, self.rounds), strict=True)
        return Figures(*map(median, columns)) if self.rounds else None

    def throughput(self, figures: Figures) -> float:
        """The one that the workload is judged by."""
        if self.workload.judged_by == "prompt":
            return figures.prompt_tokens_per_second
        return figures.output_tokens_per_second


class Watcher:
    """Is told how far a measurement has got."""

    def turn_begins(self, target: Target, what: str) -> None:
        """Until the next call, requests go only to this server."""

    def request_ended(self) -> None:
        pass


def measure(
    targets: Sequence[Target],
    workloads: Sequence[Workload],
    options: RequestOptions | None = None,
    rounds: int = 3,
    time_limit: float = USUAL_TIME_LIMIT,
    watcher: Watcher | None = None,
) -> list[Result]:
    """A result for each workload and server, in that order, within `time_limit` seconds."""
    if len({target.name for target in targets}) < len(targets):
        raise BenchError("Two servers have the same name. Tell them apart with NAME=URL.")
    measurement = _Measurement(options or RequestOptions(), time_limit, watcher or Watcher())
    return uvloop.run(measurement.run(targets, workloads, rounds))


class _Measurement:
    def __init__(self, options: RequestOptions, time_limit: float, watcher: Watcher) -> None:
        self._options = options
        self._deadline = time.monotonic() + time_limit
        self._watcher = watcher
        self._fields: dict[Target, dict[str, Any]] = {}

    async def run(
        self, targets: Sequence[Target], workloads: Sequence[Workload], rounds: int
    ) -> list[Result]:
        for target in targets:
            self._watcher.turn_begins(target, "warming up")
            try:
                async with self._in_time():
                    await self._warm_up(target)
            except TimeoutError:
                raise BenchError(f"A first request to {target.url} was {OUT_OF_TIME}.") from None
        results: list[Result] = []
        for workload in workloads:
            turns = [(t, Result(t.name, self._fields[t]["model"], workload)) for t in targets]
            results += [result for _, result in turns]
            for number in range(1, rounds + 1):
                for target, result in turns:
                    what = f"{workload.name}, {workload.clients} at once, round {number}"
                    self._watcher.turn_begins(target, what)
                    await self._round(target, result)
                turns.append(turns.pop(0))  # so that none is always first
        return results

    async def _warm_up(self, target: Target) -> None:
        self._fields[target] = self._options.common_fields(await self._model(target))
        last_id = self._options.vocab_size - 1
        job = Job([*random_prompt(63, self._options.vocab_size), last_id], 8)
        stream = Stream(job, self._fields[target])
        async with target.connect() as session:
            await stream.run(session)
        try:
            stream.reply()
        except FailedRequestError as error:
            raise BenchError(
                f"A first request to {target.url} failed: {error}\n"
                f"It had token ids up to {last_id} (--vocab-size)."
            ) from None

    async def _model(self, target: Target) -> dict[str, Any]:
        name = self._options.model
        try:
            listed = (await target.get_json("v1/models"))["data"][0]
            return {"id": name or listed["id"], "owned_by": listed.get("owned_by")}
        except BenchError:
            if name is None:
                raise
        except (LookupError, TypeError, AttributeError):
            if name is None:
                raise BenchError(f"{target.url} lists no model. Name one with --model.") from None
        return {"id": name}

    async def _round(self, target: Target, result: Result) -> None:
        jobs = result.workload.jobs(self._options.vocab_size)
        streams = [Stream(job, self._fields[target]) for job in jobs]
        seconds = await self._send(target, streams, result.workload.clients)
        replies, failures = [], Counter(result.failures)
        for stream in streams:
            try:
                replies.append(stream.reply())
            except FailedRequestError as error:
                failures[str(error)] += 1
        result.failures = dict(failures)
        if len(replies) == len(streams):
            result.rounds.append(Figures.of(replies, seconds))

    async def _send(self, target: Target, streams: list[Stream], clients: int) -> float:
        """Return how many seconds it took."""
        unsent = iter(streams)

        async def client() -> None:
            for stream in unsent:
                await stream.run(session)
                self._watcher.request_ended()

        async with target.connect() as session:
            start = time.perf_counter()
            with contextlib.suppress(TimeoutError):
                async with self._in_time(), asyncio.TaskGroup() as group:
                    for _ in range(clients):
                        group.create_task(client())
            return time.perf_counter() - start

    def _in_time(self) -> asyncio.Timeout:
        return asyncio.timeout(self._deadline - time.monotonic())


def _p99(values: list[float]) -> float:
    return sorted(values)[len(values) * 99 // 100]
