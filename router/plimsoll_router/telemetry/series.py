"""Series in Prometheus' text format, quickly enough for a gateway that asks every 50 ms.

prometheus-client takes microseconds for each line, and TGI's buckets come to 2,000 lines. So it
writes each series once, with blanks for the numbers, and a scrape only fills those in.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

# 0.15 ms to 146 s. Multiplied up as TGI does, so that the labels agree to the last digit.
TGI_SECONDS = list(accumulate([1.5] * 35, float.__mul__, initial=0.0001))[1:]

# A counter whose name has no `_total`, which prometheus-client cannot write.
TGI_COUNTER = "tgi_counter"

Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class _Only(Collector):
    metric: Metric

    def collect(self) -> Iterator[Metric]:
        yield self.metric


def _form(
    kind: str, name: str, help_: str, lines: Iterable[tuple[str, Labels]]
) -> tuple[bytes, bytes]:
    """The heading, and a format for the lines, each of which is a suffix and its labels."""
    metric = Metric(name, help_, "unknown" if kind == TGI_COUNTER else kind)
    for suffix, labels in lines:
        metric.add_sample(name + suffix, dict(labels), math.nan)
    *heading, body = generate_latest(_Only(metric)).split(b"\n", 2)
    if kind == TGI_COUNTER:
        heading[1] = heading[1].replace(b" untyped", b" counter")
    return b"%b\n%b\n" % (*heading,), body.replace(b"%", b"%%").replace(b" NaN\n", b" %a\n")


@cache
def _plain_form(kind: str, name: str, help_: str, *lines: Labels) -> tuple[bytes, bytes]:
    return _form(kind, name, help_, [("_total" * (kind == "counter"), line) for line in lines])


def single(kind: str, name: str, help_: str, value: float, **labels: str) -> bytes:
    """A counter's name gets `_total`."""
    heading, body = _plain_form(kind, name, help_, tuple(labels.items()))
    return heading + body % value


def several(kind: str, name: str, help_: str, label: str, values: Mapping[str, float]) -> bytes:
    heading, body = _plain_form(kind, name, help_, *[((label, key),) for key in values])
    return heading + body % tuple(values.values())


class Family:
    """Series of one name, of which more can appear."""

    def __init__(self, kind: str, name: str, help_: str) -> None:
        self._description, self._suffix = (kind, name, help_), "_total" * (kind == "counter")
        self._heading, self._body = _form(*self._description, ())

    def add_line(self, **labels: str) -> None:
        self._body += _form(*self._description, [(self._suffix, tuple(labels.items()))])[1]

    def lines(self, values: Iterable[float]) -> bytes:
        return self._heading + self._body % tuple(values)


class Histogram:
    def __init__(
        self,
        name: str,
        help_: str,
        bounds: Sequence[float],
        edges: Sequence[str] = (),
        /,
        **labels: str,
    ) -> None:
        """`edges` are the bounds as labels, if they are not written in the shortest way."""
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._lines = b""  # kept until the next observation
        own = tuple(labels.items())
        edges = [*(edges or (repr(bound).removesuffix(".0") for bound in bounds)), "+Inf"]
        buckets = [("_bucket", (*own, ("le", edge))) for edge in edges]
        lines = [*buckets, ("_count", own), ("_sum", own)]
        self.heading, form = _form("histogram", name, help_, lines)
        self._form = form.replace(b" %a\n", b" %d\n", len(lines) - 1)  # which is quicker

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times
        self._lines = b""

    def lines(self) -> bytes:
        if not self._lines:
            counts = list(accumulate(self._counts))
            self._lines = self._form % (*counts, counts[-1], self._sum)
        return self._lines


def histograms(*families: Histogram | Mapping[str, Histogram]) -> Iterator[bytes]:
    """The values of a mapping differ only in their labels."""
    for family in families:
        members = [family] if isinstance(family, Histogram) else list(family.values())
        yield members[0].heading
        yield from map(Histogram.lines, members)
