"""Which of this machine's addresses and interfaces the group uses."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from plimsoll_launcher.settings import Settings

LOOPBACK = "127.0.0.1"

_USUAL_PORT = 29500
_SIOCGIFADDR = 0x8915


def meeting_port(settings: Settings) -> int:
    return settings.master_port or _USUAL_PORT


def meeting_host(leader: str) -> str:
    """Where the leader listens. Its own name may not resolve yet, or lead to it through NAT."""
    with contextlib.suppress(ValueError):
        if (address := ipaddress.ip_address(leader.strip("[]"))).is_loopback:
            return str(address)
    if leader == "localhost":
        return LOOPBACK
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def interface_of(host: str) -> str | None:
    """Left alone, Gloo takes whatever the machine's name resolves to, which is often loopback."""
    address = ipaddress.ip_address(host)
    if address.is_loopback:
        return "lo"
    if address.version == 6:
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == address.packed.hex()), None)
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if reply[20:24] == address.packed:
                    return name
    return None
