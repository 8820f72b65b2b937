"""What the front end and the router cost, against an idle shard whose steps take 5 ms."""

import ctypes
import gc
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import transformers

from benchmarks.report import Figure, report
from tests.support.paced_server import (
    REQUESTS,
    STREAMS,
    PacedServer,
    events_and_times,
    overload,
    paced_server,
    read_streams,
    streaming_bodies,
)
from tests.support.probes import probing
from tests.support.server import Server, greedy

SCRAPE_INTERVAL = 0.05


def processor_clock(server: Server, module: str) -> Callable[[], float]:
    """Reads a process's processor time in seconds. psutil's counts in ticks of 10 ms."""
    (process,) = server.children(f"plimsoll_router.{module}")
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return lambda: time.clock_gettime(clock.value)


def streams(paced: PacedServer) -> Iterator[Figure]:
    bodies = streaming_bodies()
    clocks = [processor_clock(paced.server, module) for module in ("engine", "frontend")]
    before = [clock() for clock in clocks]
    reads = read_streams(paced.server, bodies)
    spent = [clock() - start for clock, start in zip(clocks, before, strict=True)]
    if paced.server.metric("plimsoll_parkings_total"):
        raise RuntimeError("A stream was preempted, so its tokens cannot be matched with steps.")

    each_stream = []
    for body, own_reads in zip(bodies, reads, strict=True):
        arrivals = events_and_times(own_reads)[1][:-1]  # the last event has only the usage
        own_steps = paced.first_steps[body["seed"]] + np.arange(body["max_tokens"])
        each_stream.append(arrivals - paced.steps[own_steps, 1])
    delays = 1000 * np.concatenate(each_stream)
    # Only the steps from when the batch has filled until it starts to empty.
    full = slice(paced.first_steps[STREAMS - 1], paced.first_steps[REQUESTS - 1])
    began, ended, tokens = paced.steps[full].T
    seconds = ended[-1] - began[0]

    yield Figure("The shard is busy", (ended - began).sum() / seconds, "{:.1%}", at_least=0.95)
    yield Figure("Tokens a step", tokens.mean(), "{:.0f}")
    yield Figure("Tokens a second", tokens.sum() / seconds, "{:,.0f}")
    yield Figure("From a step's end to the client, median", np.median(delays), "{:.1f} ms")
    yield Figure("99th percentile", np.percentile(delays, 99), "{:.1f} ms", at_most=50)
    yield Figure("Tokens in each read by the client", len(delays) / sum(map(len, reads)), "{:.1f}")
    router, frontend = (1e6 * seconds / len(delays) for seconds in spent)
    yield Figure("The router's processor time a token", router, "{:.1f} µs", at_most=8)
    # One core has 5 ms for a step's 256 tokens.
    yield Figure("The front end's", frontend, "{:.1f} µs", at_most=19)


def scrapes(server: Server) -> Iterator[Figure]:
    most_ms = 0.03 * 1000 * SCRAPE_INTERVAL  # 3% of a core
    cases = {
        "A scrape after a request, which changes most histograms": ("/metrics", most_ms),
        "A scrape after another": ("/metrics", most_ms),
        "For comparison, a probe": ("/health", None),
    }
    processor_seconds = processor_clock(server, "frontend")
    costs: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(50):
        server.post("/v1/completions", **greedy("The line", 2, seed=REQUESTS))
        for name, (path, _) in cases.items():
            time.sleep(SCRAPE_INTERVAL)
            before = processor_seconds()
            server.http.get(path).raise_for_status()
            time.sleep(0.002)  # for what the front end does after it has replied
            costs[name].append(1000 * (processor_seconds() - before))
    for name, (_, target) in cases.items():
        yield Figure(name, median(costs[name]), "{:.2f} ms", at_most=target)


def probes(server: Server) -> Iterator[Figure]:
    with probing(server) as seconds:
        overload(server)
    for protocol, each in seconds.items():
        # The kubelet's default timeout.
        yield Figure(f"Over {protocol}", max(each), "{:.3f} s", at_most=1)


def main() -> None:
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder, paced_server(Path(folder)) as paced:
        gc.disable()  # a collection in this client would be taken for the server's delay
        report(f"Router: {STREAMS} streams", streams(paced))
        report("Front end: median processor time for a scrape every 50 ms", scrapes(paced.server))
        report("Front end: slowest probe under overload", probes(paced.server))


if __name__ == "__main__":
    main()
