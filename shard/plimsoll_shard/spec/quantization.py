"""Quantized formats, and which layer has which. `quant_methods/` reads them from a checkpoint."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import ceil_div

# The kernels pad each group of a permuted matrix, by about this many columns.
_GROUP_PADDING = 4


class Code(Enum):
    """How one weight is held in memory. Every format is decoded to one of these."""

    INT4 = "int4"
    INT8 = "int8"
    FP4 = "fp4"  # e2m1
    FP8 = "fp8"  # e4m3

    @property
    def bits(self) -> int:
        return 4 if self in (Code.INT4, Code.FP4) else 8

    @property
    def is_integer(self) -> bool:
        return self in (Code.INT4, Code.INT8)


@dataclass(frozen=True)
class QuantizedFormat:
    """The format of one linear layer."""

    code: Code
    group_size: int = 0  # the columns that share a scale; 0 is a whole row
    block_rows: int = 1  # the rows that share a scale in the checkpoint
    scale_bytes: int = 4  # in memory
    has_zero_points: bool = False
    # NVFP4's second level: a float32 that multiplies all of a tensor's scales.
    has_global_scale: bool = False
    # Whether a group's columns are scattered along the row, as with GPTQ's desc_act.
    is_reordered: bool = False
    # GPTQ's first layout stores each zero point less one.
    zero_offset: int = 0
    # Whether it was made for FP8 activations too (W8A8). A GPU that multiplies those uses them.
    rounds_inputs: bool = False

    def row_bytes(self, columns: range, inputs: int) -> int:
        """The memory for `columns` of one row, which has `inputs` in all."""
        size, width = self.group_size or inputs, len(columns)
        groups = ceil_div(columns.stop, size) - columns.start // size
        if self.is_reordered and width < inputs:  # a slice then has columns of every group
            groups = ceil_div(inputs, size)
            width += groups * _GROUP_PADDING
        scales = groups * (self.scale_bytes + self.has_zero_points) + 4 * self.has_global_scale
        return width * self.code.bits // 8 + scales


FP8 = QuantizedFormat(Code.FP8, rounds_inputs=True)
INT8 = QuantizedFormat(Code.INT8)
INT4 = QuantizedFormat(Code.INT4, group_size=32, scale_bytes=2)
# Small groups, since the last hidden state has large outliers and is rounded in the same groups.
QUANTIZED_HEAD = QuantizedFormat(Code.INT8, group_size=32, scale_bytes=2)
MXFP8 = QuantizedFormat(Code.FP8, group_size=32, scale_bytes=1)
MXFP4 = QuantizedFormat(Code.FP4, group_size=32, scale_bytes=1)
NVFP4 = QuantizedFormat(Code.FP4, group_size=16, scale_bytes=1, has_global_scale=True)


class Rule(NamedTuple):
    """Some layers have this format, or else floats."""

    # A pattern matches the start of a layer's full name. A name in a set matches whole parts of it
    # anywhere, as `mlp.gate` does `model.layers.0.mlp.gate`. A set may name every expert.
    layers: re.Pattern[str] | frozenset[str]
    format: QuantizedFormat | None

    def matches(self, name: str) -> bool:
        if isinstance(self.layers, re.Pattern):
            return self.layers.match(name) is not None
        parts = name.split(".")
        runs = combinations(range(len(parts) + 1), 2)
        return any(".".join(parts[start:stop]) in self.layers for start, stop in runs)


@dataclass(frozen=True)
class QuantizationConfig:
    method: str = ""  # as `quant_method` names it
    rules: tuple[Rule, ...] = ()  # the first that matches applies, and other layers hold floats
    # The checkpoint holds floats, which are rounded as they load.
    is_at_load: bool = False
    # False if the checkpoint was calibrated for another kind of KV cache, such as int8.
    kv_scales_are_for_fp8: bool = True

    @cached_property
    def formats(self) -> list[QuantizedFormat]:
        return list(dict.fromkeys(rule.format for rule in self.rules if rule.format))

    @property
    def is_reordered(self) -> bool:
        return any(each.is_reordered for each in self.formats)

    def head_format(self, dtype: str) -> QuantizedFormat | None:
        """How a CPU holds the LM head, which is a large part of a small model's bytes.

        Rounding it adds a hundredth to the divergence of 4-bit weights, a quarter to that of 8.
        """
        has_int4 = any(each.code is Code.INT4 for each in self.formats)
        return QUANTIZED_HEAD if has_int4 and dtype != "float32" else None

    def format_of(self, *names: str) -> QuantizedFormat | None:
        """`names` are those that checkpoints may give to one layer."""
        return next((rule.format for rule in self.rules if any(map(rule.matches, names))), None)


UNQUANTIZED = QuantizationConfig()


def refuse_quantized_tensors(names: Iterable[str]) -> None:
    """For a checkpoint that is expected to hold floats."""
    for name in names:
        if name.endswith(".qweight"):
            raise StartError(
                f"The checkpoint holds packed weights ({name}), but config.json does not say how "
                "they are quantized. Name their format with --quantize gptq or --quantize awq."
            )
        if name.endswith((".weight_scale", ".weight_scale_inv", ".weight_packed", ".absmax")):
            raise StartError(
                f"The checkpoint holds {name}, so its weights are quantized, but neither "
                "config.json nor hf_quant_config.json says how. Check that they are its own."
            )


def unsupported_format(finding: str) -> StartError:
    return StartError(
        f"{finding}. Plimsoll does not implement that format. Use a checkpoint that is "
        "unquantized, or in FP8, compressed-tensors, ModelOpt, MXFP4, GPTQ or AWQ."
    )
