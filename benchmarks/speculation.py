"""The speed of real models with speculation, over their speed without it.

python -m benchmarks.speculation [ngrams] [questions] [single] [chat] [long] [prefix] [--rounds N]

`ngrams` is `--speculate 8` on a small model. The others are a larger model with that one as its
draft: on chat questions, and on the workloads of `plimsoll bench`, whose prompts are random tokens.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from benchmarks.report import Figure, report
from plimsoll_launcher.bench.measure import measure
from plimsoll_launcher.bench.target import Target
from plimsoll_launcher.bench.workloads import WORKLOADS, Workload
from tests.support.checkpoints import REAL_MODEL, REAL_REVISION
from tests.support.questions import CHAT, NOVEL, REPEATING, continue_answer
from tests.support.server import Server

LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LARGER_REVISION = "31b70e2e869a7173562077fd711b654946d38674"
PARTS = "ngrams", "questions", *WORKLOADS
COUNTERS = {
    "tokens drafted": "plimsoll_drafted_tokens_total",
    "tokens accepted": "plimsoll_accepted_tokens_total",
    "tokens prefilled in the draft model": "plimsoll_draft_prefill_tokens_total",
}

# Sends requests to a server, and returns the seconds that they took.
Job = Callable[[Server], float]


def timed(send: Callable[..., object], *arguments: object) -> Job:
    def run(server: Server) -> float:
        began = time.perf_counter()
        send(server, *arguments)
        return time.perf_counter() - began

    return run


def ask(server: Server, question: str, temperature: float) -> None:
    messages = [{"role": "user", "content": question}]
    options = {"temperature": temperature, "seed": 0, "max_tokens": 200}
    server.post("/v1/chat/completions", messages=messages, **options)


def run_workload(workload: Workload, server: Server) -> float:
    (result,) = measure([Target.parse(server.url)], [workload], rounds=1)
    assert result.medians, result.failures
    return 1 / result.throughput(result.medians)


def speedup(
    name: str, jobs: list[Job], least: float | None, servers: tuple[Server, Server], rounds: int
) -> Iterator[Figure]:
    """The servers take turns at each job, so that a slow spell of the machine affects both."""
    drafting, ratios = servers[1], []
    before = {label: drafting.metric(counter) for label, counter in COUNTERS.items()}
    for _ in range(rounds):
        seconds = [[job(server) for server in servers] for job in jobs]
        without, with_drafts = map(sum, zip(*seconds, strict=True))
        ratios.append(without / with_drafts)
    yield Figure(f"{name}, median", median(ratios), "{:.2f}", at_least=least)
    if rounds > 1:
        yield Figure("  worst round", min(ratios), "{:.2f}")
        yield Figure("  best round", max(ratios), "{:.2f}")
    for label, counter in COUNTERS.items():
        if count := drafting.metric(counter) - before[label]:
            yield Figure(f"  {label}", count, "{:,.0f}")


def ngrams(rounds: int) -> Iterator[Figure]:
    flags = {"max_total_tokens": 1024, "max_batch_total_tokens": 4096, "no_prefix_caching": True}
    start = partial(Server, REAL_MODEL, revision=REAL_REVISION, **flags)
    with start() as plain, start(speculate=8) as drafting:
        for name, pairs, least in ("repeats its prompt", REPEATING, 1.8), ("does not", NOVEL, 0.97):
            jobs = [timed(continue_answer, *pair) for pair in pairs]
            yield from speedup(f"An output that {name}", jobs, least, (plain, drafting), rounds)


def draft_model(parts: list[str], rounds: int) -> Iterator[Figure]:
    flags = {"max_total_tokens": 2048, "max_batch_total_tokens": 8192}
    start = partial(Server, LARGER_MODEL, revision=LARGER_REVISION, **flags)
    draft = {"draft_model_id": REAL_MODEL, "draft_revision": REAL_REVISION}
    with start() as plain, start(**draft) as drafting:
        compare = partial(speedup, servers=(plain, drafting), rounds=rounds)
        for part in parts:
            if part == "questions":
                yield from compare("Questions, greedy", [timed(ask, q, 0) for q in CHAT], 1.5)
                sampled = [timed(ask, question, 0.7) for question in CHAT]
                yield from compare("Questions, at temperature 0.7", sampled, 0.97)
            else:
                yield from compare(f"`{part}`", [partial(run_workload, WORKLOADS[part])], 0.97)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--rounds", type=int, help="default: 5 for ngrams, and otherwise 1")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}")
    if "ngrams" in options.parts:
        report("N-grams: speedup, prompt included", ngrams(options.rounds or 5))
    if parts := [part for part in options.parts if part != "ngrams"]:
        report("A draft model: speedup, prompt included", draft_model(parts, options.rounds or 1))


if __name__ == "__main__":
    main()
