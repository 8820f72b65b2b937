"""RMS norms and rotary angles against their definitions."""

import pytest
import torch

from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm
from plimsoll_shard.kernels.rotary import RotaryAngles
from plimsoll_shard.layers.rotary import frequencies_of
from plimsoll_shard.spec.rope import Rope
from tests.support.operands import EXACT, assert_close, empty_activations


@pytest.mark.parametrize("width", [1, 7, 64, 577])
def test_norm(kernels, width):
    weight, x = torch.randn(width), 30 * torch.randn(40, width + 3)[:, :width]
    norm, normed = kernels.build(RmsNorm, weight, 1e-2), empty_activations(kernels, 40, width)
    expected = torch.empty(40, width)
    EXACT.build(RmsNorm, weight, 1e-2)(x, expected)
    norm(x, normed)
    assert_close(normed, expected, normed.dtype)
    norm(x, x)
    assert_close(x, expected)


@pytest.mark.parametrize("width", [1, 7, 64, 577])
def test_add_and_norm(kernels, width):
    weight, (residual, x) = torch.randn(width), torch.randn(2, 40, width + 3)[:, :, :width]
    normed, expected = empty_activations(kernels, 40, width), torch.empty(40, width)
    expected_residual = residual.clone()
    EXACT.build(AddRmsNorm, weight, 1e-2)(expected_residual, x, expected)
    kernels.build(AddRmsNorm, weight, 1e-2)(residual, x, normed)
    assert torch.equal(residual, expected_residual)
    assert_close(normed, expected, normed.dtype)


@pytest.mark.parametrize("size", [2, 20, 256])
def test_rotary_angles_are_accurate_at_any_position(kernels, size):
    positions = torch.cat((torch.arange(40), torch.randint(100_000, 10_000_000, (60,)))).int()
    frequencies = frequencies_of(Rope(size, 10_000))
    actual, expected = torch.empty(2, len(positions), size + 1)[:, :, :size]
    kernels.build(RotaryAngles, frequencies, 1.25)(positions, actual)
    EXACT.build(RotaryAngles, frequencies, 1.25)(positions, expected)
    torch.testing.assert_close(actual, expected, atol=3e-7, rtol=0)
