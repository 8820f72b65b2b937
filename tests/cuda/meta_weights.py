"""Weights in the shapes of real models, for torch's `meta` device, which holds no data."""

from unittest.mock import patch

import torch

from plimsoll_shard.weights.matrix import Matrix, Quantization

META = torch.device("meta")


def skip_loading():
    """Only a matrix's first row is read, which is enough to decide the format of its scales."""
    return patch.object(Matrix, "pieces", lambda matrix: [(0, matrix.read(0, 1))])


def matrix(rows, columns, bits=0, group_size=None, is_reordered=False):
    first_row = torch.zeros(1, columns, dtype=torch.uint8)
    if not bits:
        return Matrix(rows, columns, lambda *_: first_row)
    groups = torch.arange(columns) // (group_size or columns)
    scales = torch.full((1, int(groups[-1]) + 1), 0.5 if group_size else 0.1)
    groups = groups.roll(1) if is_reordered else groups
    how = Quantization(bits, groups, lambda *_: (scales, scales))
    return Matrix(rows, columns, lambda *_: first_row, None, how)
