"""What each caller has used. The server's own token counters are the sums."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from plimsoll_router.telemetry.series import Family, single

log = logging.getLogger(__name__)

# Callers beyond this many share one label value.
MAX_LABELLED_CALLERS, OTHER = 256, "other"
_FAILURES = "validation", "template", "overloaded", "generation", "incomplete", "dropped"
_OUTCOMES = "success", *_FAILURES
# By the field of Usage.
_TOKEN_COUNTERS = {
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Prompt tokens found in the prefix cache",
    "generated_tokens": "Tokens generated",
}
_COUNTERS = _TOKEN_COUNTERS | {"wait_seconds": "Time for which requests that ended had waited"}
_GAUGES = {
    "requests_running": "Requests that are being computed",
    "requests_waiting": "Requests that wait for a slot, blocks, other prompts or a grammar",
}


@dataclass(slots=True)
class Usage:
    """Tokens are counted as in a response's `usage`: a prompt once, however many choices it has."""

    outcomes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_OUTCOMES, 0))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    wait_seconds: float = 0
    requests_running: int = 0
    requests_waiting: int = 0


class CallerMetrics:
    def __init__(self) -> None:
        self._usage: dict[str, Usage] = {}
        self._outcomes = Family("counter", "plimsoll_caller_requests", "Requests that have ended")
        self._families = {
            name: Family(kind, f"plimsoll_caller_{name}", help_)
            for kind, helps in (("counter", _COUNTERS), ("gauge", _GAUGES))
            for name, help_ in helps.items()
        }

    def add(self, callers: Iterable[str]) -> None:
        """Export these at zero, because `rate` misses the value with which a series begins."""
        for caller in callers:
            self.usage_of(caller)

    def usage_of(self, caller: str) -> Usage:
        if caller not in self._usage and len(self._usage) >= MAX_LABELLED_CALLERS:
            if OTHER not in self._usage:
                log.warning(f"Callers after the first {len(self._usage)} are {OTHER!r} in metrics.")
            caller = OTHER
        if caller not in self._usage:
            self._usage[caller] = Usage()
            for outcome in _OUTCOMES:
                self._outcomes.add_line(caller=caller, outcome=outcome)
            for family in self._families.values():
                family.add_line(caller=caller)
        return self._usage[caller]

    def total(self, field_name: str) -> int:
        return sum(getattr(each, field_name) for each in self._usage.values())

    def total_outcomes(self) -> dict[str, int]:
        usages = self._usage.values()
        return {outcome: sum(each.outcomes[outcome] for each in usages) for outcome in _OUTCOMES}

    def series(self) -> Iterator[bytes]:
        usages = self._usage.values()
        yield self._outcomes.lines(count for each in usages for count in each.outcomes.values())
        for name, family in self._families.items():
            yield family.lines(getattr(each, name) for each in usages)
        for name, help_ in _TOKEN_COUNTERS.items():
            yield single("counter", f"plimsoll_{name}", help_, self.total(name))
