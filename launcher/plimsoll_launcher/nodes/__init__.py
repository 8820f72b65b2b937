"""A node group: one launcher on each machine runs its shards, and the leader coordinates them."""
