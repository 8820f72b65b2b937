"""Traffic that strains a server."""

import asyncio
import contextlib
import random
import resource
import socket
from collections import Counter

from tests.support.server import PATIENCE, http_request


async def call(server, path, body, hang_up_after=None):
    """Return the status, having read the whole response or only its first bytes."""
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
