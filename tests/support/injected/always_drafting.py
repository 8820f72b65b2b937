"""Makes the router use its draft model in every step that can, whatever that costs.

A tiny model is no quicker than its draft, so left alone the router would seldom draft.
"""

from plimsoll_router.engine.scheduling.speculation.draft_model import DraftModelProposer


def choose_longest(self, slots, prefills, batch_size, allowance):
    return allowance if slots else 0, prefills, False


def patch_router():
    DraftModelProposer._choose = choose_longest
