"""The grammar process. It loads the tokenizer once, and forks a worker whenever the router asks.

A grammar is a program written by a client, and llguidance can neither be interrupted nor held to a
size. So grammars run only in workers, which the kernel limits and which take a millisecond to
replace. This process never runs one itself, so every worker starts from the same state.
"""

import gc
import mmap
import os
import resource
import select
import signal
import socket
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from plimsoll_proto.control import die_with_parent, run_child
from plimsoll_proto.host import trim_heap
from plimsoll_router.grammar.heap import fill_holes
from plimsoll_router.grammar.jobs import JobLoop
from plimsoll_router.grammar.matching import Vocabulary
from plimsoll_router.grammar.messages import (
    COMMAND,
    OUT_OF_MEMORY,
    Exited,
    Forked,
    Started,
    TokenizerConfig,
)


class _Worker(NamedTuple):
    id: int
    pid: int
    last_job: memoryview


class _ForkServer:
    def __init__(self, vocabulary: Vocabulary, router: Connection) -> None:
        self._vocabulary, self._router = vocabulary, router
        self._commands = socket.socket(fileno=os.dup(router.fileno()))
        # By the read end of a pipe that only the worker holds open, so that poll sees it exit.
        self._workers: dict[int, _Worker] = {}
        self._poll = select.poll()
        self._poll.register(self._commands, select.POLLIN)

    def run(self) -> None:
        while True:
            for ready, _ in self._poll.poll():
                if ready in self._workers:
                    self._reap(ready)
                    continue
                command, sockets, _, _ = socket.recv_fds(self._commands, COMMAND.size, 1)
                if not command:
                    return
                (worker_id,) = COMMAND.unpack(command)
                if sockets:
                    self._fork(worker_id, sockets[0])
                else:
                    self._kill(worker_id)

    def _fork(self, worker_id: int, channel: int) -> None:
        last_job = memoryview(mmap.mmap(-1, 8)).cast("Q")
        exited, alive = os.pipe()
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            self._work(parent, channel, last_job)
        os.close(alive)
        os.close(channel)
        self._workers[exited] = _Worker(worker_id, pid, last_job)
        self._poll.register(exited, select.POLLIN)
        self._router.send(Forked(worker_id, pid))

    def _work(self, parent: int, channel: int, last_job: memoryview) -> NoReturn:
        status = 1
        try:
            die_with_parent(parent)
            # The router detects the parent's death by the end of this socket, so keep no copy.
            self._router.close()
            self._commands.close()
            JobLoop(self._vocabulary, socket.socket(fileno=channel), last_job).run()
        except BaseException as error:
            # When Python has no memory for what llguidance returns, Rust panics. A panic is not an
            # Exception, and its class cannot be imported.
            if isinstance(error, MemoryError) or type(error).__name__ == "PanicException":
                status = OUT_OF_MEMORY
        finally:
            os._exit(status)

    def _kill(self, worker_id: int) -> None:
        for worker in self._workers.values():
            if worker.id == worker_id:
                os.kill(worker.pid, signal.SIGKILL)

    def _reap(self, exited: int) -> None:
        worker = self._workers.pop(exited)
        self._poll.unregister(exited)
        os.close(exited)
        status = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
        self._router.send(Exited(worker.id, status, worker.last_job[0]))


def _read(file: int) -> str:
    return os.pread(file, os.fstat(file).st_size, 0).decode()


def serve(config: TokenizerConfig, router: Connection) -> None:
    try:
        vocabulary = Vocabulary(_read(config.file), config.vocab_size, config.end_tokens)
    except (MemoryError, OSError):
        raise  # another attempt may work
    except BaseException as error:  # a panic in Rust is not an Exception
        router.send(Started(" ".join(str(error).split())))
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()  # a collection in a worker would copy every page that holds an object
    trim_heap()
    fill_holes()
    router.send(Started())
    _ForkServer(vocabulary, router).run()


if __name__ == "__main__":
    run_child(serve)
