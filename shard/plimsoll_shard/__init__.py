"""One tensor-parallel shard: weights, KV pool, forward pass and sampling. It decides nothing."""
