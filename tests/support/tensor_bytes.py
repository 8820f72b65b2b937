"""Counts the memory of tensors."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class PeakTensorBytes(TorchDispatchMode):
    """Of the tensors that torch creates meanwhile. It is exact, which a process's memory is not."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        inputs = filter(torch.is_tensor, (*arguments, *(keywords or {}).values()))
        given = {each.untyped_storage().data_ptr() for each in inputs}
        if torch.is_tensor(result) and (storage := result.untyped_storage()).nbytes():
            if (address := storage.data_ptr()) not in given | self._sizes.keys():
                self._sizes[address] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, address)
            self.peak = max(self.peak, self.held)
        return result

    @property
    def held(self):
        return sum(self._sizes.values())
