"""The scheduler. It has no I/O and no clock: events go in, and step plans come out.

`scheduler.py` is the entry point. It takes sequences from `queue.py` into `batch.py` when
`admission.py` and `headroom.py` allow it, and `prefill.py` divides the token budget among their
prompts. Callers share all of these by `flow.py`.
`cache/` allocates their KV cache blocks. `speculation/` adds drafts to their decodes.
"""
