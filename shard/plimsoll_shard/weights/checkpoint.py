"""Safetensors files, loaded strictly: each tensor is used as expected, or the start fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.models.architecture import read_json
from plimsoll_shard.weights.matrix import Matrix

_FLOATS = ("BF16", "F16", "F32")
# Older versions of transformers saved this buffer, which follows from the configuration.
_LEFTOVER = ".rotary_emb.inv_freq"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._used: set[str] = set()
        for path in _weight_files(folder):
            with _open(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def vector(self, name: str, size: int) -> Tensor:
        with _open(self._claim(name, (size,))) as file:
            vector: Tensor = file.get_tensor(name).to(torch.float32, copy=True)
        return vector

    def reader(
        self, name: str, shape: tuple[int, int], rows: range, columns: range
    ) -> Callable[[int, int], Tensor]:
        """A function that reads rows of the given part of a matrix, and nothing of the rest."""
        path = self._claim(name, shape)

        def read(start: int, stop: int) -> Tensor:
            # Opened each time, because the pages of a mapped file count as ours until it closes.
            with _open(path) as file:
                piece: Tensor = file.get_slice(name)[
                    rows.start + start : rows.start + stop, columns.start : columns.stop
                ].clone()
            return piece

        return read

    def same(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        rows, columns = shape
        one, other = (
            Matrix(rows, columns, self.reader(name, shape, range(rows), range(columns))).pieces()
            for name in (first, second)
        )
        return all(torch.equal(a, b) for (_, a), (_, b) in zip(one, other, strict=True))

    def check_all_used(self) -> None:
        unused = sorted(n for n in self._files.keys() - self._used if not n.endswith(_LEFTOVER))
        if unused:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise StartError(
                f"The checkpoint holds {', '.join(unused[:3])}{more}, which the model that "
                "config.json describes has no place for."
            )

    def _claim(self, name: str, shape: tuple[int, ...]) -> Path:
        if name not in self._files:
            raise StartError(f"The checkpoint in {self._folder} has no tensor {name}.")
        with _open(self._files[name]) as file:
            stored = file.get_slice(name)
            found, dtype = tuple(stored.get_shape()), stored.get_dtype()
        if found != shape:
            raise StartError(f"{name} has the shape {found}, but config.json implies {shape}.")
        if dtype not in _FLOATS:
            raise StartError(f"{name} is stored as {dtype}. Supported: {', '.join(_FLOATS)}.")
        self._used.add(name)
        return self._files[name]


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        names = set(read_json(index).get("weight_map", {}).values())
        return [folder / name for name in sorted(names)]
    raise StartError(
        f"{folder} has neither {single.name} nor {index.name}. Plimsoll loads only safetensors."
    )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartError(f"{path} cannot be read ({error}). Download it again.") from None
