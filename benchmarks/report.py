"""Prints measured figures beside their targets."""

from collections.abc import Iterable
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table


class Figure(NamedTuple):
    name: str
    value: float
    template: str  # for `str.format`, with the unit
    at_least: float | None = None
    at_most: float | None = None

    def target_and_verdict(self) -> tuple[str, str]:
        if self.at_least is not None:
            target, is_met = (
                f">= {self.template.format(self.at_least)}",
                self.value >= self.at_least,
            )
        elif self.at_most is not None:
            target, is_met = f"<= {self.template.format(self.at_most)}", self.value <= self.at_most
        else:
            return "", ""
        return target, "met" if is_met else "MISSED"


def report(title: str, figures: Iterable[Figure]) -> None:
    table = Table("", "Measured", "Target", "", title=title, title_justify="left", box=box.SIMPLE)
    for figure in figures:
        table.add_row(
            figure.name, figure.template.format(figure.value), *figure.target_and_verdict()
        )
    Console(width=100).print(table)
