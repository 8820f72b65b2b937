"""The block pool, a manager for each kind of cache, and the coordinator that joins them."""
