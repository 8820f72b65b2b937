"""The layers that families are written in. `plimsoll_shard.layers` has one module for each."""
