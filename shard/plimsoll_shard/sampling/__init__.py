"""From logits to tokens and their logprobs, in buffers of a fixed size. Only rank 0 samples.

Nothing here reads from the device: the host knows each row's sampling parameters and length, and
those decide which operations run.
"""
