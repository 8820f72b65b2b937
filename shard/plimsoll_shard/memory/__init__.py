"""The KV pool, and the measuring that decides its size."""
