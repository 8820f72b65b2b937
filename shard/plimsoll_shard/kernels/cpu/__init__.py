"""The tuned operations for CPUs. Each passes its tensors to a C++ kernel in `shard/csrc`."""
