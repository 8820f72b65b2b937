"""What the scheduler's policies gain, in simulated time, which is the same on any machine."""

from collections.abc import Iterator

from benchmarks.report import Figure, report
from tests.support.backlogs import TRAFFIC, compare
from tests.support.baselines import AdmitWhatFits
from tests.support.simulated_time import (
    DEVICES,
    editing_requests,
    run_workload,
    speedup_from_drafts,
    with_and_without_prefill_budget,
)

SEEDS = range(1, 4)


def admission(name: str) -> Iterator[Figure]:
    ours, what_fits, reserved = compare(TRAFFIC[name], SEEDS)
    better = max(what_fits.tokens_a_second, reserved.tokens_a_second)
    most = TRAFFIC[name].max_recomputed_share
    yield Figure("Tokens a second", ours.tokens_a_second, "{:,.0f}")
    yield Figure("  admitting what fits", what_fits.tokens_a_second, "{:,.0f}")
    yield Figure("  reserving prompt + limit", reserved.tokens_a_second, "{:,.0f}")
    yield Figure("  relative to the better", ours.tokens_a_second / better, "{:.3f}", at_least=0.95)
    yield Figure("Recomputed", ours.recomputed_share, "{:.1%}", at_most=most)
    yield Figure("  admitting what fits", what_fits.recomputed_share, "{:.1%}")
    yield Figure("In use while requests wait", ours.use_while_waiting, "{:.0%}", at_least=0.8)


def prefill() -> Iterator[Figure]:
    for name, device in DEVICES.items():
        for workload in "chat", "long", "prefix":
            ours, greedy = with_and_without_prefill_budget(device, workload)
            in_order = run_workload(device, workload, AdmitWhatFits).mean_time_to_first_token
            most = (0.7 if (name, workload) == ("cpu", "chat") else 1.001) * greedy.p99_gap
            label = f"{name}, {workload}: gap between tokens, 99th percentile"
            yield Figure(label, ours.p99_gap, "{:.0f} ms", at_most=most)
            yield Figure("  if prompts filled every step", greedy.p99_gap, "{:.0f} ms")
            yield Figure(
                "  total time, relative to that", ours.ms / greedy.ms, "{:.3f}", at_most=1.01
            )
            first_token = ours.mean_time_to_first_token
            yield Figure(
                "  mean time to first token", first_token, "{:.0f} ms", at_most=1.02 * in_order
            )
            yield Figure("  if no prompt passed another", in_order, "{:.0f} ms")


def drafts() -> Iterator[Figure]:
    for name, device in DEVICES.items():
        for clients, least in (1, 2.2), (4, 1.5), (12, 1.1):
            speedup = speedup_from_drafts(device, clients, editing_requests(2 * clients))
            yield Figure(f"{name}, batch of {clients}", speedup, "{:.2f}", at_least=least)


def main() -> None:
    for name in TRAFFIC:
        report(f"Scheduler: a backlog, {name}", admission(name))
    report("Scheduler: prompts that share a step", prefill())
    report("Scheduler: speedup from drafts on edits", drafts())


if __name__ == "__main__":
    main()
