"""A quantized format. `quantization_config.py` finds which one a checkpoint is in."""

from collections.abc import Iterable
from dataclasses import dataclass

from plimsoll_proto.errors import StartError


@dataclass(frozen=True)
class QuantizedFormat:
    name: str  # gptq, awq, or int8, which is made at load
    bits: int
    group_size: int = 0  # 0 is a whole row
    # GPTQ's first layout stores each zero point less one.
    zero_offset: int = 0
    # Whether a group's columns are scattered along the row.
    is_reordered: bool = False


def refuse_quantized_tensors(names: Iterable[str]) -> None:
    """For a checkpoint that is expected to hold floats."""
    for name in names:
        if name.endswith(".qweight"):
            raise StartError(
                f"The checkpoint holds packed weights ({name}), but config.json does not say how "
                "they are quantized. Name their format with --quantize gptq or --quantize awq."
            )
        if name.endswith((".weight_scale", ".weight_scale_inv", ".weight_packed", ".absmax")):
            raise unsupported_format(f"The checkpoint holds {name}, so its weights are quantized")


def unsupported_format(finding: str) -> StartError:
    return StartError(
        f"{finding}. Plimsoll does not implement that format: "
        "use an unquantized, GPTQ or AWQ checkpoint."
    )
