"""The operations for NVIDIA GPUs: Triton kernels, and cuBLAS through torch.

Triton compiles a kernel again for each new kind of argument (a 1, a multiple of 16, an aligned
address), so whatever changes from step to step or with the pool is listed in `do_not_specialize`.
A `padded_` size is the next power of two, which `tl.arange` needs.
"""
