"""`plimsoll bench`: a client that measures servers, and one that tests Plimsoll's promise."""

# The command line imports this much even to serve, so the libraries are left to the modules.

USUAL_VOCAB_SIZE = 32_000  # no common model has fewer tokens
USUAL_TIME_LIMIT = 3600.0


class BenchError(Exception):
    """Nothing can be measured. The message says why, and needs no traceback."""
