"""Tells a broken kernel's result from one that is only rounded differently.

An element's error is relative to its own size plus that of its neighbours, since a sum that nearly
cancels keeps the error of its terms. Errors are averaged over each row and over each column. That
finds one wrong token, head or channel, but lets single elements stray, as they do where one key is
rounded the other way in an 8-bit cache.
"""

import torch
from torch import Tensor

# A result of zeros has an error of 0.4. Rounding stays under a quarter of these limits. float32
# gets no less than float16, since cuBLAS may be told to compute it in TF32.
_FINE, _COARSE = 0.01, 0.05
FP8_INPUTS_TOLERANCE = 0.125
# A column of a small step counts as having so many rows, or it would be a single element.
_MIN_ROWS = 64


class WrongResultError(Exception):
    """Its message is a clause about the kernel."""


def tolerance_for(dtype: torch.dtype, has_fp8_cache: bool) -> float:
    return _COARSE if dtype == torch.bfloat16 or has_fp8_cache else _FINE


def require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Integers and infinities, such as the logits that a filter removes, have to be equal."""
    actual, expected = (each.reshape(len(each), -1) for each in (actual, expected))
    is_rounded = expected.isfinite() & actual.isfinite() & expected.is_floating_point()
    is_wrong = ~is_rounded & (actual != expected) & ~(actual.isnan() & expected.isnan())
    if is_wrong.any():
        row, column = divmod(int(is_wrong.flatten().byte().argmax()), expected.shape[1])
        raise WrongResultError(
            f"it writes {actual[row, column].item():g} to row {row} of {len(actual)}, "
            f"where its definition writes {expected[row, column].item():g}"
        )
    error = relative_error(actual.where(is_rounded, 0), expected.where(is_rounded, 0))
    if not error <= tolerance:
        raise WrongResultError(
            f"its result for {len(actual)} row{'s' * (len(actual) > 1)} is off by {error:.1%}, "
            f"and rounding explains at most {tolerance:.0%}"
        )


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """That of the worst row or column."""
    expected = expected.float()
    squares = expected.square().mean(dim=1, keepdim=True)
    typical = squares.maximum(squares.mean()).sqrt().clamp(min=torch.finfo(torch.float32).tiny)
    errors = (actual - expected).div_(expected.abs().add_(typical)).square_()
    by_row, by_column = errors.mean(dim=1), errors.sum(dim=0) / max(len(errors), _MIN_ROWS)
    return float(by_row.max().maximum(by_column.max()).sqrt())
