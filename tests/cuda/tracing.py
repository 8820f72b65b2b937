"""Records what a process asks of a GPU, on tensors that hold no data (torch's `meta` device).

A variant stands for one compiled kernel, which CUDA loads at its first launch. Triton names its
own. cuBLAS publishes no rule, so every shape, stride and alignment is a variant. For torch's
kernels, `_torch_variant` has what their host code in aten/src/ATen/native/cuda branches on.
"""

from bisect import bisect_left
from collections import Counter
from math import gcd

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ATTENTION = "scaled_dot_product_attention"
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm_v2"}
_NO_KERNEL = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh"}
_COPIES = {"copy_", "_to_copy", "clone"}
_FILLS = {"fill_", "zero_", "zeros", "new_zeros", "masked_fill_", "gt_", "clamp_"}
# The host has to wait for these, to learn a value or the size of a result.
_READS = {"_local_scalar_dense", "equal"}
# Where top-k changes its selection kernel with the rows, and its sorting kernel with k.
_TOP_K_ROWS = 1, 20, 40, 80
_TOP_K_SIZES = 1, 32, 128, 256, 512, 1024, 2048, 4096
# index_select and index_add have a kernel for this many indexes or fewer.
_SMALL_INDEX = 16


class Tracer(TorchDispatchMode):
    def __init__(self, scalar):
        """The host reads every scalar on the device as `scalar`, and every tensor as ones."""
        super().__init__()
        self.scalar, self.device = scalar, torch.device("meta")
        self.variants, self.counts = set(), Counter()

    def note_triton(self, fn, key, **_):
        """As Triton's `jit_cache_hook`."""
        self._launch(fn.name, key)
        return True  # so Triton neither compiles nor launches it

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, name = options or {}, operation.overloadpacket.__name__
        if _is_composite(operation) and name != _ATTENTION:
            with self:
                return operation.decompose(*arguments, **options)
        inputs = _tensors(arguments, options)
        if name in _READS and inputs[0].is_meta:
            self.counts["synchronisations"] += 1
            return self.scalar
        if name in ("copy_", "_to_copy"):
            source = arguments[name == "copy_"]
            device = arguments[0].device if name == "copy_" else options.get("device")
            if device and device != source.device:
                return self._transfer(operation, arguments, options, source)
        result = operation(*arguments, **options)
        outputs = _tensors(result)
        is_work = not operation.is_view and name not in _NO_KERNEL
        if is_work and outputs and outputs[0].device == self.device and outputs[0].numel():
            # torch copies indexes that are on the host, and waits for that.
            on_host = [x for x in inputs if x.device != self.device]
            self.counts["synchronisations"] += sum(x.ndim > 0 for x in on_host)
            tensors = [x for x in inputs if x.device == self.device] + outputs
            if name in _COPIES and _is_flat(tensors) and len({x.dtype for x in tensors}) == 1:
                self.counts["copies"] += 1
            else:
                self._launch(str(operation), _torch_variant(operation, name, arguments, tensors))
        return result

    def _transfer(self, operation, arguments, options, source):
        self.counts["copies"] += 1
        self.counts["synchronisations"] += not (any(arguments[2:]) or options.get("non_blocking"))
        if not source.is_meta:
            return operation(*arguments, **options)
        if len(arguments) > 1:
            return arguments[0].fill_(1)
        return torch.ones(source.shape, dtype=options.get("dtype") or source.dtype)

    def _launch(self, name, variant):
        self.counts["launches"] += 1
        self.variants.add((name, variant))


def _torch_variant(operation, name, arguments, tensors):
    dtypes = tuple(x.dtype for x in tensors)
    if name in _MATMULS:
        return dtypes, tuple((*x.shape, _strides(x), x.data_ptr() % 16) for x in tensors)
    if torch.Tag.pointwise in operation.tags or name in _COPIES | _FILLS:
        widest = min(8, 16 // tensors[-1].itemsize)
        vector = gcd(widest, *(x.storage_offset() for x in tensors))
        return dtypes, vector if _is_flat(tensors) else "strided"
    layouts = tuple(x.is_contiguous() for x in tensors)
    if name == _ATTENTION:  # it splits the keys by their number, and may skip bounds checks
        keys = arguments[1].shape[-2]
        return dtypes, (keys - 1).bit_length(), keys % 128 == 0
    if name == "topk":
        rows, k = tensors[-1].shape
        return dtypes, layouts, bisect_left(_TOP_K_ROWS, rows), bisect_left(_TOP_K_SIZES, k)
    if name in ("index_select", "index_add_"):
        return dtypes, layouts, tensors[0].ndim, len(arguments[2]) <= _SMALL_INDEX
    if name == "index":  # whole rows of a multiple of 16 bytes have a kernel of their own
        result = tensors[-1]
        return dtypes, layouts, len(_strides(result)) == 2 and result[0].nbytes % 16 == 0
    return dtypes, layouts


def _is_composite(operation):
    """It has no kernel, and calls other operations. Inference mode leaves those to the mode."""
    return operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _tensors(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, torch.Tensor)]


def _strides(tensor):
    return tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _is_flat(tensors):
    return all(x.is_contiguous() and x.numel() == tensors[-1].numel() for x in tensors)
