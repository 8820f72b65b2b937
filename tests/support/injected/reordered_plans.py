"""Has every rank get some plans after their successors, and no two ranks get the same ones late."""

import asyncio
import random
import sys


def patch_router():
    from plimsoll_router import shards

    seeds = iter(range(1000))

    async def drain(outbox):
        generator = random.Random(next(seeds))
        while True:
            plan = await outbox.get()
            await asyncio.sleep(0)
            if not outbox.empty() and generator.random() < 0.5:
                print(f"plan {plan.number} is overtaken", file=sys.stderr, flush=True)
                yield outbox.get_nowait()
            elif generator.random() < 0.3:
                await asyncio.sleep(0.003)  # lets the other stream get ahead
            yield plan

    shards._drain = drain
