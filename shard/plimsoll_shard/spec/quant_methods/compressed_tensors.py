"""compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from plimsoll_shard.spec.quant_methods.base import ANY_LAYER, Lower, Method, compile_pattern
from plimsoll_shard.spec.quantization import (
    MXFP4,
    MXFP8,
    NVFP4,
    Code,
    QuantizedFormat,
    Rule,
    unsupported_format,
)
from plimsoll_shard.spec.schema import Count, Schema, Section, Switch, only
from plimsoll_shard.spec.workspace import DTYPE_BYTES

_REGEX = "re:"
_LINEAR = "Linear"  # the class of every layer that can be quantized here
_CODES = {
    ("int", 4): Code.INT4,
    ("int", 8): Code.INT8,
    ("float", 4): Code.FP4,
    ("float", 8): Code.FP8,
}
_COMPRESSED = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


# Early versions wrote "128x128".
_Block = BeforeValidator(
    lambda value: list(map(int, value.split("x"))) if isinstance(value, str) else value
)


class _Weights(Schema):
    type: Annotated[str, Lower, only("int", "float")] = "int"
    num_bits: Annotated[Count, only(4, 8)] = 8
    strategy: Annotated[Any, Lower, only("tensor", "channel", "group", "tensor_group", "block")] = (
        None
    )
    group_size: Count | Literal[-1] = -1
    block_structure: Annotated[tuple[Count, Count], _Block] = (1, 0)
    symmetric: Switch = True
    dynamic: Annotated[Any, only(False)] = False
    actorder: Annotated[Any, Lower] = None
    scale_dtype: Any = None

    @model_validator(mode="after")
    def _floats_have_no_zero_points(self) -> "_Weights":
        if self.type == "float" and not self.symmetric:
            raise ValueError("but Plimsoll does not implement floats with zero points")
        return self

    def quantized(self, is_mx: bool, model_dtype: str) -> QuantizedFormat:
        code, group_size = _CODES[self.type, self.num_bits], max(self.group_size, 0)
        if code is Code.FP4:
            usual = NVFP4 if self.strategy == "tensor_group" else MXFP4
            return replace(usual, group_size=group_size)
        if code is Code.FP8 and (is_mx or "uint8" in str(self.scale_dtype)):
            return replace(MXFP8, group_size=group_size)
        block_rows, block_columns = self.block_structure
        return QuantizedFormat(
            code,
            group_size or block_columns,
            block_rows,
            scale_bytes=DTYPE_BYTES.get(model_dtype, 4) if group_size else 4,
            has_zero_points=not self.symmetric,
            is_reordered=group_size > 0 and self.actorder in (True, "group", "dynamic"),
        )


class _Scheme(Schema):
    targets: list[str] = [_LINEAR]
    weights: _Weights | None = None
    input_activations: Section = {}
    format: Annotated[Any, only(*_COMPRESSED, "dense")] = None


class _Sparsity(Schema):
    format: Annotated[Any, only("dense")] = "dense"  # the zeros are stored like other weights


class CompressedTensors(Method):
    names = ("compressed-tensors",)

    format: Annotated[Any, only(*_COMPRESSED, "mixed-precision", "dense")] = None
    config_groups: dict[str, _Scheme] = {}
    ignore: list[str] = []
    kv_cache_scheme: Section = {}
    sparsity_config: _Sparsity = _Sparsity()
    # Rotations of the activations, and experts that were replaced by constants.
    transform_config: Section = {}
    moe_sparsity_config: Section = {}
    # From the rest of config.json. The scales of groups are saved in it.
    model_dtype: str = ""

    def rules(self) -> Iterator[Rule]:
        for key in "transform_config", "moe_sparsity_config":
            if any(getattr(self, key).values()):
                raise unsupported_format(f"config.json has compressed-tensors' {key}")
        yield from _rules([(self.ignore, None)])
        yield from _rules([(x.targets, self._quantized(x)) for x in self.config_groups.values()])

    def _quantized(self, scheme: _Scheme) -> QuantizedFormat | None:
        if scheme.weights is None:
            return None
        stored = scheme.format or self.format
        if stored == "dense":
            raise unsupported_format(
                'config.json has the compressed-tensors format "dense", which means that the '
                "weights were calibrated but saved without save_compressed"
            )
        quantized = scheme.weights.quantized(stored == "mxfp8-quantized", self.model_dtype)
        is_w8a8 = quantized.code is Code.FP8 and _is_fp8(scheme.input_activations)
        return replace(quantized, rounds_inputs=is_w8a8 and quantized.scale_bytes > 1)

    @property
    def kv_scales_are_for_fp8(self) -> bool:
        return not self.kv_cache_scheme or _is_fp8(self.kv_cache_scheme)


def _is_fp8(scheme: Section) -> bool:
    return (str(scheme.get("type")).lower(), scheme.get("num_bits", 8)) == ("float", 8)


def _rules(schemes: list[tuple[list[str], QuantizedFormat | None]]) -> Iterator[Rule]:
    """As in the library, a name wins over a pattern, and a pattern over a class."""
    for targets, quantized in schemes:
        if names := frozenset(x for x in targets if x != _LINEAR and not x.startswith(_REGEX)):
            yield Rule(names, quantized)
    by_target = {target: quantized for targets, quantized in schemes for target in targets}
    for target in sorted(each for each in by_target if each.startswith(_REGEX)):
        yield Rule(compile_pattern(target.removeprefix(_REGEX)), by_target[target])
    if _LINEAR in by_target:
        yield Rule(ANY_LAYER, by_target[_LINEAR])
