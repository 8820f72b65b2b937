"""`plimsoll batch` on a real model, against the `chat` workload at each of several concurrencies.

Both send the same lengths to one server, with token ids that it has never seen.
"""

import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.report import Figure, report
from plimsoll_launcher.bench import DEFAULT_VOCAB_SIZE
from plimsoll_launcher.bench.measure import measure
from plimsoll_launcher.bench.target import Target
from plimsoll_launcher.bench.workloads import WORKLOADS, Workload
from tests.support.batches import Batch, write_lines
from tests.support.checkpoints import REAL_MODEL, REAL_REVISION
from tests.support.server import Server, greedy

REQUESTS = 96
MOST_ROUNDS = 3
# A further round begins only if it should end within this time.
SECONDS = 210


def chat_speed(server: Server, workload: Workload) -> float:
    (result,) = measure([Target.parse(server.url)], [workload], rounds=1)
    assert result.medians, result.failures
    return result.medians.output_tokens_per_second


def batch_speeds(server: Server, workload: Workload) -> tuple[float, float]:
    """From the first request to the last result, as `bench` measures, and for the whole command."""
    jobs = workload.jobs(DEFAULT_VOCAB_SIZE)
    with tempfile.TemporaryDirectory() as folder:
        source = write_lines(Path(folder, "in"), [greedy(*job) for job in jobs])
        began = time.perf_counter()
        with Batch(source, Path(folder, "out"), url=server.url) as batch:
            assert batch.status() == 0
        seconds = time.perf_counter() - began
    tokens = sum(job.output_tokens for job in jobs)
    summary = re.search(rf"and {tokens:,} output tokens in .*, (\S+) output tokens/s", batch.log)
    assert summary, batch.log
    return float(summary[1].replace(",", "")), tokens / seconds


def figures(server: Server, requests: int) -> Iterator[Figure]:
    workload = replace(WORKLOADS["chat"], requests=requests)
    client_counts = sorted({min(workload.clients, requests), max(1, requests // 2), requests})
    turns: list[int | None] = [*client_counts, None]
    speeds, whole_command = defaultdict(list), []
    began = time.monotonic()
    for rounds in range(1, MOST_ROUNDS + 1):
        for clients in turns:
            if clients:
                speed = chat_speed(server, replace(workload, clients=clients))
            else:
                speed, whole = batch_speeds(server, workload)
                whole_command.append(whole)
            speeds[clients].append(speed)
        turns.reverse()  # so that none is always first
        if (time.monotonic() - began) * (rounds + 1) / rounds > SECONDS:
            break
    medians = {clients: median(each) for clients, each in speeds.items()}
    for clients in client_counts:
        yield Figure(f"`chat` from {clients} clients", medians[clients], "{:.0f} tokens/s")
    best = max(medians[clients] for clients in client_counts)
    yield Figure("`batch`", medians[None], "{:.0f} tokens/s")
    yield Figure("  over the best `chat`", medians[None] / best, "{:.2f}", at_least=1)
    yield Figure("  the same, with the command's start", median(whole_command) / best, "{:.2f}")
    yield Figure("Rounds", rounds, "{:.0f}")


def main(requests: int = REQUESTS) -> None:
    flags = {"max_total_tokens": 2048, "max_batch_total_tokens": 512 * max(requests, 4)}
    with Server(REAL_MODEL, revision=REAL_REVISION, **flags) as server:
        report(f"Batch: {requests} requests of `chat`, medians", figures(server, requests))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
