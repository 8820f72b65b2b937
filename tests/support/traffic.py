"""Traffic that strains a server, and a watch on the memory that it takes."""

import asyncio
import contextlib
import random
import resource
import socket
import threading
from collections import Counter

import psutil

from tests.support.server import PATIENCE, http_request


class MemoryWatch:
    """Samples the summed PSS of a process and its descendants, from the moment it is made."""

    def __init__(self, process):
        self._process, self._is_done = process, threading.Event()
        self.peak = 0
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def now(self):
        total = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += process.memory_full_info().pss
        return total

    def stop(self):
        self._is_done.set()
        self._thread.join()
        return self.peak

    def _watch(self):
        while not self._is_done.wait(0.05) and self._process.is_running():
            self.peak = max(self.peak, self.now())


async def call(server, path, body, hang_up_after=None):
    """Return the status, having read the whole reply or only its first bytes."""
    reader, writer = await asyncio.open_connection(*server.address)
    writer.write(http_request(path, body, version="1.0"))
    try:
        if hang_up_after == 0:
            await writer.drain()
            return None
        status = int((await reader.readline()).split()[1])
        while await reader.read(hang_up_after or 2**16) and not hang_up_after:
            pass
        return status
    finally:
        writer.close()


def hold_connections(server, count, body):
    """Open connections that send all of a request but its last byte."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    connections = []
    for _ in range(count):
        connections.append(socket.create_connection(server.address))
        with contextlib.suppress(ConnectionError):
            connections[-1].sendall(http_request("/generate", body)[:-1])
    return connections


def send_with_hang_ups(server, count, vocab_size, seed):
    pick, slots = random.Random(seed), asyncio.Semaphore(32)

    async def one():
        body = {
            "prompt": [pick.randrange(3, vocab_size) for _ in range(pick.randint(1, 70))],
            "max_tokens": pick.randint(1, 12),
            "stream": pick.random() < 0.5,
            "logprobs": pick.choice([None, 5]),
            "stop": pick.choice([None, "ab"]),
            "top_p": pick.choice([0.9, 1, 7]),
        }
        async with slots:
            return await call(server, "/v1/completions", body, pick.choice([None, None, 0, 300]))

    async def run():
        return Counter(await asyncio.gather(*(one() for _ in range(count))))

    return asyncio.run(asyncio.wait_for(run(), 4 * PATIENCE))
