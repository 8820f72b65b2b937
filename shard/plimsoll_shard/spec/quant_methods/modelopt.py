"""NVIDIA ModelOpt's exports, from `hf_quant_config.json` or from `config.json`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.quant_methods.base import ANY_LAYER, Method, module_rules
from plimsoll_shard.spec.quantization import FP8, MXFP4, MXFP8, NVFP4, QuantizedFormat, Rule
from plimsoll_shard.spec.schema import Count, Schema, only

_MIXED = "MIXED_PRECISION"
# By `quant_algo`. Some differ only in what they do to activations.
_FORMATS = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": replace(FP8, group_size=128, block_rows=128, rounds_inputs=False),
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}
_Upper = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)


class _Layer(Schema):
    quant_algo: Annotated[str, _Upper, only(*_FORMATS)]
    group_size: Count | None = None


class ModelOpt(Method):
    names = ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")

    # It is null in an export that quantizes only the KV cache, or nothing.
    quant_algo: Annotated[str, _Upper, only(*_FORMATS, _MIXED)] = ""
    group_size: Count | None = None
    quantized_layers: dict[str, _Layer] = {}
    # The two files have different names for these.
    exclude_modules: list[str] = []
    ignore: list[str] = []
    kv_cache_quant_algo: Any = None
    kv_cache_scheme: Any = None

    def rules(self) -> Iterator[Rule]:
        yield from module_rules([*self.exclude_modules, *self.ignore], None, _glob_to_regex)
        if self.quant_algo == _MIXED:
            if not self.quantized_layers:
                raise StartError(f"ModelOpt's config says {_MIXED}, but has no quantized_layers.")
            by_format = defaultdict[QuantizedFormat, list[str]](list)
            for name, layer in self.quantized_layers.items():
                by_format[_format(layer.quant_algo, layer.group_size)].append(name)
            for quantized, names in by_format.items():
                yield from module_rules(names, quantized, _glob_to_regex)
        elif self.quant_algo:
            yield Rule(ANY_LAYER, _format(self.quant_algo, self.group_size))

    @property
    def kv_scales_are_for_fp8(self) -> bool:
        scheme = self.kv_cache_quant_algo or self.kv_cache_scheme or "FP8"
        if isinstance(scheme, dict):
            return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        return str(scheme).upper() == "FP8"


def _format(algorithm: str, group_size: int | None) -> QuantizedFormat:
    usual = _FORMATS[algorithm]
    if not (usual.group_size and group_size):
        return usual
    block_rows = group_size if usual.block_rows > 1 else 1
    return replace(usual, group_size=group_size, block_rows=block_rows)


def _glob_to_regex(name: str) -> str:
    return ".*".join(map(re.escape, name.split("*")))
