"""Throughput against latency: a panel for each workload, and a line for each server."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from plimsoll_launcher.bench.measure import Result
from plimsoll_proto.sizes import ceil_div

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())
_MARKERS = "osD^vP"


def save_plot(results: list[Result], path: Path) -> None:
    names = list(dict.fromkeys(result.workload.name for result in results))
    servers = list(dict.fromkeys(result.server for result in results))
    columns, rows = min(len(names), 2), ceil_div(len(names), 2)
    figure = Figure(figsize=(3 + 3.5 * columns, 1.5 + 3 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw(axes, [result for result in results if result.workload.name == name], servers)
    figure.suptitle(", ".join(dict.fromkeys(result.model for result in results)), wrap=True)
    lines = figure.axes[0].lines
    figure.legend(lines, servers, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def _draw(axes: Axes, results: list[Result], servers: list[str]) -> None:
    for index, server in enumerate(servers):
        points = {
            result.workload.clients: (medians.latency_p50_ms / 1000, result.throughput(medians))
            for result in results
            if result.server == server and (medians := result.medians)
        }
        style, colour = _MARKERS[index % len(_MARKERS)] + "-", f"C{index}"
        latencies, speeds = ([point[axis] for point in points.values()] for axis in range(2))
        axes.plot(latencies, speeds, style, color=colour)
        for clients, point in points.items():
            axes.annotate(str(clients), point, (6, -11), textcoords="offset points", color=colour)
    workload = results[0].workload
    axes.set_title(f"{workload.name}, by number of clients", fontsize="medium")
    axes.set_xlabel("Seconds for a request, median")
    axes.set_ylabel(f"{workload.judged_by.capitalize()} tokens a second")
    axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
