"""Weights in the shapes of real models, for torch's `meta` device, which holds no data."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from plimsoll_launcher.gpu_check.random_codes import LAYOUTS
from plimsoll_shard.weights.matrix import FloatMatrix, QuantizedMatrix

META = torch.device("meta")


@contextmanager
def skip_loading():
    with (
        patch.object(FloatMatrix, "pieces", return_value=[]),
        patch.object(QuantizedMatrix, "pieces", return_value=[]),
        patch.object(torch, "equal", return_value=True),  # the scales of each FP8 block
    ):
        yield


def matrix(rows, columns, layout=None, group_size=None, is_reordered=False):
    if not layout:
        return FloatMatrix(rows, columns, None)
    groups = torch.arange(columns) // (group_size or columns)
    return QuantizedMatrix(rows, LAYOUTS[layout], groups.roll(1) if is_reordered else groups, None)
