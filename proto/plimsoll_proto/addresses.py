"""Parsing and resolving host names and IP addresses."""

import contextlib
import re
import socket
from ipaddress import ip_address

LOOPBACK = "127.0.0.1"


def parse_address(text: str) -> str | None:
    """An IP address in its usual form, or None if the text is not one."""
    try:
        address = ip_address(text.strip("[]"))
    except ValueError:
        return None
    return str(getattr(address, "ipv4_mapped", None) or address)


def is_localhost(name: str) -> bool:
    return name.lower().removesuffix(".") == "localhost"


def is_loopback(host: str) -> bool:
    """Makes no DNS query, because the owner of any domain can point it at loopback."""
    if address := parse_address(host):
        return ip_address(address).is_loopback
    return is_localhost(host.removesuffix(".").rpartition(".")[2])


def resolve(name: str) -> list[str]:
    """The addresses of a name, IPv4 first. Empty if it has none."""
    if address := parse_address(name):
        return [address]
    if is_loopback(name):
        return [LOOPBACK]
    found = []
    if re.fullmatch(r"[\w.-]+", name):
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    addresses = filter(None, (parse_address(str(each[4][0])) for each in found))
    return sorted(dict.fromkeys(addresses), key=lambda address: ":" in address)


def is_local(address: str) -> bool:
    """Whether one of this machine's interfaces has the address."""
    # DNS filters answer with 0.0.0.0, which as an address to listen on means every interface.
    if ip_address(address).is_unspecified:
        return False
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True
