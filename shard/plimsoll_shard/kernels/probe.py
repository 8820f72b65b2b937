"""Tries each kernel that a model will need on a few numbers, before any weights are loaded."""

from collections.abc import Callable

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError, describe
from plimsoll_shard.config import ShardConfig
from plimsoll_shard.kernels.backend import Backend, Batch, Expert, HeadNorms, Heads, Knobs, Routing
from plimsoll_shard.shortage import shortage_as_memory_error
from plimsoll_shard.spec.partition import partition
from plimsoll_shard.weights.matrix import Matrix, Quantization

_WIDTH = 64


@torch.inference_mode()
def probe_kernels(backend: Backend, config: ShardConfig, device_name: str) -> None:
    """A kernel that fails later, amid the large allocations, is easily taken for lack of memory."""
    for kernel, trial in _Trials(backend, config).by_kernel().items():
        try:
            with shortage_as_memory_error():
                trial().cpu()  # a GPU reports a failure only when it is waited for
        except MemoryError:
            raise
        except Exception as error:
            raise StartError(
                f"The {kernel} kernel of the {backend.name} back end does not run on "
                f"{device_name} in {config.dtype}: {' '.join(describe(error).split())}. "
                "`--kernels reference` needs no custom kernels."
            ) from error


def _ones(rows: int, bits: int = 0) -> Matrix:
    def read(start: int, stop: int) -> Tensor:
        return torch.ones(stop - start, _WIDTH, dtype=torch.uint8 if bits else torch.float32)

    def read_groups(start: int, stop: int) -> tuple[Tensor, Tensor]:
        return torch.ones(stop - start, 1), torch.zeros(stop - start, 1)

    groups = torch.zeros(_WIDTH, dtype=torch.int64)
    return Matrix(
        rows, _WIDTH, read, None, Quantization(bits, groups, read_groups) if bits else None
    )


class _Trials:
    def __init__(self, backend: Backend, config: ShardConfig) -> None:
        self._backend, self._config, self._model = backend, config, config.spec
        self._zero = torch.zeros((1, 1), dtype=torch.int32, device=backend.device)
        self._residual = torch.ones(1, _WIDTH, device=backend.device)

    def by_kernel(self) -> dict[str, Callable[[], Tensor]]:
        backend, model, square = self._backend, self._model, _ones(_WIDTH)
        trials = {"attention": self._attend, "sampling": self._sample}
        if not model.is_native:
            return trials
        trials |= {
            "embedding": lambda: backend.vocabulary(square).lookup(self._zero[0]),
            "norm": self._normed,
            "linear": lambda: self._project(square),
            "gated activation": lambda: backend.gated_linear(square, square)(self._normed()),
        }
        bits = model.quantized.bits if model.quantized else 0
        if bits:
            trials[f"{bits}-bit linear"] = lambda: self._project(_ones(_WIDTH, bits))
        if model.mixture:
            trials["experts"] = lambda: self._route(_ones(_WIDTH, bits))
        return trials

    def _normed(self) -> Tensor:
        return self._backend.rms_norm(torch.ones(_WIDTH), 1e-6)(self._residual)

    def _project(self, matrix: Matrix) -> Tensor:
        self._backend.projection(matrix).add_to(self._residual, self._normed())
        return self._normed()

    def _route(self, matrix: Matrix) -> Tensor:
        experts = self._backend.experts(Routing(_ones(2), 1, True), [Expert(*[matrix] * 3)] * 2)
        experts.add_to(self._residual, self._normed(), False)
        return self._normed()

    def _attend(self) -> Tensor:
        """With the model's own heads, which decide how much shared memory a GPU's kernel needs."""
        backend, model, size = self._backend, self._model, self._model.head_size
        own = partition(model, self._config.shard_count, self._config.rank)
        queries, kv = len(own.query_heads), len(own.kv_heads)
        heads = Heads(queries, kv, size, size**-0.5, max(model.windows), model.softcap)
        norms = HeadNorms(torch.ones(size), torch.ones(size), 1e-6) if model.head_norms else None
        attend, device = backend.attention(heads, norms), backend.device
        cache = torch.zeros(kv, 1, backend.block_elements(size), dtype=backend.dtype, device=device)
        for rows in 1, min(2, self._config.demand.step_tokens):
            spans = torch.tensor([[0, 0, rows]], dtype=torch.int32, device=device)
            positions = torch.arange(rows, dtype=torch.int32, device=device)
            batch = Batch(spans, self._zero, positions, torch.ones(rows, size, device=device))
            qkv = torch.ones(
                rows, (queries + 2 * kv) * size, dtype=backend.qkv_dtype, device=device
            )
            mixed = attend(qkv, batch, cache)
            backend.settle()
        return mixed

    def _sample(self) -> Tensor:
        knobs, out = (
            torch.tensor([Knobs(1, 2, 0.5)], device=self._backend.device),
            self._zero[0].clone(),
        )
        self._backend.sample(self._residual.clone(), knobs, self._zero.byte(), out)
        return out
