"""What the scheduler's policies gain, in simulated time, which is the same on any machine."""

from collections.abc import Iterator

from benchmarks.report import Figure, report
from tests.support.simulated_time import (
    DEVICES,
    editing_requests,
    serve_backlog,
    speedup_from_drafts,
    with_and_without_prompt_budget,
)

SEEDS = range(5)


def admission(seed: int) -> Iterator[Figure]:
    for name, is_exact, speedup, recomputed in ("Exact", True, 1.2, 0), ("Loose", False, 2.5, 0.02):
        projected = serve_backlog(seed, is_exact)
        reserved = serve_backlog(seed, is_exact, reserves_in_full=True).tokens_a_second
        yield Figure(f"{name} limits: tokens a second", projected.tokens_a_second, "{:,.0f}")
        yield Figure("  if prompt + limit were reserved", reserved, "{:,.0f}")
        yield Figure("  speedup", projected.tokens_a_second / reserved, "{:.2f}", at_least=speedup)
        yield Figure("  recomputed", projected.recomputed_share, "{:.2%}", at_most=recomputed)
    tripled = serve_backlog(seed, has_exact_limits=False, later_growth=3)
    yield Figure("Outputs triple midway: tokens a second", tripled.tokens_a_second, "{:,.0f}")
    yield Figure("  recomputed", tripled.recomputed_share, "{:.2%}", at_most=0.02)


def prompt_budget() -> Iterator[Figure]:
    for name, device in DEVICES.items():
        for workload in "chat", "long", "prefix":
            shared, greedy = with_and_without_prompt_budget(device, workload)
            most = (0.7 if (name, workload) == ("cpu", "chat") else 1.001) * greedy.p99_gap
            label = f"{name}, {workload}: gap between tokens, 99th percentile"
            yield Figure(label, shared.p99_gap, "{:.0f} ms", at_most=most)
            yield Figure("  if prompts filled every step", greedy.p99_gap, "{:.0f} ms")
            yield Figure(
                "  total time, relative to that", shared.ms / greedy.ms, "{:.3f}", at_most=1.01
            )


def drafts() -> Iterator[Figure]:
    for name, device in DEVICES.items():
        for clients, least in (1, 2.2), (4, 1.5), (12, 1.1):
            speedup = speedup_from_drafts(device, clients, editing_requests(2 * clients))
            yield Figure(f"{name}, batch of {clients}", speedup, "{:.2f}", at_least=least)


def main() -> None:
    for seed in SEEDS:
        report(f"Scheduler: admission, seed {seed}", admission(seed))
    report("Scheduler: prompts that share a step with decodes", prompt_budget())
    report("Scheduler: speedup from drafts on edits", drafts())


if __name__ == "__main__":
    main()
