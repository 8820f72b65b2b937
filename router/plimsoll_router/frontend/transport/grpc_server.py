"""The public gRPC server: its port, TLS, health and reflection."""

import asyncio
import logging
import socket
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from plimsoll_proto.errors import StartError
from plimsoll_proto.links import host_and_port
from plimsoll_proto.listening import listen
from plimsoll_proto.sizes import KIB
from plimsoll_router.config import FrontendConfig
from plimsoll_router.frontend.requests.byte_budget import ByteBudget
from plimsoll_router.frontend.requests.keys import Keys
from plimsoll_router.frontend.requests.shares import SharedLimit
from plimsoll_router.frontend.transport.access import OnRefusal
from plimsoll_router.frontend.transport.descriptors import descriptor_shares
from plimsoll_router.frontend.transport.grpc_rpc import (
    Rpc,
    RpcDispatcher,
    RpcService,
    UnknownMethods,
)
from plimsoll_router.frontend.transport.tls_files import Pems, TlsFiles

__all__ = ["GrpcServer", "Rpc", "RpcService"]

log = logging.getLogger(__name__)

_USUAL_PORT = 8033
# gRPC cannot evict a connection to make room for a probe, so it closes idle and silent ones soon.
# Unlike in HTTP/1.1 that loses no request: the client is warned, and reconnects when it needs to.
IDLE_SECONDS = 5
# A client that has frozen or vanished in the middle of a request is found by a ping.
PING_SECONDS = 60
# Beyond the requests that generate: for those that tokenize, or are still being read.
_EXTRA_REQUESTS = 128
# Beyond those again: for health checks, and for requests on their way to being refused.
_EXTRA_FOR_HEALTH = 128


class _SymbolLookup:
    """protobuf's default descriptor pool, which also finds methods as other languages' pools do."""

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:  # noqa: N802
        pool: Any = descriptor_pool.Default()
        try:
            return pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return pool.FindMethodByName(symbol).containing_service.file


class GrpcServer:
    def __init__(
        self,
        service: RpcService,
        budget: ByteBudget,
        config: FrontendConfig,
        keys: Keys,
        on_refusal: OnRefusal,
    ) -> None:
        self._service_name, self._config = service.name, config
        generating = config.caps.max_concurrent_requests
        limit = SharedLimit(
            generating + _EXTRA_REQUESTS, generating * config.caps.has_named_callers
        )
        self._most_requests = limit.limit + limit.reserve
        dispatcher = RpcDispatcher(service, budget, config, keys, on_refusal, limit)
        self._handler = dispatcher.generic_handler()
        self._unknown_methods = UnknownMethods(on_refusal)
        self._shares = descriptor_shares()
        self._health = health.aio.HealthServicer()
        self._tls = TlsFiles(config.tls, "gRPC") if config.tls else None
        self._servers: list[grpc.aio.Server] = []

    async def start(self) -> None:
        """It starts alive but not ready."""
        await self.set_health(is_ready=False, is_alive=True)
        with self._claim_port() as claim:
            # Given a name, gRPC would listen on each of its addresses, with a limit for each.
            host, port = claim.getsockname()[:2]
            self._address = host_and_port(host, port)
            # The port was free, and may now be shared: see `send_clients_away`.
            _share_port(claim)
            await self._serve_requests(self._shares.grpc)
        log.info(f"gRPC on {self._address}{' with TLS' * bool(self._tls)}")
        if (health_port := self._config.grpc.health_port) is not None:
            listen(host, health_port, "--grpc-health-port").close()
            server = self._new_server(_EXTRA_FOR_HEALTH, self._shares.grpc_probes, is_shared=False)
            server.add_generic_rpc_handlers([self._unknown_methods])
            port = server.add_insecure_port(host_and_port(host, health_port))
            await server.start()
            log.info(f"gRPC health on {host_and_port(host, port)}")

    async def set_health(self, is_ready: bool, is_alive: bool) -> None:
        states = health_pb2.HealthCheckResponse
        passes = dict.fromkeys(["", "readiness", self._service_name], is_ready)
        for name, is_serving in (passes | {"liveness": is_alive}).items():
            await self._health.set(name, states.SERVING if is_serving else states.NOT_SERVING)

    async def send_clients_away(self, seconds: float) -> None:
        """Tell clients to reconnect, which takes them to another replica (GOAWAY).

        gRPC does that only as a server stops, so a second one takes over the port for the probes.
        Requests in progress have `seconds` to finish.
        """
        first = self._servers[0]
        await self._serve_requests(self._shares.grpc_probes)
        self._first_stopped = asyncio.create_task(first.stop(seconds))

    async def stop(self, seconds: float) -> None:
        await asyncio.gather(*(server.stop(seconds) for server in self._servers))

    async def _serve_requests(self, descriptors: int) -> None:
        most_rpcs = self._most_requests + _EXTRA_FOR_HEALTH
        server = self._new_server(most_rpcs, descriptors, is_shared=True)
        server.add_generic_rpc_handlers([self._handler])
        names = self._service_name, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, server, _SymbolLookup())
        server.add_generic_rpc_handlers([self._unknown_methods])
        if self._tls is None:
            server.add_insecure_port(self._address)
        else:
            server.add_secure_port(self._address, _credentials(self._tls))
        # A drain may be cancelled here, and gRPC logs an error if its start is.
        await asyncio.shield(server.start())

    def _new_server(self, most_rpcs: int, descriptors: int, is_shared: bool) -> grpc.aio.Server:
        server = grpc.aio.server(
            maximum_concurrent_rpcs=most_rpcs,
            options=[
                ("grpc.so_reuseport", int(is_shared)),
                ("grpc.max_receive_message_length", self._config.caps.payload_limit),
                ("grpc.max_allowed_incoming_connections", min(most_rpcs, descriptors)),
                ("grpc.max_connection_idle_ms", int(IDLE_SECONDS * 1000)),
                ("grpc.server_handshake_timeout_ms", int(IDLE_SECONDS * 1000)),
                ("grpc.keepalive_time_ms", int(PING_SECONDS * 1000)),
                ("grpc.keepalive_timeout_ms", int(PING_SECONDS * 1000)),
                # These two keep gRPC from buffering much of a message before we ask for it.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.http2.lookahead_bytes", 16 * KIB),
            ],
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._servers.append(server)
        return server

    def _claim_port(self) -> socket.socket:
        """Bind with a plain socket first, because gRPC does not say why it could not bind."""
        host, wanted = self._config.host, self._config.grpc.port
        port = _USUAL_PORT if wanted is None else wanted
        try:
            return listen(host, port, "--grpc-port")
        except StartError:
            if wanted is not None:
                raise
        log.warning(f"Port {port} is taken, so gRPC gets another. Set it with --grpc-port.")
        return listen(host, 0, "--grpc-port")


def _share_port(claim: socket.socket) -> None:
    """Let gRPC bind the port. The claim stays open if it can, to keep a second server off it."""
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        socket.create_server(claim.getsockname(), family=claim.family, reuse_port=True).close()
    except OSError:  # gVisor ignores the option on a socket that is already bound
        claim.close()


def _credentials(files: TlsFiles) -> grpc.ServerCredentials:
    in_use = files.current().pems

    def if_renewed() -> grpc.ServerCertificateConfiguration | None:  # before each handshake
        nonlocal in_use
        previous, in_use = in_use, files.current().pems
        return None if in_use is previous else _certificate_configuration(in_use)

    return grpc.dynamic_ssl_server_credentials(
        _certificate_configuration(in_use),
        if_renewed,  # type: ignore[arg-type]  # None is documented, and missing from the stubs
        require_client_authentication=in_use.client_authority is not None,
    )


def _certificate_configuration(pems: Pems) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration(
        [(pems.key, pems.certificate)], pems.client_authority
    )
