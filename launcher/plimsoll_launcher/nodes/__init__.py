"""The launchers of one group: each runs its machine's shards, and the leader decides for all."""
