"""Counts a run's results, for its progress and its summary."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from plimsoll_launcher.batch.responses import Usage
from plimsoll_launcher.progress.display import format_duration

log = logging.getLogger(__name__)

MOST_ERRORS_LOGGED = 5


@dataclass
class Tally:
    total: int = 0
    # Earlier runs' results are included in these two.
    succeeded: int = 0
    failed: int = 0
    # The rest are of this run alone.
    new_results: int = 0
    truncated: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    began: float | None = None  # when the first request was sent
    ended: float | None = None
    _logged_errors: int = 0

    @property
    def done(self) -> int:
        return self.succeeded + self.failed

    @property
    def seconds(self) -> float:
        return 0 if self.began is None else (self.ended or time.monotonic()) - self.began

    def add_success(self, usage: Usage) -> None:
        self.succeeded += 1
        self.new_results += 1
        self.truncated += usage.is_truncated
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        self.output_tokens += usage.output_tokens

    def add_error(self, message: str | None) -> None:
        """The first few messages are logged, so that a mistake shows before the run has ended."""
        self.failed += 1
        self.new_results += 1
        if message and self._logged_errors < MOST_ERRORS_LOGGED:
            self._logged_errors += 1
            log.warning(message)

    def progress(self) -> str:
        parts = [f"{self.done:,} of {self.total:,}"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.new_results and (seconds := self.seconds):
            left = (self.total - self.done) * seconds / self.new_results
            parts += (
                f"{self.output_tokens / seconds:,.0f} tokens/s",
                f"{format_duration(left)} left",
            )
        else:
            parts.append(f"{format_duration(self.seconds)} so far")
        return ", ".join(parts)

    def summary(self, output: Path) -> str:
        lines = [
            f"{output} has {self.done:,} of {self.total:,} results: {self.succeeded:,} succeeded, "
            f"{self.failed:,} failed."
        ]
        if earlier := self.done - self.new_results:
            lines.append(f"Kept from earlier runs: {earlier:,}.")
        if self.prompt_tokens and self.seconds:
            lines.append(
                f"This run: {self.prompt_tokens:,} prompt tokens ({self.cached_tokens:,} cached) "
                f"and {self.output_tokens:,} output tokens in {format_duration(self.seconds)}, "
                f"{self.output_tokens / self.seconds:,.1f} output tokens/s."
            )
        if self.truncated:
            lines.append(f"Outputs of this run that reached their token limit: {self.truncated:,}.")
        return "\n".join(lines)
