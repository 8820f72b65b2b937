"""The check's findings, written as they come, so that a run that is killed leaves what it found."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from plimsoll_launcher.gpu_check.stage import Outcome, Verdict

_INDENT = 11
_QUOTED_LOG_LINES = 25


class Report:
    """Goes to the standard output and to report.txt. Stages and servers write to log.txt."""

    def __init__(self, folder: Path, all_parts: Sequence[str], is_rehearsal: bool) -> None:
        self.is_rehearsal = is_rehearsal
        self.log = folder.absolute() / "log.txt"
        self._file = folder / "report.txt"
        self._all_parts = all_parts
        self._verdicts: dict[str, list[Verdict]] = {}
        self._part = self._stage = ""
        self._stage_began, self._log_start = 0.0, 0
        folder.mkdir(parents=True, exist_ok=True)
        title = "Rehearsal without a GPU" if is_rehearsal else "GPU check"
        for file in self._file, self.log:
            _append(file, f"==== {title}, {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC")
        if is_rehearsal:
            self.write(
                "REHEARSAL: NO GPU IS CHECKED. The CPU plays one, so the figures mean nothing."
            )

    def write(self, text: str) -> None:
        _append(self._file, text)
        print(text, flush=True)

    def begin_part(self, name: str) -> None:
        self._part, self._verdicts[name] = name, []
        self.write(f"\nPart: {name}")

    def begin_stage(self, name: str) -> None:
        _append(self.log, f"---- {self._part}: {name}")
        self._stage, self._stage_began = name, time.monotonic()
        self._log_start = self.log.stat().st_size
        self.write(f"{'started':{_INDENT}}{name}")

    def note(self, text: str) -> None:
        for line in text.splitlines():
            self.write(" " * _INDENT + line)

    def end_stage(self, outcome: Outcome) -> None:
        verdict = outcome.verdict
        self._verdicts[self._part].append(verdict)
        word = "rehearsed" if self.is_rehearsal and verdict is Verdict.PASSED else verdict.value
        self.write(f"{word:{_INDENT}}{self._stage} ({time.monotonic() - self._stage_began:.0f} s)")
        self.note(outcome.reason)
        if verdict is Verdict.FAILED:
            lines = self.log.read_bytes()[self._log_start :].decode(errors="replace").splitlines()
            self.note("\n".join(f"| {line}" for line in lines[-_QUOTED_LOG_LINES:]))

    def conclude(self, was_interrupted: bool = False) -> bool:
        """Write the verdict. Return whether something was checked, and nothing failed."""
        passed = "Rehearsed" if self.is_rehearsal else "Passed"
        labels = passed, "FAILED", "Skipped", "Interrupted", "Not run"
        groups: dict[str, list[str]] = {label: [] for label in labels}
        for part in self._all_parts:
            verdicts = self._verdicts.get(part)
            if verdicts is None:
                label = "Not run"
            elif Verdict.FAILED in verdicts:
                label = "FAILED"
            elif was_interrupted and part == self._part:
                label = "Interrupted"
            else:
                label = "Skipped" if Verdict.SKIPPED in verdicts else passed
            groups[label].append(part)
        summary = [f"{label}: {', '.join(parts)}." for label, parts in groups.items() if parts]
        self.write(f"\nThe report and the log are in {self.log.parent}\n{' '.join(summary)}")
        if self.is_rehearsal:
            self.write("REHEARSAL: NO GPU WAS CHECKED.")
        return bool(groups[passed]) and not groups["FAILED"] and not was_interrupted


def _append(file: Path, text: str) -> None:
    with file.open("a", encoding="utf-8", errors="backslashreplace") as output:
        output.write(text + "\n")
