"""How the ranks' tensors travel: through shared memory, or by torch.distributed."""
