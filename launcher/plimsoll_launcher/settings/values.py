"""The types of settings' values, each with the parser for its text."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from plimsoll_proto.sizes import parse_size


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _memory(value: Any) -> Any:
    """Refuse a small number with no unit: vLLM's --swap-space reads it as GiB, not as bytes."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+", value) and 0 < float(value) < 4096:
        raise ValueError(f"needs a unit, as in {value}GiB")
    return _size(value)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _comma_separated(value: str | list[str]) -> list[str]:
    items = (value if isinstance(value, str) else ",".join(value)).split(",")
    return [item.strip().rstrip("/") for item in items if item.strip()]


def _origins(value: str | list[str]) -> list[str]:
    """Browsers send origins in lower case."""
    return [origin.lower() for origin in _comma_separated(value)]


def _batch_sizes(value: str) -> tuple[int, ...]:
    sizes = _comma_separated(value.strip("[]"))
    if not all(size.isdecimal() for size in sizes):
        raise ValueError("it must be batch sizes separated by commas, as in 1,2,4,8, or 0 for none")
    return tuple(sorted(set(map(int, sizes)) - {0}))


Lower = BeforeValidator(_lower)
Bytes = Annotated[int, BeforeValidator(_size)]
Memory = Annotated[int, BeforeValidator(_memory)]
Origins = Annotated[list[str], BeforeValidator(_origins)]
BatchSizes = Annotated[tuple[int, ...], BeforeValidator(_batch_sizes)]
Port = Annotated[int, Field(ge=0, le=65535)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
NonNegative = Annotated[int, Field(ge=0, lt=2**31)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Timeout = Annotated[float, Field(ge=2, le=86_400)]
ContextLength = Annotated[int, Field(ge=2)]
