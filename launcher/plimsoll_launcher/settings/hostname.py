"""The address to listen on, from `--hostname` or `HOSTNAME`."""

import re

from plimsoll_proto.addresses import LOOPBACK, is_local, is_localhost, parse_address, resolve
from plimsoll_proto.errors import StartError

_WITH_PORT = re.compile(r"(\w+://)?(\[.*\]|[^:/]*):\d+/?")
# A host name has no colon, slash or bracket, and is never just digits and dots.
_MEANT_AS_ADDRESS = re.compile(r".*[:/\[\]].*|[\d.]*\.[\d.]*")


def from_flag(flag: str, text: str) -> str:
    if address := parse_address(text):
        return address
    _refuse_malformed_address(flag, text)
    addresses = resolve(text)
    if address := next(filter(is_local, addresses), None):
        return address
    problem = "does not resolve"
    if addresses:
        problem = f"resolves to {', '.join(addresses)} and not to an address of this machine"
    raise StartError(
        f"{flag} is {text!r}, which {problem}. Give an IP address: 127.0.0.1 for this machine "
        "alone, or 0.0.0.0 for every interface."
    )


def from_variable(text: str) -> str | None:
    """None for a name other than localhost: shells and containers set HOSTNAME on their own."""
    text = text.strip("\"'")  # `docker run --env-file` keeps the quotes
    if address := parse_address(text):
        return address
    _refuse_malformed_address("HOSTNAME", text)
    return LOOPBACK if is_localhost(text) else None


def _refuse_malformed_address(source: str, text: str) -> None:
    if _WITH_PORT.fullmatch(text):
        raise StartError(
            f"{source} is {text!r}, which has a port. Give only the address here, and the port "
            "with --port."
        )
    if _MEANT_AS_ADDRESS.fullmatch(text):
        raise StartError(f"{source} is {text!r}, which is neither an IP address nor a host name.")
