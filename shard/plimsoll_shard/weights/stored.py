"""Where each tensor lies in a file, so that any part of it can be read without the rest."""

import contextlib
import json
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from plimsoll_proto.errors import StartError

_LARGEST_HEADER = 100_000_000  # that safetensors accepts
# By their names in safetensors.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    strides: tuple[int, ...] | None = None  # in bytes
    on_read: Callable[[], None] = lambda: None

    def __getitem__(self, index: EllipsisType | tuple[int | slice, ...]) -> Tensor:
        dtype = DTYPES[self.dtype]
        try:
            # Mapped each time, because the pages of a mapped file count as ours until it closes.
            file = np.memmap(self.path, mode="r")
            whole = np.ndarray(self.shape, f"i{dtype.itemsize}", file, self.offset, self.strides)
            part = _mapped_alone(whole[index], file, self.path)
        except (OSError, TypeError, ValueError) as error:
            raise _unreadable(self.path, error) from None
        tensor = torch.from_numpy(np.array(part, order="C")).view(dtype)
        self.on_read()
        return tensor


def _mapped_alone(part: NDArray[Any], file: NDArray[Any], path: Path) -> NDArray[Any]:
    """Map only these bytes: gVisor counts all of a mapping as resident once any of it is read."""
    if not np.may_share_memory(part, file):  # it is empty, or a single number that was copied
        return part
    start, end = (address - file.ctypes.data for address in byte_bounds(part))
    window = np.memmap(path, mode="r", offset=start, shape=end - start)
    return np.ndarray(part.shape, part.dtype, window, 0, part.strides)


def list_tensors(path: Path) -> dict[str, Stored]:
    try:
        return _list_pickle(path) if path.suffix == ".bin" else _list_safetensors(path)
    except (SafetensorError, OSError, RuntimeError, zipfile.BadZipFile) as error:
        raise _unreadable(path, error) from None


def _list_safetensors(path: Path) -> dict[str, Stored]:
    # The library checks the header against the file, but does not tell where a tensor starts.
    try:
        with safe_open(path, framework="numpy"):
            header, start = _read_header(path)
    except SafetensorError as error:
        raise _unreadable(path, _find_damage(path) or error) from None
    tensors = {}
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors[name] = Stored(path, start + first, shape, entry["dtype"], end - first)
    return tensors


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The tensors' entries, and where their data starts."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return header, file.tell()


def _find_damage(path: Path) -> str | None:
    """The library's words for a file that was cut short do not say so."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header_size, opening = int.from_bytes(file.read(8), "little"), file.read(1)
    if opening not in (b"{", b"") or header_size > _LARGEST_HEADER:
        return "it is not a safetensors file"
    if size < 8 + header_size:
        return f"it is truncated after {size:,} bytes"
    with contextlib.suppress(ValueError, LookupError, TypeError):
        header, start = _read_header(path)
        whole = start + max(entry["data_offsets"][1] for entry in header.values())
        if size < whole:
            return f"it is truncated: it has {size:,} of its {whole:,} bytes"
    return None


def _list_pickle(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:
            raise StartError(f"{path} is in the format of torch before 1.6. Save it again.")
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise StartError(f"{path} was compressed after torch saved it. Save it again.")
    try:
        tensors = torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:
        tensors = None
    if not (isinstance(tensors, dict) and all(isinstance(t, Tensor) for t in tensors.values())):
        raise StartError(f"{path} holds more than named tensors. Convert it to safetensors.")
    names = {dtype: name for name, dtype in DTYPES.items()}
    return {
        name: Stored(
            path,
            # torch's notes on serialization give this as the way to a storage's bytes.
            tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.itemsize,
            tuple(tensor.shape),
            names.get(tensor.dtype, str(tensor.dtype)),
            tensor.nbytes,
            tuple(stride * tensor.itemsize for stride in tensor.stride()),
        )
        for name, tensor in tensors.items()
    }


def _unreadable(path: Path, error: Exception | str) -> StartError:
    return StartError(f"{path} cannot be read ({error}). Download it again.")
