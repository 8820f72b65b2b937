"""Which of this machine's addresses and interfaces the group uses."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from plimsoll_launcher.settings import Settings
from plimsoll_proto.addresses import is_local, is_loopback, resolve

_DEFAULT_PORT = 29500
_SIOCGIFADDR = 0x8915


def rendezvous_port(settings: Settings) -> int:
    return settings.master_port or _DEFAULT_PORT


def rendezvous_host(leader: str, hostname: str) -> str:
    """The address on which the leader listens for workers: --master-addr, if that is local.

    The name may not resolve yet, or may reach this machine through NAT. The leader then listens on
    --hostname, or on every interface if that is loopback, which other machines cannot reach.
    """
    addresses = resolve(leader)
    if _is_own_name(leader):
        # Debian's /etc/hosts maps the machine's own name to loopback, which workers cannot reach.
        addresses = [address for address in addresses if not is_loopback(address)]
    if address := next(filter(is_local, addresses), None):
        return address
    if is_local(hostname) and not is_loopback(hostname):
        return hostname
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def _is_own_name(name: str) -> bool:
    own = socket.gethostname()
    return not is_loopback(name) and name.lower().split(".")[0] == own.lower().split(".")[0]


def interface_of(host: str) -> str | None:
    """The interface that has this address. Gloo's default, from the host name, is often `lo`."""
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
