"""Opening a port, with a clear error if that cannot be done."""

import errno
import socket

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import KIB

BACKLOG = 4096
# By default the kernel buffers megabytes for a client that does not read, and charges the cgroup.
_SEND_BUFFER_BYTES = 32 * KIB


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise StartError(
                f"Cannot listen on {host}: this machine has no such address. See --hostname."
            ) from None
        reason = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
        is_the_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        advice = f" Choose another with {flag}." if is_the_port else ""
        raise StartError(f"Cannot listen on port {port} of {host}: {reason}.{advice}") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener
