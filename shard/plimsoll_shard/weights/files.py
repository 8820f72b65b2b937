"""Which of a folder's files hold the weights. This does not load torch."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from plimsoll_proto.errors import StartError
from plimsoll_shard.weights.config_file import Config, read_json

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
INDEX_FILES = [f"{name}.index.json" for name in (_SAFETENSORS, _PICKLE)]
# Hidden files, Mistral's own layout, a LoRA adapter, and what training leaves.
_OTHER_TENSORS = (".", "consolidated", "adapter", "optimizer", "training")
_NUMBERED = re.compile(r"(.+)-\d{5}-of-(?!0{5})(\d{5})\.safetensors")


def layouts(
    folder: Path, allows_pickles: bool, list_files: Callable[[], Iterable[str]] | None = None
) -> Iterator[list[str]]:
    """Sets of files that would each be all the weights, in transformers' order of choice.

    Some repositories hold more than one, so other names count only where the usual ones are absent.
    `list_files` is for a model that has more files than are in `folder` so far.
    """
    for name in _SAFETENSORS, *_gptq_names(folder), *[_PICKLE] * allows_pickles:
        yield [name]
        if (index := folder / f"{name}.index.json").exists():
            weight_map = Config(read_json(index), index.name).section("weight_map")
            yield sorted(set(map(str, weight_map.values())))
    if (folder / f"{_SAFETENSORS}.index.json").exists():
        return
    others = _sets_among(list_files() if list_files else (path.name for path in folder.glob("*")))
    if len(others) > 1:
        raise StartError(
            f"The model has several sets of weights ({', '.join(names[0] for names in others)}) "
            f"and none is {_SAFETENSORS}. Serve a folder that holds only one of them."
        )
    yield from others


def weight_files(folder: Path, allows_pickles: bool) -> list[Path]:
    absent: list[str] = []
    for names in layouts(folder, allows_pickles):
        missing = [name for name in names if not (folder / name).exists()]
        if names and not missing:
            return [folder / name for name in names]
        if len(names) > 1:
            absent += missing
    if absent:
        raise StartError(f"{folder} has no {absent[0]}, a part of its weights. Download it again.")
    if allows_pickles:
        raise StartError(f"{folder} has neither {_SAFETENSORS} nor {_PICKLE}, whole or sharded.")
    raise StartError(
        f"{folder} has no {_SAFETENSORS}, whole or sharded. Plimsoll loads only safetensors, "
        f"unless --allow-pickled-weights lets it read {_PICKLE}."
    )


def _sets_among(names: Iterable[str]) -> list[list[str]]:
    """Quantizers name their file freely, and TGI converts pickles to shards with no index."""
    sets = set()
    for name in names:
        if not name.endswith(".safetensors") or "/" in name or name.startswith(_OTHER_TENSORS):
            continue
        if match := _NUMBERED.fullmatch(name):
            stem, count = match.groups()
            numbers = range(1, int(count) + 1)
            sets.add(tuple(f"{stem}-{number:05}-of-{count}.safetensors" for number in numbers))
        else:
            sets.add((name,))
    return sorted(map(list, sets))


def _gptq_names(folder: Path) -> list[str]:
    """AutoGPTQ names its file after its settings."""
    if not (path := folder / "quantize_config.json").exists():
        return []
    settings = read_json(path)
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    return [f"{settings.get('model_file_base_name') or usual}.safetensors"]
