"""Which quantized format a checkpoint is in, or is to be put in. This does not load torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.config_file import Config, read_json
from plimsoll_shard.spec.files import indexed_tensors

# Where the makers' tools left their settings, before config.json had a place for them.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# Files that mark a format that is not implemented, each with the tool that writes it.
MARKER_FILES = {
    "hf_quant_config.json": "NVIDIA ModelOpt",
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
_QUANTIZED_DTYPE = re.compile(r"float[48]|u?int\d|fp[48]")
_TGI_NAMES = {"marlin": "gptq", "eetq": "int8"}
_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


@dataclass(frozen=True)
class QuantizedFormat:
    name: str  # gptq, awq, or int8, which is made at load
    bits: int
    group_size: int = 0  # 0 is a whole row
    # GPTQ's first layout stores each zero point less one.
    zero_offset: int = 0
    # Whether a group's columns are scattered along the row.
    is_reordered: bool = False


def read_format(folder: Path, config: Config, asked: str | None) -> QuantizedFormat | None:
    """`asked` is the value of --quantize."""
    wanted = _TGI_NAMES.get(asked or "", asked)
    settings = _find_settings(folder, config)
    if "quant_method" not in settings:
        _refuse_other_formats(folder, config, settings)
    if not settings:
        if wanted not in SIDE_FILES.values():
            refuse_quantized_tensors(indexed_tensors(folder))
        if wanted is None:
            return None
        if wanted == "int8":
            return QuantizedFormat("int8", bits=8)
        # The usual values. If they are wrong, the tensors' shapes will show it.
        settings = Config({"quant_method": wanted, "bits": 4, "group_size": 128})
    settings.allow("quant_method", SIDE_FILES.values())
    if "quant_method" not in settings and wanted not in SIDE_FILES.values():
        raise StartError(
            "config.json has a quantization_config without a quant_method. "
            "Name it with --quantize gptq or --quantize awq."
        )
    name = settings.get("quant_method", wanted)
    if wanted not in (None, name):
        raise StartError(
            f"--quantize is {asked}, but {settings.file} says that the weights are {name}. "
            "Leave the flag out."
        )
    group_size = 0 if settings.get("group_size") == -1 else settings.count("group_size")
    return (_gptq if name == "gptq" else _awq)(settings, group_size)


def refuse_quantized_tensors(names: Iterable[str]) -> None:
    """For a checkpoint that is expected to hold floats."""
    for name in names:
        if name.endswith(".qweight"):
            raise StartError(
                f"The checkpoint holds packed weights ({name}), but config.json does not say how "
                "they are quantized. Name their format with --quantize gptq or --quantize awq."
            )
        if name.endswith((".weight_scale", ".weight_scale_inv", ".weight_packed", ".absmax")):
            raise _unsupported(f"The checkpoint holds {name}, so its weights are quantized")


def _refuse_other_formats(folder: Path, config: Config, settings: Config) -> None:
    """Not every tool writes a quant_method."""
    for file, tool in MARKER_FILES.items():
        if (folder / file).exists():
            raise _unsupported(f"{file} says that the weights are quantized by {tool}")
    for section in settings, *_sections(config):
        for key, tool in _MARKER_KEYS.items():
            if section.get(key):
                raise _unsupported(
                    f"config.json sets {key}, so the weights are quantized by {tool}"
                )
        for key in "dtype", "torch_dtype":
            if _QUANTIZED_DTYPE.search(str(section.get(key))):
                raise _unsupported(f"config.json sets {key} to {section[key]}")


def _unsupported(finding: str) -> StartError:
    return StartError(
        f"{finding}. Plimsoll does not implement that format: "
        "use an unquantized, GPTQ or AWQ checkpoint."
    )


def _sections(config: Config) -> list[Config]:
    """A model that also takes images keeps its decoder's settings in a section."""
    return [config, *map(config.section, ("text_config", "llm_config", "language_config"))]


def _find_settings(folder: Path, config: Config) -> Config:
    candidates = (
        section.section(key)
        for section in _sections(config)
        for key in ("quantization_config", "compression_config")
    )
    settings = next(filter(None, candidates), Config({}))
    for file, method in SIDE_FILES.items():
        if (folder / file).exists():
            # Some tools write the layout of the zero points to this file alone.
            side = {"quant_method": method} | read_json(folder / file)
            settings = Config(side | settings, settings.file if settings else file)
            break
    for key in "quant_method", "version", "format", "checkpoint_format":
        if isinstance(settings.get(key), str):
            settings[key] = settings[key].lower()
    renamed = {_AWQ_NAMES[key]: value for key, value in settings.items() if key in _AWQ_NAMES}
    return Config(renamed | settings, settings.file)


def _gptq(settings: Config, group_size: int) -> QuantizedFormat:
    settings.allow("bits", (4, 8))
    settings.allow("pack_dtype", ("int32",))
    settings.allow("is_marlin_format", (False,))
    # A pattern that starts with a minus leaves layers in floats, which their tensors show.
    if not all(pattern.startswith("-:") for pattern in settings.section("dynamic")):
        raise settings.complaint("dynamic", "but all quantized layers must be alike")
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    settings.allow(key, ("gptq", "gptq_v2"))
    zero_offset = 0 if settings.get(key) == "gptq_v2" else 1
    is_reordered = settings.switch("desc_act")
    return QuantizedFormat("gptq", settings.count("bits"), group_size, zero_offset, is_reordered)


def _awq(settings: Config, group_size: int) -> QuantizedFormat:
    settings.allow("bits", (4,))
    for key in "version", "format":
        settings.allow(key, ("gemm",))
    if settings.get("backend") == "llm-awq":
        raise settings.complaint("backend", "but Plimsoll reads only AutoAWQ's layout")
    return QuantizedFormat("awq", settings.count("bits"), group_size)
