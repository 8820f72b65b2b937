"""The tuned back end for processors, on the C++ kernels in `csrc`."""
