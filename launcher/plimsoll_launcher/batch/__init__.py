"""`plimsoll batch`: runs a file of prompts, and resumes from its own output."""

# `plimsoll serve` imports this file too, so it must not import any library.

DEFAULT_RETRY_TIMEOUT = 300.0  # long enough for most servers to restart


class BatchError(Exception):
    """The command or one of its files has to change. The message says how."""


class StoppedError(Exception):
    """The server or the disk has failed. The same command can finish the work later."""
