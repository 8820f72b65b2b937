"""The `chat` workload on a real model, with 20 tools and with as long a prompt that has none."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import aiohttp

from benchmarks.report import Figure, report
from plimsoll_launcher.bench.workloads import WORKLOADS
from tests.support.checkpoints import REAL_MODEL, REAL_REVISION
from tests.support.paced_server import PROSE
from tests.support.server import Server

ROUNDS = 7
WORKLOAD = WORKLOADS["chat"]
_PROPERTIES = {
    "query": {"type": "string", "description": "What to look for"},
    "limit": {"type": "integer", "minimum": 1, "maximum": 50},
    "order": {"enum": ["newest", "oldest"]},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"search_{number}",
            "description": f"Search archive number {number}",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["query"]},
        },
    }
    for number in range(20)
]
# As in most templates the tools come first, so they are cached, and their cost hides no other.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def bodies(seed: int, has_tools: bool) -> Iterator[dict[str, Any]]:
    """The two kinds have the same prompts, but for one character that keeps their caches apart."""
    pick, words = random.Random(seed), PROSE.split()
    system = [] if has_tools else [{"role": "system", "content": json.dumps(TOOLS)}]
    for job in WORKLOAD.jobs(vocab_size=32):
        start = pick.randrange(len(words) - len(job.prompt))
        question = " ".join(["AB"[has_tools], *words[start : start + len(job.prompt) // 2]])
        yield {
            "messages": [*system, {"role": "user", "content": question}],
            "tools": TOOLS * has_tools,
            "max_tokens": job.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }


async def seconds_for(server: Server, unsent: Iterator[dict[str, Any]]) -> float:
    async def client(session: aiohttp.ClientSession) -> None:
        for body in unsent:
            async with session.post("/v1/chat/completions", json=body) as response:
                stream = await response.read()
            assert b'"finish_reason":"length"' in stream, stream[-300:]

    async with aiohttp.ClientSession(server.url) as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(WORKLOAD.clients)))
    return time.perf_counter() - began


def figures(server: Server) -> Iterator[Figure]:
    lengths = [server.post("/tokenize", **next(bodies(0, each)))["count"] for each in (False, True)]
    assert lengths[0] == lengths[1], lengths
    server.post("/v1/chat/completions", **next(bodies(-1, True)) | {"stream": False})
    ratios = []
    for seed in range(ROUNDS):
        order = (False, True) if seed % 2 else (True, False)
        seconds = {each: asyncio.run(seconds_for(server, bodies(seed, each))) for each in order}
        ratios.append(seconds[False] / seconds[True])
    yield Figure("With 20 tools, median", median(ratios), "{:.2f}", at_least=0.95)
    yield Figure("  worst round", min(ratios), "{:.2f}")
    yield Figure("  best round", max(ratios), "{:.2f}")


def main() -> None:
    flags = {"max_total_tokens": 4096, "max_batch_total_tokens": 32_768}
    with Server(REAL_MODEL, revision=REAL_REVISION, chat_template=TEMPLATE, **flags) as server:
        report("Tools: speed of `chat`, against the same prompts without tools", figures(server))


if __name__ == "__main__":
    main()
