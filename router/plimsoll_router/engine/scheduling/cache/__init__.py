"""The block pool, and a manager for each kind of cache that draws on it."""
