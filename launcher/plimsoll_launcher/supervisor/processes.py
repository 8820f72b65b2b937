"""Starts this machine's child processes, reads their messages, and stops them."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from plimsoll_launcher.supervisor.watchdog import Liveness
from plimsoll_proto.channel import receive_from
from plimsoll_proto.control import Failed, Heartbeat, Ping, spawn_child
from plimsoll_proto.errors import describe, needs_traceback
from plimsoll_proto.host import cpu_time
from plimsoll_proto.logs import LogConfig

log = logging.getLogger(__name__)

T = TypeVar("T")
# Called with the name of the process that failed, and the failure.
OnFailure = Callable[[str, Failed], None]

_DEFAULT_ENVIRONMENT = {
    # Otherwise glibc keeps freed memory for later, in amounts that depend on past traffic.
    "MALLOC_ARENA_MAX": "2",
    "MALLOC_MMAP_THRESHOLD_": "262144",
    # Otherwise torch caches a kernel for every matmul shape that it has seen: 600 MiB in bfloat16.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",
    "LRU_CACHE_CAPACITY": "16",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "ERROR",
}
_SECRETS = "API_KEY", "VLLM_API_KEY", "GROUP_SECRET"
# The wait is bounded, because even SIGKILL does not end a process stuck in a GPU driver.
_KILL_WAIT_SECONDS = 20


class Child:
    def __init__(
        self,
        name: str,
        module: str,
        config: Any,
        logs: LogConfig,
        files: Sequence[int],
        environment: Mapping[str, str],
        on_failure: OnFailure,
    ) -> None:
        self.name = name
        self.may_exit = False
        self.prefix = ""  # goes before the child's own error message
        self.has_ended = asyncio.Event()
        self.process, self._connection = spawn_child(
            name, module, config, logs, files, env=environment
        )
        self._on_failure = on_failure
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self.heartbeat = Heartbeat()  # the latest
        self._missed_heartbeats: int | None = None  # None while no ping is outstanding
        self._timeout = 0.0
        self._cpu_time = self._idle_ticks = 0
        self._reader = asyncio.create_task(self._read())

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # the child has died, and `_read` reports how
            self._connection.send(message)

    async def receive(self, kind: type[T] | None = None) -> T:
        message: T = await self._inbox.get()
        assert kind is None or isinstance(message, kind), message
        return message

    def ping(self, timeout: float) -> Liveness:
        """Called once a tick. Returns without waiting, with the reply to an earlier ping."""
        # Only one ping is outstanding. More would fill a stopped child's socket and block us.
        if self._missed_heartbeats is None or timeout != self._timeout:
            self._missed_heartbeats, self._timeout = 0, timeout
            self.send(Ping(timeout))
        else:
            self._missed_heartbeats += 1
        return Liveness(self.heartbeat, self._missed_heartbeats)

    def count_idle_ticks(self) -> int:
        """The number of consecutive ticks in which the child used no CPU time.

        Called once a tick, for a child that cannot answer pings yet.
        """
        before, self._cpu_time = self._cpu_time, cpu_time(self.process.pid)
        self._idle_ticks = self._idle_ticks + 1 if self._cpu_time == before else 0
        return self._idle_ticks

    def kill(self) -> None:
        self._reader.cancel()
        self.process.kill()

    async def wait(self) -> int:
        while (status := self.process.poll()) is None:  # noqa: ASYNC110 (a thread cannot be cancelled)
            await asyncio.sleep(0.01)
        return status

    async def _read(self) -> None:
        has_failed = False
        try:
            while True:
                match message := await receive_from(self._connection):
                    case Heartbeat():
                        self.heartbeat, self._missed_heartbeats = message, None
                    case Failed():
                        has_failed = True
                        self._on_failure(
                            self.name, replace(message, reason=self.prefix + message.reason)
                        )
                    case _:
                        self._inbox.put_nowait(message)
        except (EOFError, OSError):
            pass
        finally:
            self._connection.close()
        status = await self.wait()
        if not has_failed and not (self.may_exit and status in (0, -signal.SIGTERM)):
            self._on_failure(self.name, Failed(f"The {self.name} process {describe_exit(status)}."))
        self.has_ended.set()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}{' (out of memory?)' if name == 'SIGKILL' else ''}"


class Supervisor:
    def __init__(self, logs: LogConfig, on_failure: OnFailure) -> None:
        self.signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        self._logs = logs
        self._on_failure = on_failure
        self._children: list[Child] = []
        self._tasks: list[asyncio.Task[None]] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(
                    number, self.signals.put_nowait, number
                )

    def spawn(
        self, name: str, module: str, config: Any, defaults: Mapping[str, str], *files: int
    ) -> Child:
        """`defaults` are default environment variables. The child inherits the `files`."""
        environment = {**_DEFAULT_ENVIRONMENT, **defaults, **os.environ}
        for key in _SECRETS:
            environment.pop(key, None)
        child = Child(name, module, config, self._logs, files, environment, self._on_failure)
        self._children.append(child)
        return child

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a background task until `close`. An exception in it counts as a failure."""

        def report(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                if needs_traceback(error):
                    log.error("Stopping after an unexpected error", exc_info=error)
                self._on_failure("launcher", Failed(describe(error)))

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(report)

    async def kill(self, children: Sequence[Child]) -> None:
        """SIGKILL is safe here: no child has state that needs saving."""
        for child in children:
            child.kill()
        await first_of(asyncio.gather(*(c.wait() for c in children)), seconds=_KILL_WAIT_SECONDS)
        self._children = [child for child in self._children if child not in children]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.kill(self._children)


async def first_of(*waits: Awaitable[Any], seconds: float | None = None) -> None:
    """Wait until one of them finishes or raises, or `seconds` pass. Cancel the others."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
