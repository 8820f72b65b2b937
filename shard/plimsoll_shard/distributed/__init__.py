"""Collectives for tensor parallelism, through shared memory or torch.distributed."""
