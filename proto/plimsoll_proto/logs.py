"""One log format for all of Plimsoll's processes, which share the launcher's standard error."""

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime


@dataclass(frozen=True)
class LogConfig:
    level: int = logging.INFO
    as_json: bool = False


class _Formatter(logging.Formatter):
    """`extra={"fields": ...}` adds to a JSON line. A plain line has only the message."""

    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        time, message = time.replace("+00:00", "Z"), super().format(record)
        if self._as_json:
            fields = {"level": record.levelname, "target": self._process, "message": message}
            return json.dumps({"timestamp": time, **fields, **getattr(record, "fields", {})})
        return f"{time} {record.levelname:7} {self._process}: {message}"


def configure_logging(process: str, config: LogConfig) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, config.as_json))
    # Libraries log each HTTP call they make as information.
    logging.basicConfig(level=max(config.level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("launcher", "router", "shard"):
        logging.getLogger(f"plimsoll_{package}").setLevel(config.level)
