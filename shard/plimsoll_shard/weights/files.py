"""Which of a folder's files hold the weights. This does not load torch."""

from collections.abc import Iterator
from pathlib import Path

from plimsoll_proto.errors import StartError
from plimsoll_shard.weights.config_file import Config, read_json

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
INDEX_FILES = [f"{name}.index.json" for name in (_SAFETENSORS, _PICKLE)]


def layouts(folder: Path, allows_pickles: bool) -> Iterator[list[str]]:
    """Sets of files that would each be all the weights, the best first.

    Some repositories hold more than one, so nothing is found by a wildcard.
    """
    for name in _SAFETENSORS, *_gptq_names(folder), *[_PICKLE] * allows_pickles:
        if (index := folder / f"{name}.index.json").exists():
            weight_map = Config(read_json(index), index.name).section("weight_map")
            yield sorted(set(map(str, weight_map.values())))
        yield [name]


def weight_files(folder: Path, allows_pickles: bool) -> list[Path]:
    absent: list[str] = []
    for names in layouts(folder, allows_pickles):
        missing = [name for name in names if not (folder / name).exists()]
        if names and not missing:
            return [folder / name for name in names]
        if len(names) > 1:
            absent += missing
    if absent:
        raise StartError(f"{folder} has no {absent[0]}, which its index names. Download it again.")
    if allows_pickles:
        raise StartError(f"{folder} has neither {_SAFETENSORS} nor {_PICKLE}, whole or sharded.")
    raise StartError(
        f"{folder} has no {_SAFETENSORS}, whole or sharded. Plimsoll loads only safetensors, "
        f"unless --allow-pickled-weights lets it read {_PICKLE}."
    )


def _gptq_names(folder: Path) -> list[str]:
    """AutoGPTQ names its file after its settings."""
    if not (path := folder / "quantize_config.json").exists():
        return []
    settings = read_json(path)
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    return [f"{settings.get('model_file_base_name') or usual}.safetensors"]
