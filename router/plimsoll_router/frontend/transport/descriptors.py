"""How the limit on open files is divided, so that no kind of connection can starve another."""

import resource
from dataclasses import dataclass

# The process's own: libraries, the log, listeners, and links to the router and to a collector.
_OWN_FILES = 128


@dataclass(frozen=True)
class DescriptorShares:
    """The most connections of each kind."""

    http: int
    grpc: int
    # For each of two servers: the health port, and the one that takes over gRPC's port in a drain.
    grpc_probes: int


def descriptor_shares() -> DescriptorShares:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    connections = limit - min(_OWN_FILES, limit // 2)
    # gRPC needs fewer than HTTP, because one of its connections carries many requests.
    grpc, grpc_probes = connections // 4, connections // 16
    return DescriptorShares(connections - grpc - 2 * grpc_probes, grpc, grpc_probes)
