"""The failures that need no traceback."""


class StartError(Exception):
    """The server cannot start. The message says why and what to change, and needs no traceback."""


class EchoError(Exception):
    """Another process went away, and its failure is the one to report."""


def describe(error: BaseException) -> str:
    """One line for the log. An unexpected error keeps its name and those of its causes."""
    if isinstance(error, StartError | EchoError):
        return str(error)
    line = f"{type(error).__name__}: {error}"
    return f"{line} (caused by {describe(error.__cause__)})" if error.__cause__ else line
