"""The failure that a user can do something about."""


class StartError(Exception):
    """The server cannot start. The message says why and what to change, and needs no traceback."""


def describe(error: BaseException) -> str:
    """One line for the log. Any error but a StartError keeps its name and those of its causes."""
    if isinstance(error, StartError):
        return str(error)
    line = f"{type(error).__name__}: {error}"
    return f"{line} (caused by {describe(error.__cause__)})" if error.__cause__ else line
