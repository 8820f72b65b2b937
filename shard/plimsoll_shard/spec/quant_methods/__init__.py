"""Finds how a checkpoint is quantized, or refuses a method that is not implemented."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import CONFIG_FILE, read_json, without_nulls
from plimsoll_shard.spec.files import indexed_tensors
from plimsoll_shard.spec.quant_methods.base import ANY_LAYER, Lower, Method
from plimsoll_shard.spec.quant_methods.compressed_tensors import CompressedTensors
from plimsoll_shard.spec.quant_methods.floats import Fp8, Mxfp4
from plimsoll_shard.spec.quant_methods.gptq_awq import Awq, Gptq
from plimsoll_shard.spec.quant_methods.modelopt import ModelOpt
from plimsoll_shard.spec.quantization import (
    FP8,
    INT4,
    INT8,
    UNQUANTIZED,
    Code,
    QuantizationConfig,
    Rule,
    refuse_quantized_tensors,
    unsupported_format,
)
from plimsoll_shard.spec.schema import Schema, Section, only

_METHODS: dict[str, type[Method]] = {
    name: method
    for method in (Gptq, Awq, Fp8, CompressedTensors, ModelOpt, Mxfp4)
    for name in method.names
}
_AT_LOAD = {"int8": INT8, "eetq": INT8, "int4": INT4, "fp8": FP8}
# Where the quantizers left their settings, before config.json had a place for them.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT_FILE = "hf_quant_config.json"
# Files that mark a format that is not implemented, each with the tool that writes it.
_MARKER_FILES = {
    "quanto_qmap.json": "Quanto",
    "quant_model_description.json": "ModelSlim",
    "quantization_config.json": "a tool that config.json does not name",
}
QUANTIZATION_FILES = [*_SIDE_FILES, _MODELOPT_FILE, *_MARKER_FILES]
# The same for keys of config.json or of its quantization_config.
_MARKER_KEYS = {
    "quantization": "MLX",
    "quantization_bit": "the model's own code",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
}
_QUANTIZED_DTYPE = re.compile(r"float[48]|u?int\d|fp[48]")


class _Sections(Schema):
    """A model that also takes images keeps its decoder's settings in one of these."""

    text_config: Section = {}
    llm_config: Section = {}
    language_config: Section = {}


class _Settings(Schema):
    quantization_config: dict[str, Any] = {}
    compression_config: dict[str, Any] = {}


class _ModelOptFile(Schema):
    quantization: dict[str, Any]


class _MethodName(Schema):
    quant_method: Annotated[Any, Lower, only(*_METHODS)] = None


def read_quantization(
    folder: Path, config: Mapping[str, Any], asked: str | None
) -> QuantizationConfig:
    """`asked` is the value of --quantize."""
    nested = _Sections.read(config)
    sections = [config, nested.text_config, nested.llm_config, nested.language_config]
    settings, file = _find_settings(folder, sections)
    if "quant_method" not in settings:
        _refuse_other_formats(folder, [settings, *sections])
    if not settings and _METHODS.get(asked or "") in (Gptq, Awq):
        # The usual values. If they are wrong, the tensors' shapes will show it.
        settings = {"quant_method": asked, "bits": 4, "group_size": 128}
    if settings:
        dtypes = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
        settings["model_dtype"] = str(next(filter(None, dtypes), "float32"))
        # DeepSeek V4 has it beside `quantization_config`.
        settings.setdefault("expert_dtype", config.get("expert_dtype"))
        found = _read_method(settings, file, asked)
    else:
        found = UNQUANTIZED
    if found.formats:
        _check_flag(asked, found, file)
        return found
    refuse_quantized_tensors(indexed_tensors(folder))
    if asked is None:
        return replace(found, method="", rules=())
    if asked not in _AT_LOAD:
        raise StartError(
            f"--quantize is {asked}, but the checkpoint is not quantized. "
            "Only --quantize int8, int4 and fp8 quantize at load."
        )
    return replace(found, method=asked, rules=(Rule(ANY_LAYER, _AT_LOAD[asked]),), is_at_load=True)


def _read_method(settings: dict[str, Any], file: str, asked: str | None) -> QuantizationConfig:
    method = _METHODS.get(_MethodName.read(settings, file).quant_method or asked or "")
    if method is None or ("quant_method" not in settings and method not in (Gptq, Awq)):
        raise StartError(
            "config.json has a quantization_config without a quant_method. "
            "Name it with --quantize gptq or --quantize awq."
        )
    read = method.read(settings, file)
    name, rules = method.names[0], tuple(read.rules())
    return QuantizationConfig(name, rules, kv_scales_are_for_fp8=read.kv_scales_are_for_fp8)


def _check_flag(asked: str | None, found: QuantizationConfig, file: str) -> None:
    # TGI and vLLM take `fp8` for FP8 weights, whichever tool wrote them.
    is_fp8 = asked == "fp8" and all(each.code is Code.FP8 for each in found.formats)
    if asked and asked not in _METHODS[found.method].names and not is_fp8:
        raise StartError(
            f"--quantize is {asked}, but {file} says that the weights are {found.method}. "
            "Leave the flag out."
        )


def _find_settings(folder: Path, sections: list[Mapping[str, Any]]) -> tuple[dict[str, Any], str]:
    """Also return the name of the file that they are from."""
    candidates = (
        candidate
        for section in map(_Settings.read, sections)
        for candidate in (section.quantization_config, section.compression_config)
    )
    given = next((each for each in candidates if without_nulls(each)), {})
    if modelopt := _modelopt_settings(folder, given):
        return without_nulls(modelopt[0]) | {"quant_method": "modelopt"}, modelopt[1]
    settings = without_nulls(given)
    if settings.keys() & {"config_groups", "sparsity_config"}:
        return {"quant_method": "compressed-tensors"} | settings, CONFIG_FILE
    for name, method in _SIDE_FILES.items():
        if (folder / name).exists():
            # Some tools write the layout of the zero points to this file alone.
            side = without_nulls({"quant_method": method} | read_json(folder / name))
            return side | settings, CONFIG_FILE if settings else name
    return settings, CONFIG_FILE


def _modelopt_settings(folder: Path, given: dict[str, Any]) -> tuple[dict[str, Any], str] | None:
    """They are in config.json, or else in a file of their own. None if ModelOpt was not used."""
    method = given.get("quant_method")
    is_unclaimed = method in (None, *ModelOpt.names)
    # An export may keep the `quant_method` of the FP8 model that it was made from.
    if not (is_unclaimed or method == "fp8"):
        return None
    if given.get("quant_algo") or (is_unclaimed and "quant_algo" in given):
        return given, CONFIG_FILE
    if (path := folder / _MODELOPT_FILE).exists():
        own = _ModelOptFile.read(read_json(path), path.name).quantization
        return (own, path.name) if is_unclaimed or own.get("quant_algo") else None
    if method in ModelOpt.names:
        raise StartError(f"config.json has no quant_algo, and there is no {_MODELOPT_FILE}.")
    return None


def _refuse_other_formats(folder: Path, sections: list[Mapping[str, Any]]) -> None:
    """Not every tool writes a quant_method."""
    for name, tool in _MARKER_FILES.items():
        if (folder / name).exists():
            raise unsupported_format(f"{name} says that the weights are quantized by {tool}")
    for section in sections:
        for key, tool in _MARKER_KEYS.items():
            if section.get(key):
                raise unsupported_format(
                    f"config.json sets {key}, so the weights are quantized by {tool}"
                )
        for key in "dtype", "torch_dtype":
            if _QUANTIZED_DTYPE.search(str(section.get(key))):
                raise unsupported_format(f"config.json sets {key} to {section[key]}")
