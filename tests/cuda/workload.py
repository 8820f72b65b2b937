"""Calls every operation of the cuda back end, in the shapes of real models.

The tensors hold no data. A new kernel or weight format gets its calls here.
"""

from dataclasses import replace

import torch
from plimsoll_shard.kernels.backend import Batch, Expert, HeadNorms, Heads, Routing
from plimsoll_shard.kernels.cuda.backend import CudaBackend
from plimsoll_shard.kernels.cuda.workspace import Workspace

from plimsoll_shard.weights.matrix import Matrix, Quantization

META = torch.device("meta")
STEP_ROWS = 2048
ROW_COUNTS = 1, 4, 16, 31, 200, STEP_ROWS
HEADS = [
    (Heads(32, 8, 128, 128**-0.5), False),  # Llama 3
    (Heads(9, 3, 64, 1 / 8), False),  # SmolLM2
    (Heads(28, 4, 128, 128**-0.5, window=4096), True),  # Qwen's grouping and norms
    (Heads(8, 4, 256, 1 / 16, window=4096, softcap=50), False),  # Gemma 2
    (Heads(32, 32, 80, 80**-0.5), False),  # Phi-2
]


class Unread(Matrix):
    def pieces(self, multiple=1):
        """One row is enough to decide the format of the scales."""
        yield 0, torch.zeros(1, self.columns, dtype=torch.uint8)


def matrix(rows, columns, bits=0, group_size=None, is_reordered=False):
    if not bits:
        return Unread(rows, columns, None)
    groups = torch.arange(columns) // (group_size or columns)
    scales = torch.full((1, int(groups[-1]) + 1), 0.5 if group_size else 0.1)
    groups = groups.roll(1) if is_reordered else groups
    return Unread(
        rows, columns, None, None, Quantization(bits, groups, lambda *_: (scales, scales))
    )


def launch_everything(gpu, dtype):
    backend = CudaBackend(Workspace(gpu, dtype, META, STEP_ROWS, id))

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=META)

    formats = [(0,), (4, 128, True), (4, 32), (8,)]
    norm, vocabulary = (
        backend.rms_norm(torch.ones(4096), 1e-5),
        backend.vocabulary(matrix(128256, 4096)),
    )
    gate_up = backend.gated_linear(matrix(14336, 4096), matrix(14336, 4096))
    downs = [backend.projection(matrix(4096, 14336, *each)) for each in formats]
    downs.append(backend.projection(replace(matrix(4096, 14336, 4, 128), bias=torch.ones(4096))))
    routing = Routing(matrix(8, 4096), 2, True)
    mixtures = [
        backend.experts(routing, [Expert(*[matrix(4096, 4096, *each)] * 3)] * 8)
        for each in formats[:2] + formats[3:]
    ]
    for rows in ROW_COUNTS:
        residual = vocabulary.lookup(empty(rows, dtype=torch.int32))
        for down in downs:
            down.add_to(residual, gate_up(norm(residual)))
        for mixture in mixtures:
            mixture.add_to(residual, norm(residual), False)

    tables = empty(257, 256, dtype=torch.int32)
    for heads, has_norms in HEADS:
        weight = torch.ones(heads.size)
        attend = backend.attention(heads, HeadNorms(weight, weight, 1e-6) if has_norms else None)
        cache = empty(heads.kv, 1000, backend.block_elements(heads.size), dtype=backend.dtype)
        for rows in 1, STEP_ROWS:
            spans, positions = empty(1, 3, dtype=torch.int32), empty(rows, dtype=torch.int32)
            qkv = empty(rows, (heads.queries + 2 * heads.kv) * heads.size, dtype=backend.dtype)
            attend(qkv, Batch(spans, tables, positions, empty(rows, heads.size)), cache)

    masks, out = empty(2, 16032, dtype=torch.uint8), empty(64, dtype=torch.int32)
    backend.sample(empty(64, 128256), empty(64, 7), masks, out)
