"""Tells real out-of-memory errors from other failures."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Only torch's allocator raises OutOfMemoryError. The driver, NCCL, Triton and cuBLAS use these
# texts.
_WORDS = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA calloc")


@contextmanager
def shortage_as_memory_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not _WORDS.search(str(error)):
            raise
        # torch goes on to advise on allocator settings, which would not help.
        raise MemoryError(". ".join(" ".join(str(error).split()).split(". ")[:2])) from None
