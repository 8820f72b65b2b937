"""How a router reaches its shards."""

from dataclasses import dataclass, field

# The gRPC metadata that carries the token.
TOKEN_KEY = "plimsoll-token"


@dataclass(frozen=True)
class ShardLinks:
    addresses: list[str]  # by rank
    # Shards on other machines require this with every RPC. It is valid for one launch only.
    token: str = field(default="", repr=False)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
