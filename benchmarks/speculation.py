"""The speed of one stream of a real model, with `--speculate 8` and without."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.report import Figure, report
from tests.support.checkpoints import REAL_MODEL, REAL_REVISION
from tests.support.questions import NOVEL, REPEATING, continue_answer
from tests.support.server import Server

ROUNDS = 5
COUNTERS = "plimsoll_drafted_tokens_total", "plimsoll_accepted_tokens_total"
FLAGS = {"max_total_tokens": 1024, "max_batch_total_tokens": 4096, "no_prefix_caching": True}


def seconds_to_answer(server: Server, questions: list[tuple[str, str]]) -> float:
    began = time.perf_counter()
    for question, start in questions:
        continue_answer(server, question, start)
    return time.perf_counter() - began


def speedups(plain: Server, drafting: Server) -> Iterator[Figure]:
    for name, questions, least in ("repeats its prompt", REPEATING, 1.8), ("does not", NOVEL, 0.97):
        before = [drafting.metric(counter) for counter in COUNTERS]
        ratios = [
            seconds_to_answer(plain, questions) / seconds_to_answer(drafting, questions)
            for _ in range(ROUNDS)
        ]
        drafted, accepted = (drafting.metric(c) - b for c, b in zip(COUNTERS, before, strict=True))
        yield Figure(f"An output that {name}, median", median(ratios), "{:.2f}", at_least=least)
        yield Figure("  worst round", min(ratios), "{:.2f}")
        yield Figure("  best round", max(ratios), "{:.2f}")
        yield Figure("  tokens drafted", drafted, "{:,.0f}")
        yield Figure("  tokens accepted", accepted, "{:,.0f}")


def main() -> None:
    with (
        Server(REAL_MODEL, revision=REAL_REVISION, **FLAGS) as plain,
        Server(REAL_MODEL, revision=REAL_REVISION, speculate=8, **FLAGS) as drafting,
    ):
        report("Speculation: speedup, prompt included", speedups(plain, drafting))


if __name__ == "__main__":
    main()
