"""What differs between a CPU and a GPU: memory, the choice of kernels, copies and graphs."""
