"""Speculative decoding: a step verifies several drafted tokens of a sequence at once.

`planner.py` gives drafts their tokens and pages. They come from a proposer: `ngrams.py` copies them
from earlier text, and `draft_model.py` has a small model generate them, with the lengths that
`lengths.py` finds quickest. `draft_cache.py` tracks what that model has computed.
"""
