"""The output, in OpenAI's batch format. Lines are only ever added, each with its line break last.

So a kill can damage only the last line, and that line then has no line break.
"""

import fcntl
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson

from plimsoll_launcher.batch import BatchError, StoppedError
from plimsoll_launcher.batch.input_file import InputFile
from plimsoll_launcher.batch.lines import Line, read_lines
from plimsoll_launcher.batch.responses import LARGEST_PARSED, Response
from plimsoll_launcher.batch.result_ids import Origin, weights_of
from plimsoll_proto.errors import os_reason

log = logging.getLogger(__name__)


class EarlierResult(NamedTuple):
    line_number: int  # in the input
    is_error: bool
    bytes_read: int


class OutputFile:
    def __init__(self, path: Path, file: BinaryIO, origin: Origin) -> None:
        self.path, self._file, self._origin = path, file, origin
        self._descriptor = file.fileno()
        self._weights: str | None = None  # of the results so far

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def resume(self) -> Iterator[EarlierResult]:
        """The last line is repaired only once all others are known to be this run's own."""
        for line in read_lines(self._file, LARGEST_PARSED):
            fields = {} if line.is_blank else _fields_of(line)
            if not fields and self._is_torn(line):
                log.warning(f"Removing the unfinished last line of {self.path}, to run it again.")
                os.ftruncate(self._descriptor, line.offset)
                return
            if not line.is_blank:
                response = fields.get("response")
                is_error = not isinstance(response, dict) or response.get("status_code") != 200
                number = self._line_number(line, fields)
                self._weights = weights_of(fields["id"]) or self._weights
                yield EarlierResult(number, is_error, line.offset + line.size)
            if not line.has_line_break:
                self._append([b"\n"])
                return

    def set_weights(self, weights: str | None) -> None:
        """A folder, a Hub branch or a server can keep its name while its weights change."""
        if weights and self._weights and weights != self._weights:
            raise BatchError(
                f"Cannot resume {self.path}: the model's weights have changed since its results "
                "were made. Name another output, or serve the earlier weights."
            )
        self._weights = weights

    def add_response(self, number: int, custom_id: str, response: Response) -> None:
        error = None
        if response.status != 200:
            error = _error("request_failed", response.description, number)
        values = (
            self._origin.result_id(number, self._weights),
            custom_id,
            response.status,
            response.request_id,
        )
        head = b'{"id":%b,"custom_id":%b,"response":{"status_code":%b,"request_id":%b,"body":'
        tail = b'},"error":%b}\n' % orjson.dumps(error)
        self._append(chain([head % tuple(map(orjson.dumps, values))], response.pieces(), [tail]))

    def add_error(self, number: int, custom_id: str, code: str, message: str) -> None:
        result = {
            "id": self._origin.result_id(number),
            "custom_id": custom_id,
            "response": None,
            "error": _error(code, message, number),
        }
        self._append([orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE)])

    def sync(self) -> None:
        try:
            os.fsync(self._descriptor)
        except OSError as error:
            raise self._cannot_write(error) from None

    def _is_torn(self, line: Line) -> bool:
        # After a power cut, a file may end in zeros.
        text, start = line.content.rstrip(b"\0"), b'{"id":"' + self._origin.prefix.encode()
        could_be_ours = text[: len(start)] == start[: len(text)] and bool(text or line.offset)
        return could_be_ours and not line.has_line_break

    def _line_number(self, line: Line, fields: dict[str, Any]) -> int:
        try:
            return self._origin.line_number(fields.get("id"))
        except ValueError as error:
            remedy = "Name another output, or repeat the command that wrote this one"
            if not fields and line.number > 1:
                remedy = "If that line is damaged, delete it, and its request will run again"
            raise BatchError(
                f"Cannot resume {self.path}: its line {line.number} is {error}. Nothing was "
                f"changed. {remedy}."
            ) from None

    def _append(self, pieces: Iterable[bytes]) -> None:
        before = os.fstat(self._descriptor)
        if not before.st_nlink:  # whatever was written now would be lost
            raise StoppedError(f"{self.path} was deleted or replaced during the run.")
        try:
            for piece in pieces:
                while piece:
                    piece = piece[os.write(self._descriptor, piece) :]
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, before.st_size)
            raise self._cannot_write(error) from None

    def _cannot_write(self, error: OSError) -> StoppedError:
        return StoppedError(f"Cannot write {self.path}: {os_reason(error)}.")


@contextmanager
def lock_output(path: Path, source: InputFile) -> Iterator[BinaryIO]:
    """Creates the file if it is missing. The kernel releases the lock however this process ends."""
    try:
        with suppress(FileNotFoundError):
            if os.path.samestat(status := path.stat(), source.status):
                raise BatchError(f"INPUT and OUTPUT are the same file, {path}.")
            if not stat.S_ISREG(status.st_mode):
                raise BatchError(
                    f"{path} is not a regular file. A run resumes by reading its output, so that "
                    "cannot be a pipe, a device or a folder."
                )
        file = path.open("a+b")
    except OSError as error:
        raise BatchError(f"Cannot write {path}: {os_reason(error)}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"Another `plimsoll batch` is writing to {path}.") from None
        except OSError as error:
            raise BatchError(
                f"Cannot lock {path}: {os_reason(error)}. Put it on a file system that has locks."
            ) from None
        yield file


def _fields_of(line: Line) -> dict[str, Any]:
    """Empty unless the line is a whole JSON object."""
    if line.is_cut:
        return line.leading_fields() if line.has_line_break else {}
    try:
        value = orjson.loads(line.text)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def _error(code: str, message: str, number: int) -> dict[str, Any]:
    return {"code": code, "message": message, "line": number}
