"""Shows a run's progress: as a bar on a terminal, otherwise as log lines that grow sparser."""

import asyncio
import logging
import time
from collections.abc import Iterable
from typing import NoReturn

from plimsoll_launcher.batch.tally import Tally
from plimsoll_launcher.progress.display import ProgressDisplay, with_bar

log = logging.getLogger(__name__)

_FIRST_INTERVAL, _LONGEST_INTERVAL = 10.0, 300.0
_TURN_SECONDS = 0.05


class BatchDisplay(ProgressDisplay):
    """While a private server starts, it shows that server's progress."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally
        self._reading: tuple[str, float] | None = None
        self._has_status_line = False

    def status_text(self, width: int) -> str:
        self._has_status_line = True
        return super().status_text(width) or self._text(width)

    async def follow(self, title: str, positions: Iterable[int], size: int) -> None:
        """Run a pass over a file to its end, giving the event loop turns to handle signals."""
        last_turn = time.monotonic()
        for position in positions:
            if time.monotonic() - last_turn > _TURN_SECONDS:
                self._reading = title, min(1, position / size)
                await asyncio.sleep(0)
                last_turn = time.monotonic()
        self._reading = None

    async def log_progress(self) -> NoReturn:
        interval = _FIRST_INTERVAL
        while True:
            await asyncio.sleep(interval)
            if not self._has_status_line and (text := self._text(width=0)):
                fields = {name: getattr(self._tally, name) for name in ("done", "failed", "total")}
                log.info(text, extra={"fields": fields})
                interval = min(1.5 * interval, _LONGEST_INTERVAL)

    def _text(self, width: int) -> str:
        tally = self._tally
        if reading := self._reading:
            return with_bar(reading[0], reading[1], f"{reading[1]:.0%}", width)
        if tally.began is None or tally.ended is not None:
            return ""
        return with_bar("Results", tally.done / tally.total, tally.progress(), width)
