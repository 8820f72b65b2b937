"""Has every rank get some plans after their successors, and no two ranks get the same ones late."""

import asyncio
import contextlib
import random
import sys


def patch_router():
    from plimsoll_router.engine import shards

    seeds = iter(range(1000))

    async def drain(outbox):
        generator = random.Random(next(seeds))
        while True:
            plan = await outbox.get()
            if hasattr(plan, "spans") and generator.random() < 0.3:
                # Its successor may go out on the other stream, or not be planned until it is done.
                with contextlib.suppress(TimeoutError):
                    successor = await asyncio.wait_for(outbox.get(), 0.3)
                    print(f"plan {plan.number} is overtaken", file=sys.stderr, flush=True)
                    yield successor
            yield plan

    shards._drain = drain
