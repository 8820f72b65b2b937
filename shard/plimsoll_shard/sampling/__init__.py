"""From logits to tokens and their logprobs, in buffers of a fixed size.

Nothing here reads from the device: the host knows each row's options and length, and that decides
which operations run.
"""
