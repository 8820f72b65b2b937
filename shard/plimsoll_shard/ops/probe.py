"""Tries each of a back end's kernels on a few numbers, before any weights are loaded."""

from collections.abc import Callable
from typing import TypeVar

import torch

from plimsoll_proto.errors import StartError, describe
from plimsoll_shard.models.architecture import Architecture
from plimsoll_shard.ops.backend import Backend, Batch, Heads, Knobs
from plimsoll_shard.weights.matrix import Matrix

T = TypeVar("T")


def probe_kernels(backend: Backend, model: Architecture, device_name: str) -> None:
    """A kernel that fails later, amid the large allocations, is easily taken for lack of memory."""
    head_size = model.head_size

    def attempt(kernel: str, call: Callable[[], T]) -> T:
        try:
            return call()
        except Exception as error:
            raise StartError(
                f"The {kernel} kernel of the {backend.name} back end does not run on "
                f"{device_name} in {str(backend.dtype).removeprefix('torch.')}: {describe(error)}. "
                "`--kernels reference` needs no custom kernels."
            ) from error

    def ones(rows: int) -> Matrix:
        return Matrix(rows, head_size, lambda start, stop: torch.ones(stop - start, head_size))

    device, square = backend.device, ones(head_size)
    zero = torch.zeros((1, 1), dtype=torch.int32, device=device)
    spans = torch.tensor([[0, 0, 1]], dtype=torch.int32, device=device)
    batch = Batch(spans, zero, zero[0], torch.ones(1, head_size, device=device))
    cache = torch.zeros(1, 1, backend.block_elements(head_size), dtype=backend.dtype, device=device)

    residual = attempt("embedding", lambda: backend.vocabulary(square).lookup(zero[0]))
    normed = attempt("norm", lambda: backend.rms_norm(torch.ones(head_size), 1e-6)(residual))
    qkv = attempt("linear", lambda: backend.linear(ones(3 * head_size))(normed))
    heads = Heads(1, 1, head_size, scale=1)
    mixed = attempt("attention", lambda: backend.attention(heads)(qkv, batch, cache))
    attempt("projection", lambda: backend.projection(square).add_to(residual, mixed))
    attempt("gated activation", lambda: backend.gated_linear(square, square)(normed))
    knobs = torch.tensor([Knobs(1, 2, 0.5)], device=device)
    attempt("sampling", lambda: backend.sample(residual, knobs, zero.byte(), zero[0]))
