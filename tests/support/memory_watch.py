"""The peak memory of a server, as seen from outside it."""

import contextlib
import itertools
import threading
from collections import Counter

import psutil

SAMPLE_SECONDS = 0.05
SAMPLES_BETWEEN_FULL_READS = 20


class MemoryWatch:
    """Samples the summed PSS of a process and its descendants, from the moment it is made.

    Reading PSS walks every page, which would take a third of a core. RSS is free to read and moves
    with it, so PSS is read whenever RSS points to a new peak, and otherwise once a second.
    """

    def __init__(self, process):
        self._process, self._is_done = process, threading.Event()
        self.peak = 0
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self):
        self._is_done.set()
        self._thread.join()
        return self.peak

    def _watch(self):
        # The processes at the last reading of PSS, and how far their RSS was above it.
        measured, shared = [], 0
        for sample in itertools.count():
            if self._is_done.wait(SAMPLE_SECONDS):
                return
            try:
                processes = [self._process, *self._process.children(recursive=True)]
            except psutil.NoSuchProcess:
                return
            rss, is_due = _total_rss(processes), sample % SAMPLES_BETWEEN_FULL_READS == 0
            if is_due or processes != measured or rss - shared > self.peak:
                pss = _total(processes, lambda process: process.memory_full_info().pss)
                self.peak = max(self.peak, pss)
                # The lower RSS, or memory freed during the reading would hide the next peak.
                measured, shared = processes, min(rss, _total_rss(processes)) - pss


def _total_rss(processes):
    return _total(processes, lambda process: process.memory_info().rss)


def _total(processes, read):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += read(process)
    return total


def shared_with_other_programs(process):
    """What PSS leaves out of a server's libraries because other programs have them loaded too."""
    resident, counted = Counter(), Counter()
    for each in process, *process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            for file in each.memory_maps():
                resident[file.path] = max(resident[file.path], file.rss - file.anonymous)
                counted[file.path] += max(0, file.pss - file.anonymous)
    return sum((resident - counted).values())
