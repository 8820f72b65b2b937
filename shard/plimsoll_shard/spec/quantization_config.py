"""Finds the quantized format of a checkpoint, or refuses one that is not implemented."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import field_validator

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import CONFIG_FILE, read_json, without_nulls
from plimsoll_shard.spec.files import indexed_tensors
from plimsoll_shard.spec.quantization import (
    QuantizedFormat,
    refuse_quantized_tensors,
    unsupported_format,
)
from plimsoll_shard.spec.schema import Count, Schema, Section, Switch, only

# Where the quantizers left their settings, before config.json had a place for them.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT_FILE = "hf_quant_config.json"
# Files that mark a format that is not implemented, each with the tool that writes it.
MARKER_FILES = {
    _MODELOPT_FILE: "NVIDIA ModelOpt",
    "quanto_qmap.json": "Quanto",
    "quant_model_description.json": "ModelSlim",
    "quantization_config.json": "a tool that config.json does not name",
}
# The same for keys of config.json or of its quantization_config.
_MARKER_KEYS = {
    "quant_algo": "NVIDIA ModelOpt",
    "quantization": "MLX",
    "quantization_bit": "the model's own code",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "config_groups": "compressed-tensors",
    "sparsity_config": "compressed-tensors",
}
# With any of these, ModelOpt has quantized some layers or the KV cache.
_MODELOPT_KEYS = "kv_cache_quant_algo", "kv_cache_scheme", "quantized_layers", "config_groups"
_QUANTIZED_DTYPE = re.compile(r"float[48]|u?int\d|fp[48]")
_TGI_NAMES = {"marlin": "gptq", "eetq": "int8"}
_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class _Sections(Schema):
    """A model that also takes images keeps its decoder's settings in one of these."""

    text_config: Section = {}
    llm_config: Section = {}
    language_config: Section = {}


class _Settings(Schema):
    quantization_config: dict[str, Any] = {}
    compression_config: dict[str, Any] = {}


class _Method(Schema):
    quant_method: Annotated[Any, only(*SIDE_FILES.values())] = None


class _Grouped(Schema):
    group_size: Count | Literal[-1]  # -1 is a whole row


class _Gptq(_Grouped):
    bits: Annotated[Count, only(4, 8)]
    pack_dtype: Annotated[Any, only("int32")] = "int32"
    is_marlin_format: Annotated[Any, only(False)] = False
    checkpoint_format: Annotated[Any, only("gptq", "gptq_v2")] = None
    format: Annotated[Any, only("gptq", "gptq_v2")] = "gptq"  # another name for the one above
    desc_act: Switch = False
    dynamic: Section = {}

    @field_validator("dynamic")
    @classmethod
    def _only_skips_layers(cls, patterns: dict[str, Any]) -> dict[str, Any]:
        """A pattern that starts with a minus leaves layers in floats, which their tensors show."""
        if not all(pattern.startswith("-:") for pattern in patterns):
            raise ValueError("but all quantized layers must be alike")
        return patterns

    def quantized(self) -> QuantizedFormat:
        zero_offset = 0 if (self.checkpoint_format or self.format) == "gptq_v2" else 1
        group_size = max(self.group_size, 0)
        return QuantizedFormat("gptq", self.bits, group_size, zero_offset, self.desc_act)


class _Awq(_Grouped):
    bits: Annotated[Count, only(4)]
    version: Annotated[Any, only("gemm")] = "gemm"
    format: Annotated[Any, only("gemm")] = "gemm"
    backend: Any = None

    @field_validator("backend")
    @classmethod
    def _is_autoawq(cls, backend: Any) -> Any:
        if backend == "llm-awq":
            raise ValueError("but Plimsoll reads only AutoAWQ's layout")
        return backend

    def quantized(self) -> QuantizedFormat:
        return QuantizedFormat("awq", self.bits, max(self.group_size, 0))


def read_format(
    folder: Path, config: Mapping[str, Any], asked: str | None
) -> QuantizedFormat | None:
    """`asked` is the value of --quantize."""
    wanted = _TGI_NAMES.get(asked or "", asked)
    nested = _Sections.read(config)
    sections = [config, nested.text_config, nested.llm_config, nested.language_config]
    settings, file = _find_settings(folder, sections)
    if "quant_method" not in settings:
        _refuse_other_formats(folder, [settings, *sections])
    if not settings:
        if wanted not in SIDE_FILES.values():
            refuse_quantized_tensors(indexed_tensors(folder))
        if wanted is None:
            return None
        if wanted == "int8":
            return QuantizedFormat("int8", bits=8)
        # The usual values. If they are wrong, the tensors' shapes will show it.
        settings = {"quant_method": wanted, "bits": 4, "group_size": 128}
    name = _Method.read(settings, file).quant_method or wanted
    if name not in SIDE_FILES.values():
        raise StartError(
            "config.json has a quantization_config without a quant_method. "
            "Name it with --quantize gptq or --quantize awq."
        )
    if wanted not in (None, name):
        raise StartError(
            f"--quantize is {asked}, but {file} says that the weights are {name}. "
            "Leave the flag out."
        )
    if name == "awq":
        return _Awq.read(settings, file).quantized()
    if "checkpoint_format" in settings:  # it wins, so the other key is not checked
        settings.pop("format", None)
    return _Gptq.read(settings, file).quantized()


def _find_settings(folder: Path, sections: list[Mapping[str, Any]]) -> tuple[dict[str, Any], str]:
    """Also return the name of the file that they are from."""
    candidates = (
        without_nulls(candidate)
        for section in map(_Settings.read, sections)
        for candidate in (section.quantization_config, section.compression_config)
        if not _is_unquantized_modelopt(candidate)
    )
    settings, file = next(filter(None, candidates), {}), CONFIG_FILE
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            # Some tools write the layout of the zero points to this file alone.
            side = without_nulls({"quant_method": method} | read_json(folder / name))
            settings, file = side | settings, file if settings else name
            break
    for key in "quant_method", "version", "format", "checkpoint_format":
        if isinstance(settings.get(key), str):
            settings[key] = settings[key].lower()
    renamed = {_AWQ_NAMES[key]: value for key, value in settings.items() if key in _AWQ_NAMES}
    return renamed | settings, file


def _refuse_other_formats(folder: Path, sections: list[Mapping[str, Any]]) -> None:
    """Not every tool writes a quant_method."""
    for name, tool in MARKER_FILES.items():
        if not (path := folder / name).exists():
            continue
        if name != _MODELOPT_FILE or not _is_unquantized_modelopt(read_json(path)):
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


def _is_unquantized_modelopt(settings: Mapping[str, Any]) -> bool:
    """ModelOpt writes its settings for a model that it has not quantized too."""
    if isinstance(nested := settings.get("quantization"), dict):
        settings = nested
    return (
        settings.get("quant_algo", "absent") is None
        and settings.get("quant_method") in (None, "modelopt")
        and not any(map(settings.get, _MODELOPT_KEYS))
    )
