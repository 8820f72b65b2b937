"""What the tuned operations of one shard share: the C++ library, the packer and scratch memory."""

import torch

from plimsoll_shard.kernels.cpu import _kernels
from plimsoll_shard.kernels.cpu.arguments import dtype_name
from plimsoll_shard.kernels.cpu.packing import Packed, Packer
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.spec.cache import BLOCK_TOKENS, CONVOLUTION_CHANNELS, HEAD_ALIGNMENT
from plimsoll_shard.weights.matrix import Matrix

_LAYOUT = _kernels.BLOCK_TOKENS, _kernels.HEAD_ALIGNMENT, _kernels.CONVOLUTION_CHANNELS
if _LAYOUT != (BLOCK_TOKENS, HEAD_ALIGNMENT, CONVOLUTION_CHANNELS):
    raise ImportError("they were built from other sources")


class Runtime(Kernels):
    # A matmul with bfloat16 weights reads two inputs at a time.
    row_multiple = 2
    takes_quantized_embedding = True

    def __init__(self, dtype: torch.dtype, instruction_set: str, max_rows: int) -> None:
        super().__init__(dtype, torch.device("cpu"), max_rows)
        self.name = f"cpu ({instruction_set})"
        stored = _kernels.Format[dtype_name(dtype)]
        self.library = _kernels.Library(instruction_set, stored)
        is_narrow = self.library.bfloat16_activations
        self.activation_dtype = torch.bfloat16 if is_narrow else torch.float32
        self.packer = Packer(dtype, self.library)
        # For the few matmuls that are float32 in any model.
        self.float32_library = _kernels.Library(instruction_set, _kernels.Format.float32)
        self.float32_packer = Packer(torch.float32, self.float32_library)
        # What a kernel needs only while it runs.
        self.scratch = torch.empty(0, dtype=torch.uint8)

    def record_into(self, program: _kernels.Program | None) -> None:
        self.library.record_into(program)
        self.float32_library.record_into(program)

    @property
    def saved_weight_bytes(self) -> int:
        return self.packer.saved_bytes

    def pack(self, *matrices: Matrix) -> Packed:
        """Pack the weights of one matmul, and reserve room for its permuted or rounded input."""
        packed = self.packer.pack(*matrices)
        self.reserve_scratch(self.max_rows * self.library.prepared_row_bytes(packed.matrix))
        return packed

    def reserve_scratch(self, size: int) -> None:
        """Operations call this as they are built, with the most that any step can need."""
        if size > len(self.scratch):
            # The old memory goes first, so that both are never held.
            self.library.use_scratch(0, 0)
            self.scratch = torch.empty(0, dtype=torch.uint8)
            self.scratch = torch.zeros(size, dtype=torch.uint8)
            self.library.use_scratch(self.scratch.data_ptr(), self.max_rows)
