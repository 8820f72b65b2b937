"""The costliest legal traffic, and a watch on the memory that it takes."""

import asyncio
import contextlib
import json
import random
import resource
import socket
import threading
from collections import Counter

import psutil

from tests.support.server import PATIENCE, http_request

# Any part of a long text: an automaton of 70 MiB.
_LETTERS = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=250_000))
EXPLODING_GRAMMAR = f'start: PART\nPART: %regex {{"substring_chars": "{_LETTERS}"}}'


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


def every_option(info, prompt, count):
    return {
        "prompt": prompt,
        "max_tokens": count,
        "min_tokens": count,
        "echo": True,
        "logprobs": info["max_top_n_tokens"],
        "temperature": 1.3,
        "top_k": 400,
        "top_p": 0.99,
        "min_p": 1e-6,
        "typical_p": 0.99,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.3,
        "presence_penalty": 0.3,
        "logit_bias": dict.fromkeys(range(400), 0.5),
        "stop": [chr(0x1F600 + i) * 256 for i in range(info["max_stop_sequences"])],
    }


def costly_grammars():
    """Large ones that are served, and one that takes all the memory that it is given."""
    fields = {f"field_{i}": {"type": "string", "maxLength": 50 + i} for i in range(400)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    served = {"prompt": [5], "max_tokens": 4, "n": 16, "guided_json": schema}
    return [*4 * [served], {"prompt": [5], "guided_grammar": EXPLODING_GRAMMAR}]


def largest_bodies(info):
    """Each is just within the payload limit, and costly to parse or to tokenize in its own way."""
    size = info["payload_limit"] - 200

    def padded(item, **body):
        items = ",".join([item] * (size // (len(item.encode()) + 1)))
        return f'{json.dumps(body)[:-1]},"padding":[{items}]}}'.encode()

    def text(unit, **parameters):
        inputs = "🚢" + unit * (size // (len(json.dumps(unit, ensure_ascii=False).encode()) - 2))
        body = {"inputs": inputs, "parameters": {"max_new_tokens": 1, **parameters}}
        return "/generate", json.dumps(body, ensure_ascii=False).encode()

    messages = [{"role": "user", "content": "🚢" + "a" * 30}] * (size // 80)
    return [
        text("1"),
        text("1", truncate=50, return_full_text=True),
        text(" "),
        text("é "),
        text("\n" + " " * 80),
        *(
            ("/v1/completions", padded(x, prompt=[5], max_tokens=1))
            for x in ('"é€"', "0.5", "[[]]")
        ),
        ("/v1/completions", json.dumps({"prompt": [300] * (size // 5)}).encode()),
        ("/v1/completions", json.dumps({"prompt": "x", "stop": [0] * (size // 3)}).encode()),
        ("/v1/chat/completions", json.dumps({"messages": messages}).encode()),
    ]


async def _open(server, path, body):
    reader, writer = await asyncio.open_connection(*server.address)
    writer.write(http_request(path, body, version="1.0"))
    return reader, writer


async def call(server, path, body, hang_up_after=None):
    """Return the status, having read the whole reply or only its first bytes."""
    reader, writer = await _open(server, path, body)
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


def send_the_worst(server, vocab_size):
    """Return how often each status was seen."""
    info, pick = server.info, random.Random(0)
    total = info["max_total_tokens"]

    def prompt(length):
        return [pick.randrange(3, vocab_size) for _ in range(length)]

    async def run():
        def complete(body):
            return asyncio.create_task(call(server, "/v1/completions", body))

        # The longest prompt, and behind it the widest batch, with every option in both.
        finishing = [complete(every_option(info, prompt(total - 1), 1))]
        for _ in range(info["max_batch_size"] // info["max_best_of"]):
            finishing.append(
                complete(every_option(info, prompt(3), 4) | {"n": info["max_best_of"]})
            )
        await asyncio.sleep(0.5)
        # Behind them, a queue of the longest prompts, whose clients do not read.
        longest, queued = prompt(total - 1), []

        async def queue(count):
            for index in range(count):
                body = {"prompt": [3 + index % 400, *longest[1:]], "max_tokens": 1, "stream": True}
                queued.append(await _open(server, "/v1/completions", body))
                await asyncio.sleep(0.002)

        # It is two thirds full while grammars and large bodies are worked on, and then too full.
        await queue(info["max_concurrent_requests"] * 2 // 3)
        finishing += [complete(body) for body in costly_grammars()]
        for path, body in 2 * largest_bodies(info):
            finishing.append(asyncio.create_task(call(server, path, body)))
            await asyncio.sleep(0.2)
        await queue(info["max_concurrent_requests"] // 2)
        statuses = Counter([int((await reader.readline()).split()[1]) for reader, _ in queued])
        await finishing[0]
        for _, writer in queued:
            writer.close()
        statuses.update(await asyncio.gather(*finishing))
        assert [task.result() for task in finishing[:2]] == [200, 200]
        return statuses

    return asyncio.run(asyncio.wait_for(run(), PATIENCE))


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
