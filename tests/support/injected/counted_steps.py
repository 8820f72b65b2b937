"""Logs when each request gets its first token and ends, in steps, and lets a test line them up.

The file that EXPECTED_REQUESTS names holds a number. An idle router plans three steps for the next
request, and no more until that many requests have arrived in all.
"""

import os
from pathlib import Path

HEAD_START = 3


def log(line):
    os.write(2, f"{line}\n".encode())


def patch_router():
    from plimsoll_router.engine.scheduling.scheduler import Scheduler

    plain_add, plain_plan, plain_complete = Scheduler.add, Scheduler.plan, Scheduler.complete
    arrivals, planned, expected = {}, 0, 0

    def add(self, message):
        nonlocal planned, expected
        stats = self.stats()
        if not (stats.running or stats.queued or stats.preempted):
            arrivals.clear()
            planned, expected = 0, int(Path(os.environ["EXPECTED_REQUESTS"]).read_text())
        # Counted as on a busy server, where two steps are in flight when a request arrives.
        arrivals[message.id] = len(arrivals), self.batch.step.plan.number - 2
        plain_add(self, message)
        log(f"request {len(arrivals) - 1}: queued")

    def plan(self):
        nonlocal planned
        if planned >= HEAD_START and len(arrivals) < expected:
            return None
        step = plain_plan(self)
        planned += step is not None
        return step

    def complete(self, result, seconds):
        output = plain_complete(self, result, seconds)
        for event, ids in ("first token", output.cached_tokens), ("end", output.finished):
            for id_ in arrivals.keys() & ids:
                index, arrival = arrivals[id_]
                log(f"request {index}: {event} after {result.number + 1 - arrival} steps")
        return output

    Scheduler.add, Scheduler.plan, Scheduler.complete = add, plan, complete
