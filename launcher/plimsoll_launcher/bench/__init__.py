"""`plimsoll bench`: measures servers' speed, and stress-tests Plimsoll's memory guarantee."""

# `plimsoll serve` imports this file too, so it must not import any library.

DEFAULT_VOCAB_SIZE = 32_000  # no common model has fewer tokens
DEFAULT_TIME_LIMIT = 3600.0
DEFAULT_CHAT_TIMEOUT = 20.0


class BenchError(Exception):
    """Nothing can be measured. The message says why, and needs no traceback."""
