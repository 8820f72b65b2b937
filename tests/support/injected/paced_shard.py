"""A shard that answers every step in 5 ms, as a GPU would, and takes almost no processor time.

As on a GPU, a step is queued at once, begins when the one before has ended, and is waited for by
whoever wants its result. It recites the tokens of a text, from a place that depends on the seed,
and notes when it did so in the folder that PACED_SHARD names.
"""

import os
import time
from pathlib import Path

import numpy as np

STEP_SECONDS = 0.005
MOST = 100_000  # steps, and seeds
_STRIDE = 97


def recite(text, seeds, positions):
    return text[(seeds * _STRIDE + positions) % len(text)]


def open_notes(folder, mode="r+"):
    """Each step's start, end and tokens sampled; and the step of each seed's first token."""
    steps = np.memmap(folder / "steps", np.float64, mode, shape=(MOST, 3))
    return np.asarray(steps), np.asarray(np.memmap(folder / "firsts", np.int64, mode, shape=MOST))


def patch_shard():
    from plimsoll_proto import shard_pb2 as pb
    from plimsoll_shard.shard import Shard

    folder = Path(os.environ["PACED_SHARD"])
    text, (steps, firsts) = np.load(folder / "text.npy"), open_notes(folder)
    seeds, is_new = np.zeros(MOST, int), np.zeros(MOST, bool)

    def start(plan, *_):
        for each in plan.slot_starts:
            seeds[each.slot], is_new[each.slot] = each.seed, True
        slots, starts, lengths = np.reshape(plan.spans[:], (-1, 3))[plan.sampling_spans[:]].T
        firsts[seeds[slots[is_new[slots]]]] = plan.number
        is_new[slots] = False
        tokens = recite(text, seeds[slots], starts + lengths).tolist()
        result = pb.StepResult(number=plan.number, token_ids=tokens, seconds=STEP_SECONDS)
        began = max(time.monotonic(), steps[plan.number - 1, 1])
        ended = began + STEP_SECONDS
        steps[plan.number] = began, ended, len(tokens)

        def outcome():
            time.sleep(max(0, ended - time.monotonic()))
            return result

        return outcome

    warm_up = Shard.warm_up

    def warm_up_and_pace(shard, request):
        reply = warm_up(shard, request)
        shard.runner.start = start
        return reply

    Shard.warm_up = warm_up_and_pace
