"""Where the tensors of a `torch.save` file start. torch has no public way to say.

The file is an uncompressed zip. Its `data.pkl` refers to each tensor's storage by a key, and
`data/<key>` holds that storage's bytes. `torch.load(mmap=True)` would not do: its mapping is
writable, so Linux refuses it for a file that is larger than the machine's memory.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

# A zip entry's local header ends with the lengths of its name and its padding, which follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


def storage_offsets(path: Path) -> dict[str, int]:
    """For each tensor of a state dict, the position of its storage in the file."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        # All entries are in one folder, which may have any name.
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        with archive.open(entries["data.pkl"]) as stream:
            keys = _KeyUnpickler(stream, encoding="utf-8").load()
        return {name: _data_offset(file, entries[f"data/{key}"]) for name, key in keys.items()}


def _data_offset(file: BinaryIO, entry: zipfile.ZipInfo) -> int:
    file.seek(entry.header_offset)
    lengths: tuple[int, int] = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return file.tell() + sum(lengths)


class _StorageKey(str):
    pass


class _KeyUnpickler(pickle.Unpickler):
    """Loads each tensor as its storage's key. It runs none of the code that the file names."""

    def persistent_load(self, reference: Any) -> _StorageKey:
        _, _storage_type, key, _device, _size = reference
        return _StorageKey(key)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return lambda *arguments: _find_key(arguments)


def _find_key(value: object) -> _StorageKey | None:
    """A parameter, or a tensor with attributes, has its storage deeper in the arguments."""
    if isinstance(value, tuple):
        return next(filter(None, map(_find_key, value)), None)
    return value if isinstance(value, _StorageKey) else None
