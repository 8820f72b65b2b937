"""The input: which kind of file it is, its digest, and its lines."""

import hashlib
import os
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from plimsoll_launcher.batch import BatchError
from plimsoll_launcher.batch.lines import Line, read_lines
from plimsoll_launcher.batch.requests import LONGEST_LINE, SPLIT_ARRAY
from plimsoll_proto.errors import os_reason
from plimsoll_proto.sizes import KIB, MIB

_SAMPLE_LINES, _SAMPLE_BYTES = 100, 64 * KIB
# How an object or a list of messages begins, also as Python prints them, or a whole string.
_JSON_LINE = re.compile(rb"""\{\s*["']|\[\s*[{"]|"(?:[^"\\]|\\.)*+(?:"$|\\?$)""")
_START_OF_LONGER_JSON = re.compile(rb"""[\[{\s]+$|\[\s*[{\["].*,$""")
# In a sentence, a space follows the comma.
_COLUMN_NAME = re.compile(rb'"?(|\w[\w -]{0,31})"?')
_PROMPT_COLUMNS = {b"prompt", b"prompts", b"question", b"text", b"input", b"instruction"}


class InputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.status = os.fstat(file.fileno())
        self._hash = hashlib.sha256()
        _check_encoding(path, file.read(_SAMPLE_BYTES))
        lines = (line for line in read_lines(file, _SAMPLE_BYTES) if not line.is_blank)
        sample = [line.text.strip() for line in islice(lines, _SAMPLE_LINES)]
        if not sample:
            raise BatchError(f"{path} is empty.")
        _check_layout(path, sample[0])
        # One line cannot tell: damaged JSON looks like text, and a prompt may begin with a brace.
        looks_like_json = 2 * sum(bool(_JSON_LINE.match(text)) for text in sample) >= len(sample)
        self.is_json = looks_like_json or path.suffix.lower() in (".jsonl", ".ndjson")

    def compute_digest(self) -> Iterator[int]:
        """Yields how many bytes it has read."""
        self._file.seek(0)
        while piece := self._file.read(MIB):
            self._hash.update(piece)
            yield self._file.tell()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def lines(self) -> Iterator[Line]:
        yield from (line for line in read_lines(self._file, LONGEST_LINE) if not line.is_blank)
        self._check_unchanged()

    def read_again(self, number: int, offset: int, size: int) -> Line:
        content = os.pread(self._file.fileno(), size, offset)
        self._check_unchanged()
        return Line(number, offset, size, content, False, content.endswith(b"\n"))

    def _check_unchanged(self) -> None:
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise BatchError(f"{self.path} was changed during the run. Restore it to resume.")


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    try:
        if path.exists() and not path.is_file():
            raise BatchError(
                f"{path} is not a regular file. The input is read more than once, so it cannot be "
                "a pipe or a folder."
            )
        file = path.open("rb")
    except OSError as error:
        raise BatchError(f"Cannot read {path}: {os_reason(error)}.") from None
    with file:
        yield InputFile(path, file)


def _check_encoding(path: Path, start: bytes) -> None:
    if start.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise BatchError(
            f"{path} is UTF-16. Save it as UTF-8, or convert it with: iconv -f UTF-16 -t UTF-8 FILE"
        )
    if b"\0" in start.partition(b"\n")[0]:
        raise BatchError(
            f"{path} is not UTF-8 text. It may be compressed, a spreadsheet, Parquet or UTF-16. "
            "Save it as UTF-8, with one prompt on each line."
        )
    if b"\r" in start.rstrip() and b"\n" not in start.rstrip():
        raise BatchError(f"The lines of {path} end in CR alone. Save it with LF or CRLF.")


def _check_layout(path: Path, first_line: bytes) -> None:
    """Each line of these files would pass for a prompt, so they are refused as a whole."""
    if _START_OF_LONGER_JSON.match(first_line):
        raise BatchError(
            f"{path} has JSON that is spread over several lines, and each request has to be on "
            f"one. {SPLIT_ARRAY}. For a series of objects: jq -c . FILE"
        )
    if path.suffix.lower() in (".csv", ".tsv") or _is_table_header(first_line):
        raise BatchError(
            f"{path} is a table (CSV), to judge by its name or its first line. Save the prompts "
            'as JSON Lines, with {"prompt": "..."} on each line, or as text without a header.'
        )


def _is_table_header(line: bytes) -> bool:
    cells = [_COLUMN_NAME.fullmatch(cell) for cell in re.split(rb"[,;\t]", line.lower())]
    return all(cells) and any(cell and cell[1] in _PROMPT_COLUMNS for cell in cells)
