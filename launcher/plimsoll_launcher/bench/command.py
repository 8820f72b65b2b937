"""What `plimsoll bench` does once its flags are read: progress, reports and files."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import orjson
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from plimsoll_launcher.bench import BenchError, report
from plimsoll_launcher.bench.bad_neighbours import NEIGHBOURS, Neighbour
from plimsoll_launcher.bench.measure import Result, Watcher, measure
from plimsoll_launcher.bench.neighbours import NeighbourOptions, measure_neighbours
from plimsoll_launcher.bench.target import Target
from plimsoll_launcher.bench.workloads import WORKLOADS, RequestOptions, Workload
from plimsoll_launcher.bench.worst_case import WorstCaseOptions, send_worst_case

T = TypeVar("T")


class _ProgressBar(Watcher):
    """If stderr is not a terminal, it prints a line as each server's round begins."""

    def __init__(self, requests: int) -> None:
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
        console = Console(stderr=True, highlight=False)
        self.progress = Progress(
            *columns,
            console=console,
            refresh_per_second=1,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self.progress.add_task("", total=requests)

    def turn_begins(self, target: Target, what: str) -> None:
        description = escape(f"{target.name}: {what}")
        self.progress.update(self._task, description=description)
        if self.progress.disable:
            self.progress.console.print(description)

    def request_ended(self) -> None:
        self.progress.advance(self._task)


def choose_workloads(names: list[str], sweep: str | None) -> list[Workload]:
    workloads = _choose(names or ([] if sweep is None else ["chat"]), WORKLOADS)
    if sweep is None:
        return workloads
    counts = [count.strip() for count in sweep.split(",")]
    if not all(count.isdecimal() and int(count) for count in counts):
        raise BenchError(f"--sweep takes numbers of clients, such as 1,4,16, not {sweep!r}.")
    return [each.with_clients(count) for each in workloads for count in sorted({*map(int, counts)})]


def choose_neighbours(names: list[str]) -> list[Neighbour]:
    return _choose(names, NEIGHBOURS)


def _choose(names: list[str], known: dict[str, T]) -> list[T]:
    """All of them, if none is named."""
    names = [name for listed in names for name in listed.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise BenchError(f"--workload takes {', '.join(known)}, not {unknown[0]!r}.")
    return [known[name] for name in dict.fromkeys(names or known)]


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
        orjson.dumps(schema)  # orjson sends it later, and refuses integers beyond 64 bits
    except (OSError, ValueError, orjson.JSONEncodeError) as error:
        raise BenchError(f"Cannot read a schema from {path}: {error}") from None
    if not isinstance(schema, dict):
        raise BenchError(f"The schema in {path} must be a JSON object.")
    return schema


def run_workloads(
    targets: list[Target],
    workloads: list[Workload],
    options: RequestOptions,
    rounds: int,
    time_limit: float,
    json_file: Path | None,
    plot_file: Path | None,
) -> bool:
    """Return whether every request was served."""
    _check_writable(json_file, plot_file)
    draw = plot_file and _plotter(plot_file)
    bar = _ProgressBar(rounds * len(targets) * sum(workload.requests for workload in workloads))
    with bar.progress:
        results = measure(targets, workloads, options, rounds, time_limit, bar)
    report.show_results(results, Console(highlight=False))
    _save_json(report.results_as_json(results, options), json_file)
    if draw:
        draw(results)
    return not any(result.failures for result in results)


def run_neighbours(
    targets: list[Target],
    neighbours: list[Neighbour],
    options: NeighbourOptions,
    json_file: Path | None,
) -> bool:
    """Return whether every short chat was served in time."""
    _check_writable(json_file)
    on_turn = partial(Console(stderr=True, highlight=False).print, markup=False)
    results = measure_neighbours(targets, neighbours, options, on_turn)
    report.show_neighbours(results, Console(highlight=False))
    _save_json(report.neighbours_as_json(results, options), json_file)
    return not any(result.failures for result in results)


def run_worst_case(target: Target, options: WorstCaseOptions, json_file: Path | None) -> bool:
    """Return whether the server had no failure and stayed within its memory limit."""
    _check_writable(json_file)
    outcome = send_worst_case(target, options, Console(stderr=True).print)
    report.show_worst_case(outcome, Console(highlight=False))
    _save_json(asdict(outcome), json_file)
    return not outcome.failures


def _plotter(path: Path) -> Callable[[list[Result]], None]:
    try:
        from plimsoll_launcher.bench import plot
    except ImportError as error:
        remedy = "Install it with `pip install matplotlib`, or the extra `plot`"
        raise BenchError(f"--plot needs matplotlib ({error}). {remedy}.") from None
    if path.suffix[1:].lower() not in plot.FORMATS:
        raise BenchError(f"--plot takes a file such as plot.png or plot.svg, not {path}.")
    return partial(plot.save_plot, path=path)


def _check_writable(*paths: Path | None) -> None:
    """Fail now, and not after minutes of measuring."""
    for path in filter(None, paths):
        try:
            is_new = not path.exists()
            path.open("a").close()
            if is_new:
                path.unlink()
        except OSError as error:
            raise BenchError(f"Cannot write {path}: {error.strerror}.") from None


def _save_json(data: dict[str, Any], path: Path | None) -> None:
    if path is not None:
        path.write_text(json.dumps(data, indent=2) + "\n")
