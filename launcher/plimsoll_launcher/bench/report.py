"""Results as tables for people, and as JSON for programs."""

from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from plimsoll_launcher.bench.measure import Result
from plimsoll_launcher.bench.neighbours import NeighbourOptions, NeighbourResult
from plimsoll_launcher.bench.workloads import RequestOptions
from plimsoll_launcher.bench.worst_case import WorstCase
from plimsoll_proto.sizes import format_size


def results_as_json(results: list[Result], options: RequestOptions) -> dict[str, Any]:
    described = [
        asdict(result)
        | {"medians": result.medians and asdict(result.medians), "ratio": _ratio(result, results)}
        for result in results
    ]
    return {"options": asdict(options), "results": described}


def show_results(results: list[Result], console: Console) -> None:
    has_ratios = len({result.server for result in results}) > 1
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column("Workload\n× clients", no_wrap=True)
    table.add_column("Server", overflow="fold")
    headers = ["Tokens/s", "Spread", *has_ratios * ["Ratio"], "First token\np50, p99 ms"]
    for header in *headers, "Token gap\np50, p99 ms":
        table.add_column(header, justify="right", no_wrap=True)
    for result in results:
        workload, cells = result.workload, ["failed"]
        if (medians := result.medians) is not None:
            speed, speeds = result.throughput(medians), list(map(result.throughput, result.rounds))
            ratio = _ratio(result, results)
            cells = [
                f"{speed:,.1f} {'out' if workload.judged_by == 'output' else 'in '}",
                f"{(max(speeds) - min(speeds)) / speed:.0%}",
                *has_ratios * ["" if ratio is None else f"{ratio:.2f}"],
                f"{medians.first_token_p50_ms:,.0f} {medians.first_token_p99_ms:6,.0f}",
                f"{medians.token_gap_p50_ms:,.1f} {medians.token_gap_p99_ms:6,.1f}",
            ]
        table.add_row(*map(Text, [f"{workload.name} × {workload.clients}", result.server, *cells]))
    console.print(table)
    if has_ratios:
        console.print(Text(f"\nRatio is the throughput of {results[0].server} over that server's."))
    for result in results:
        where = f"{result.server}, {result.workload.name}, {result.workload.clients} at once"
        _show_failures({f"{where}: {why}": n for why, n in result.failures.items()}, console)


def show_worst_case(outcome: WorstCase, console: Console) -> None:
    table = Table("Requests", "Statuses", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, statuses in outcome.statuses.items():
        table.add_row(name, ", ".join(f"{count} × {status}" for status, count in statuses.items()))
    console.print(table)
    if outcome.least_headroom is None:
        console.print("\nThe server did not report its headroom.")
    else:
        sign = "-" * (outcome.least_headroom < 0)
        console.print(
            f"\nLeast headroom: {sign}{format_size(abs(outcome.least_headroom))}, "
            f"under a limit of {format_size(outcome.memory_limit)}."
        )
    _show_failures(outcome.failures, console)
    if not outcome.failures:
        console.print("[bold green]No failures.")


def neighbours_as_json(results: list[NeighbourResult], options: NeighbourOptions) -> dict[str, Any]:
    described = [
        asdict(result)
        | {"figures": result.figures and asdict(result.figures), "failures": result.failures}
        for result in results
    ]
    return {"options": asdict(options), "results": described}


def show_neighbours(results: list[NeighbourResult], console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column("Neighbour", no_wrap=True)
    table.add_column("Server", overflow="fold")
    for header in "First token\np50, max ms", "In\nsteps", "Token gap\np50, max ms":
        table.add_column(header, justify="right", no_wrap=True)
    table.add_column("Notes")
    for result in results:
        cells = ["", "", ""]
        if (figures := result.figures) is not None:
            cells[0] = f"{figures.first_token_p50_ms:,.0f} {figures.first_token_max_ms:6,.0f}"
            if figures.first_token_max_steps is not None:
                cells[1] = str(figures.first_token_max_steps)
            if figures.token_gap_p50_ms is not None:
                cells[2] = f"{figures.token_gap_p50_ms:,.0f} {figures.token_gap_max_ms:6,.0f}"
        notes = {
            "chat failed": result.chats and result.failures,
            "not measured": not result.chats,
            f"{sum(result.refused.values())} of {result.sent} refused": result.refused,
            "began busy": result.began_busy,
        }
        cells.append(", ".join(note for note, applies in notes.items() if applies))
        table.add_row(*map(Text, [result.neighbour, result.server, *cells]))
    console.print(table)
    for result in results:
        where = f"{result.server}, {result.neighbour}"
        # Causes often differ only in a number, so the commonest stands for all.
        if cause := max(result.refused, key=result.refused.__getitem__, default=None):
            console.print(Text(f"Neighbour refused: {where}: {cause}"), soft_wrap=True)
        _show_failures({f"{where}: {why}": n for why, n in result.failures.items()}, console)


def _show_failures(failures: dict[str, int], console: Console) -> None:
    for cause, count in failures.items():
        console.print(Text.assemble((f"{count} failed: ", "bold red"), cause), soft_wrap=True)


def _ratio(result: Result, results: list[Result]) -> float | None:
    """The first server's throughput on the same workload, over this one's."""
    first = next(other for other in results if other.workload == result.workload)
    if first is result or first.medians is None or result.medians is None:
        return None
    return first.throughput(first.medians) / result.throughput(result.medians)
