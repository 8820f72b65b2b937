"""The back end for NVIDIA GPUs: Triton kernels, and cuBLAS through torch.

Triton compiles a kernel again for each new kind of argument (a 1, a multiple of 16, an aligned
address), so whatever changes from step to step is listed in `do_not_specialize`.
"""
