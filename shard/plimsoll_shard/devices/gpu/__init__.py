"""An NVIDIA GPU as a shard's device. Every call into `torch.cuda` that a server makes is here."""
