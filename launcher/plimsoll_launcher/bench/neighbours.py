"""Measures how long a short chat waits for its tokens, alone and beside each noisy neighbour."""

import asyncio
import contextlib
import io
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, Self

import aiohttp
import orjson
import uvloop

from plimsoll_launcher.bench import (
    DEFAULT_CHAT_TIMEOUT,
    DEFAULT_TIME_LIMIT,
    DEFAULT_VOCAB_SIZE,
    BenchError,
)
from plimsoll_launcher.bench.bad_neighbours import CHAT, ModelLimits, Neighbour, user_says
from plimsoll_launcher.bench.target import (
    OUT_OF_TIME,
    Target,
    check_names,
    describe_failure,
    describe_refusal,
    metric_values,
)

ALONE = "alone"
CHAT_TOKENS = 8
_STEPS = "tgi_batch_inference_count"
_TEXT_KEYS = "content", "reasoning", "reasoning_content"
_DEFAULT_CONTEXT = 2048
_REQUESTS_PER_CLIENT = 200
_RESEND_SECONDS = 0.1
# A server has recovered from a neighbour when a chat takes at most this many times its time alone.
_RECOVERED_FACTOR = 3


@dataclass(frozen=True)
class NeighbourOptions:
    model: str | None = None  # None is the first that each server lists
    vocab_size: int = DEFAULT_VOCAB_SIZE
    chats: int = 3  # beside each neighbour, one after another
    chat_timeout: float = DEFAULT_CHAT_TIMEOUT
    time_limit: float = DEFAULT_TIME_LIMIT
    # For the neighbour's requests to reach the scheduler before the first chat is sent.
    head_start: float = 1.0


@dataclass
class Chat:
    token_seconds: list[float] = field(default_factory=list)  # from the start of the chat
    # From /metrics, read before the chat is sent and after its first token, so an upper bound.
    first_token_steps: int | None = None
    failure: str | None = None


@dataclass(frozen=True)
class ChatFigures:
    first_token_p50_ms: float
    first_token_max_ms: float
    first_token_max_steps: int | None
    token_gap_p50_ms: float | None
    token_gap_max_ms: float | None

    @classmethod
    def of(cls, chats: list[Chat]) -> Self | None:
        """None if any chat got no token, since its wait is not known."""
        if not chats or not all(chat.token_seconds for chat in chats):
            return None
        firsts = [1000 * chat.token_seconds[0] for chat in chats]
        gaps = [1000 * (b - a) for chat in chats for a, b in pairwise(chat.token_seconds)]
        steps = [chat.first_token_steps for chat in chats if chat.first_token_steps is not None]
        return cls(
            first_token_p50_ms=median(firsts),
            first_token_max_ms=max(firsts),
            first_token_max_steps=max(steps, default=None),
            token_gap_p50_ms=median(gaps) if gaps else None,
            token_gap_max_ms=max(gaps, default=None),
        )


@dataclass
class NeighbourResult:
    server: str
    neighbour: str
    chats: list[Chat] = field(default_factory=list)
    # The neighbour's own requests. Any neither accepted nor refused were waiting when it hung up.
    sent: int = 0
    accepted: int = 0
    refused: dict[str, int] = field(default_factory=dict)  # how many, by cause
    # Whether an earlier neighbour still slowed the server when this one began.
    began_busy: bool = False

    @property
    def figures(self) -> ChatFigures | None:
        return ChatFigures.of(self.chats)

    @property
    def failures(self) -> dict[str, int]:
        if not self.chats:
            return {OUT_OF_TIME: 1}
        return dict(Counter(chat.failure for chat in self.chats if chat.failure))


def measure_neighbours(
    targets: Sequence[Target],
    neighbours: Sequence[Neighbour],
    options: NeighbourOptions,
    on_turn: Callable[[str], object] = lambda _: None,
) -> list[NeighbourResult]:
    """A result for each neighbour and server, in that order, beginning with the chat alone."""
    check_names(targets)
    return uvloop.run(_measure(targets, neighbours, options, on_turn))


async def _measure(
    targets: Sequence[Target],
    neighbours: Sequence[Neighbour],
    options: NeighbourOptions,
    on_turn: Callable[[str], object],
) -> list[NeighbourResult]:
    by_name = {ALONE: None} | {neighbour.name: neighbour for neighbour in neighbours}
    results = {(n, t.name): NeighbourResult(t.name, n) for n in by_name for t in targets}
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(options.time_limit), contextlib.AsyncExitStack() as stack:
            servers = [
                _Server(target, await stack.enter_async_context(target.connect()), options)
                for target in targets
            ]
            # Every server gets the same traffic, so it has to fit the shortest context.
            limits = ModelLimits(min([await s.prepare() for s in servers]), options.vocab_size)
            for name, neighbour in by_name.items():
                for server in servers:
                    on_turn(f"{server.target.name}: {name}")
                    result = results[name, server.target.name]
                    # Servers on one machine share its cores, so all of them have to be quiet.
                    result.began_busy = not all([await each.recover() for each in servers])
                    await server.measure(neighbour, limits, result)
    for result in results.values():
        # The chat that the time limit cut off may have been the slowest.
        if 0 < len(result.chats) < options.chats and not result.failures:
            result.chats.append(Chat(failure=OUT_OF_TIME))
    return list(results.values())


class _Server:
    def __init__(
        self, target: Target, session: aiohttp.ClientSession, options: NeighbourOptions
    ) -> None:
        self.target = target
        self._session, self._options = session, options
        self._model = ""
        self._counts_steps = self._may_be_busy = False
        self._seconds_alone = options.chat_timeout

    async def prepare(self) -> int:
        """Warm the server up, and return its context length."""
        model = await self.target.find_model(self._options.model)
        self._model = model["id"]
        self._counts_steps = await self._steps() is not None
        if failure := (await self._chat(timeout=None)).failure:
            raise BenchError(f"A first chat with {self.target.url} failed: {failure}")
        with contextlib.suppress(BenchError, LookupError, TypeError):
            return int((await self.target.get_json("info"))["max_input_tokens"]) + 1
        return int(model.get("max_model_len") or _DEFAULT_CONTEXT)

    async def recover(self) -> bool:
        """A server may go on working for clients that have hung up. Return whether it stopped."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._options.chat_timeout):
                while self._may_be_busy:
                    await asyncio.sleep(_RESEND_SECONDS)
                    chat = await self._chat(_RECOVERED_FACTOR * self._seconds_alone + 0.1)
                    self._may_be_busy = chat.failure is not None
        return not self._may_be_busy

    async def measure(
        self, neighbour: Neighbour | None, limits: ModelLimits, result: NeighbourResult
    ) -> None:
        async with asyncio.TaskGroup() as group:
            clients = []
            if neighbour is not None:
                self._may_be_busy = True
                for _ in range(neighbour.clients):
                    clients.append(
                        group.create_task(self._run_neighbour(neighbour, limits, result))
                    )
                await asyncio.sleep(self._options.head_start)
            while len(result.chats) < self._options.chats:
                result.chats.append(await self._chat(self._options.chat_timeout))
                if result.chats[-1].failure:
                    break
            for client in clients:
                client.cancel()
        if neighbour is None and not result.failures:
            self._seconds_alone = median(chat.token_seconds[-1] for chat in result.chats)

    async def _run_neighbour(
        self, neighbour: Neighbour, limits: ModelLimits, result: NeighbourResult
    ) -> None:
        for _ in range(_REQUESTS_PER_CLIENT):
            result.sent += 1
            refusal = None
            try:
                async with self._post(neighbour.path, neighbour.make_body(limits)) as response:
                    if response.status != 200:
                        refusal = describe_refusal(response.status, await response.read())
                    else:
                        result.accepted += 1
                        if not neighbour.reads:
                            await asyncio.Event().wait()
                        while await response.content.readany():
                            pass
            except (aiohttp.ClientError, TimeoutError) as error:
                refusal = describe_failure(error)
            if refusal is not None:
                result.refused[refusal] = result.refused.get(refusal, 0) + 1
                await asyncio.sleep(_RESEND_SECONDS)

    async def _chat(self, timeout: float | None) -> Chat:  # noqa: ASYNC109
        # The clock starts before /metrics is read, so that a stall during that read is counted.
        chat, start = Chat(), time.perf_counter()
        try:
            async with asyncio.timeout(timeout), asyncio.TaskGroup() as group:
                has_token = asyncio.Event()
                before = await self._steps() if self._counts_steps else None
                # On a task of its own, so that reading /metrics does not delay the next token.
                counting = group.create_task(self._count_steps(chat, before, has_token))
                chat.failure = await self._stream(chat, start, has_token)
                if not has_token.is_set():
                    counting.cancel()
        except TimeoutError:
            progress = (
                f"only {len(chat.token_seconds)} tokens" if chat.token_seconds else "no token"
            )
            chat.failure = f"the chat timed out, with {progress} in {timeout:g} s"
        return chat

    async def _stream(self, chat: Chat, start: float, has_token: asyncio.Event) -> str | None:
        """Return what went wrong, if anything did."""
        body = {
            "messages": user_says("Count from one to twenty."),
            "max_tokens": CHAT_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        try:
            async with self._post(CHAT, body) as response:
                if response.status != 200:
                    return describe_refusal(response.status, await response.read())
                async for line in response.content:
                    if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                        continue
                    event = orjson.loads(data)
                    if error := event.get("error"):
                        return f"the stream ended with {str(error)[:300]}"
                    if _has_text(event):
                        chat.token_seconds.append(time.perf_counter() - start)
                        has_token.set()
        except (aiohttp.ClientError, TimeoutError) as error:
            return describe_failure(error)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return f"not an OpenAI stream: {describe_failure(error)}"
        return None if chat.token_seconds else "the stream ended without any text"

    async def _count_steps(self, chat: Chat, before: int | None, has_token: asyncio.Event) -> None:
        await has_token.wait()
        if before is not None and (after := await self._steps()) is not None:
            chat.first_token_steps = after - before

    async def _steps(self) -> int | None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._session.get("metrics") as response:
                counts = metric_values(await response.text(), _STEPS)
            return int(sum(counts)) if counts else None
        return None

    def _post(
        self, path: str, body: dict[str, Any]
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        data = io.BytesIO(orjson.dumps(body | {"model": self._model}))
        return self._session.post(path, data=data, allow_redirects=False)


def _has_text(event: dict[str, Any]) -> bool:
    """An event that only names the role may be sent before the model has run."""
    deltas = [choice["delta"] for choice in event.get("choices") or ()]
    return any(delta.get(key) for delta in deltas for key in _TEXT_KEYS)
