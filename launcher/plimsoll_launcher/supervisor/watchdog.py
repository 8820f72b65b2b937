"""Judging a group by its progress: whether it is stuck, and whose fault that is.

It has no I/O and no clock, and is shown the group once a beat.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from plimsoll_proto.control import BEAT_SECONDS, Pulse


@dataclass(frozen=True)
class Vitals:
    pulse: Pulse  # the last one heard
    silent_beats: int


class Watchdog:
    def __init__(self, startup_timeout: float) -> None:
        self.patience = startup_timeout
        self._flag = "--startup-timeout"
        self._places: dict[int, tuple[int, int]] = {}
        self._still_beats = 0

    def begin_serving(self, step_timeout: float) -> None:
        self.patience, self._flag, self._still_beats = step_timeout, "--step-timeout", 0

    def look(self, shards: Mapping[int, Vitals], router: Vitals, frontend: Vitals) -> str | None:
        """What is wrong, if anything."""
        places = {rank: (each.pulse.position, each.pulse.finished) for rank, each in shards.items()}
        is_pending = bool(shards) and router.pulse.is_waiting
        # The router has its own deadline for masks, which can be longer than a step.
        awaits_masks = any(each.pulse.is_waiting for each in shards.values())
        is_still = is_pending and not awaits_masks and places == self._places
        self._places, self._still_beats = places, self._still_beats + 1 if is_still else 0

        processes = {f"shard {rank}": each for rank, each in shards.items()}
        processes |= {"router": router, "frontend": frontend}
        silences = {name: each.silent_beats for name, each in processes.items()}
        limit = self.patience / BEAT_SECONDS
        if max([self._still_beats, *silences.values()]) < limit:
            return None

        time = f"{self.patience:g} s ({self._flag})"
        # A stopped process may have been anywhere since it last answered.
        quietest = max(silences, key=silences.__getitem__)
        if silences[quietest] >= limit / 2:
            seconds = silences[quietest] * BEAT_SECONDS
            return f"The {quietest} process is stuck: silent for {seconds:g} s ({self._flag})."
        last = min(places.values())
        behind = [rank for rank in sorted(places) if places[rank] == last]
        if len(behind) == 1:
            return f"The shard {behind[0]} process is stuck: no progress in {time}."
        names = ", ".join(map(str, behind))
        return (
            f"Shards {names} have made no progress in {time}, and none of them is behind the "
            "others. Look at their devices and at the network between them."
        )
