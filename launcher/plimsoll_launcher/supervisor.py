"""Child processes: starting them, hearing from them, and stopping them as a group."""

import contextlib
import os
import signal
import socket
import time
from collections import deque
from multiprocessing.connection import wait
from typing import Any, TypeVar

from plimsoll_proto.control import Failed, spawn_child
from plimsoll_proto.errors import StartError
from plimsoll_proto.logs import LogConfig

T = TypeVar("T")

_DEFAULT_ENVIRONMENT = {
    # Otherwise glibc keeps freed memory for later, in amounts that depend on past traffic.
    "MALLOC_ARENA_MAX": "2",
    "MALLOC_MMAP_THRESHOLD_": "262144",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "ERROR",
    # The shards are all on this machine, so their collectives should not listen beyond it.
    "GLOO_SOCKET_IFNAME": "lo",
}
# When one child dies, the others fail moments later, and may be the first to be heard.
_ECHO_SECONDS = 0.2


class StopRequestedError(Exception):
    def __init__(self, signal_number: int) -> None:
        self.signal = signal.Signals(signal_number)


class Child:
    def __init__(
        self, name: str, module: str, config: Any, logs: LogConfig, defaults: dict[str, str]
    ) -> None:
        self.name = name
        self.inbox: deque[Any] = deque()
        self.failure: str | None = None
        self.may_exit = False
        environment = _DEFAULT_ENVIRONMENT | defaults | dict(os.environ)
        environment.pop("API_KEY", None)
        self.process, self.connection = spawn_child(name, module, config, logs, env=environment)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # it has died, and the next read will say how
            self.connection.send(message)

    def read(self) -> None:
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self.connection.close()
            status = self.process.wait()
            if status < 0:
                hint = " (out of memory?)" if status == -signal.SIGKILL else ""
                self.failure = f"The {self.name} process was killed by {_name(-status)}{hint}."
            elif self.failure is None and (status or not self.may_exit):
                self.failure = f"The {self.name} process exited with status {status}."
        else:
            if isinstance(message, Failed):
                self.failure = message.reason
            else:
                self.inbox.append(message)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def _name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


class Supervisor:
    def __init__(self, logs: LogConfig) -> None:
        self._logs = logs
        self._children: list[Child] = []
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: None)

    def spawn(self, name: str, module: str, config: Any, **defaults: str) -> Child:
        """`defaults` are for its environment."""
        self._children.append(Child(name, module, config, self._logs, defaults))
        return self._children[-1]

    def receive(self, child: Child, kind: type[T] | None = None) -> T:
        """Wait for a child's next message. Raise if any child fails or a signal comes first."""
        while not child.inbox:
            self._listen(None)
            if any(each.failure for each in self._children):
                raise StartError(self._first_cause())
        message: T = child.inbox.popleft()
        assert kind is None or isinstance(message, kind), message
        return message

    def dismiss(self, children: list[Child]) -> None:
        for child in children:
            child.kill()
            self._children.remove(child)

    def stop(self, router: Child, how: signal.Signals, seconds: float) -> None:
        """Let the router answer its clients first. The others hold nothing worth saving."""
        deadline = time.monotonic() + seconds
        router.may_exit = True
        router.process.send_signal(how)
        while not router.connection.closed and (left := deadline - time.monotonic()) > 0:
            try:
                self._listen(left)
            except StopRequestedError as again:
                # `make` passes on the SIGTERM that its whole group was sent; only Ctrl-C hurries.
                if again.signal == signal.SIGINT:
                    router.process.send_signal(signal.SIGINT)
        self.dismiss(list(self._children))

    def _listen(self, seconds: float | None) -> None:
        children = {c.connection: c for c in self._children if not c.connection.closed}
        ready = wait([self._signals, *children], seconds)
        if self._signals in ready:
            raise StopRequestedError(self._signals.recv(1)[0])
        for connection, child in children.items():
            if connection in ready:
                child.read()

    def _first_cause(self) -> str:
        failed: dict[Child, None] = {}
        deadline = time.monotonic() + _ECHO_SECONDS
        while True:
            failed |= {child: None for child in self._children if child.failure}
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._listen(left)
        # A death by signal is never an echo, and the router's loss of a shard always is.
        first = min(failed, key=lambda c: ((c.process.returncode or 0) >= 0, c.name == "router"))
        return str(first.failure)
