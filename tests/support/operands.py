"""Random weights and activations for testing a back end against the reference."""

import math

import torch

from plimsoll_shard.kernels.backend import Expert, Routing
from plimsoll_shard.kernels.reference import ReferenceBackend
from plimsoll_shard.weights.matrix import Matrix, Quantization

CPU = torch.device("cpu")
EXACT = ReferenceBackend(torch.float32, CPU)


def random_matrix(backend, rows, columns, has_bias=False):
    """Its values are exact in the back end's format, so that only the arithmetic can differ."""
    weight = (torch.randn(rows, columns) / math.sqrt(columns)).to(backend.dtype)
    bias = torch.randn(rows) if has_bias else None
    return Matrix(rows, columns, lambda start, stop: weight[start:stop], bias)


def random_codes(rows, bits, groups, has_bias=False):
    shape = rows, int(groups.max()) + 1
    codes = torch.randint(2**bits, (rows, len(groups)), dtype=torch.uint8)
    scales = torch.randn(shape) / 2**bits / math.sqrt(len(groups))
    zeros = torch.randint(2**bits + 1, shape).float()
    zeros[::3, 0], zeros[1::3, 0] = 0, 2**bits
    how = Quantization(bits, groups, lambda start, stop: (scales[start:stop], zeros[start:stop]))
    bias = torch.randn(rows) if has_bias else None
    return Matrix(rows, len(groups), lambda start, stop: codes[start:stop], bias, how)


def shuffled(groups):
    return groups[torch.randperm(len(groups))]


GROUPINGS = {
    "one": lambda depth: torch.zeros(depth, dtype=torch.long),
    "of 64": lambda depth: torch.arange(depth) // 64,
    "cut inside a group": lambda depth: (torch.arange(depth) + 123) // 128,
    "activation order": lambda depth: shuffled(torch.arange(depth) // 21),
}


def random_weights(backend, bits, depth, *outputs):
    """Matrices that can make one product, in activation order if `bits` is not 0."""
    groups = GROUPINGS["activation order"](depth)
    return [
        random_codes(rows, bits, groups) if bits else random_matrix(backend, rows, depth)
        for rows in outputs
    ]


def random_activations(backend, rows, width):
    return backend.rms_norm(torch.ones(width), 1e-6)(torch.randn(rows, width))


def assert_close(actual, expected, rounding=torch.float32):
    tolerance = max(2e-5, torch.finfo(rounding).eps)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def random_mixture(backend, bits, width, inner, count, per_row, normalises=True):
    experts = [
        Expert(
            *random_weights(backend, bits, width, inner, inner),
            *random_weights(backend, bits, inner, width),
        )
        for _ in range(count)
    ]
    return Routing(*random_weights(backend, bits, width, count), per_row, normalises), experts
