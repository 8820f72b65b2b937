"""The public gRPC server: its port, TLS, health and reflection."""

import asyncio
import logging
import socket
import ssl
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from plimsoll_proto.errors import StartError
from plimsoll_proto.links import host_and_port
from plimsoll_proto.listening import listen
from plimsoll_proto.sizes import KIB
from plimsoll_router.config import GrpcConfig
from plimsoll_router.frontend.api.fmaas.handlers import SERVICE_NAME, create_handler
from plimsoll_router.frontend.requests.service import Service

log = logging.getLogger(__name__)

USUAL_PORT = 8033
# Beyond the calls that generate: for those that tokenize, or are still being read.
_SPARE_CALLS = 128
# Beyond those again: for health checks, and for calls on their way to being refused.
_SPARE_FOR_HEALTH = 128


class _Descriptors:
    """The default pool, which unlike other languages' does not count a method as a symbol."""

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:  # noqa: N802
        pool: Any = descriptor_pool.Default()
        try:
            return pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return pool.FindMethodByName(symbol).containing_service.file


class GrpcServer:
    def __init__(self, service: Service) -> None:
        self._service, self._config = service, service.config
        self._most_calls = service.config.caps.max_concurrent_requests + _SPARE_CALLS
        self._handler = create_handler(service, self._most_calls)
        self._health = health.aio.HealthServicer()
        self._credentials = _credentials(service.config.grpc)
        self._servers: list[grpc.aio.Server] = []

    async def start(self) -> None:
        host, health_port = self._config.host, self._config.grpc.health_port
        await self.update_health()
        with self._claim_port() as claim:
            self._address = host_and_port(host, claim.getsockname()[1])
            # The port was free, and may now be shared: see `send_clients_away`.
            _share_port(claim)
            await self._serve_calls()
        log.info(f"gRPC on {self._address}{' with TLS' * bool(self._credentials)}")
        if health_port is not None:
            listen(host, health_port, "--grpc-health-port").close()
            server = self._new_server(_SPARE_FOR_HEALTH, is_shared=False)
            port = server.add_insecure_port(host_and_port(host, health_port))
            await server.start()
            log.info(f"gRPC health on {host_and_port(host, port)}")

    async def update_health(self) -> None:
        states, service = health_pb2.HealthCheckResponse, self._service
        passes = dict.fromkeys(["", "readiness", SERVICE_NAME], service.is_ready)
        for name, is_well in (passes | {"liveness": service.is_alive}).items():
            await self._health.set(name, states.SERVING if is_well else states.NOT_SERVING)

    async def send_clients_away(self, seconds: float) -> None:
        """A client keeps its connection, and so this replica, until it is told to make another.

        gRPC tells it so only as a server stops, so a second one takes over the port for the probes.
        """
        first = self._servers[0]
        await self._serve_calls()
        self._first_stopped = asyncio.create_task(first.stop(seconds))

    async def stop(self, seconds: float) -> None:
        await asyncio.gather(*(server.stop(seconds) for server in self._servers))

    async def _serve_calls(self) -> None:
        server = self._new_server(self._most_calls + _SPARE_FOR_HEALTH, is_shared=True)
        server.add_generic_rpc_handlers([self._handler])
        names = SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, server, _Descriptors())
        if self._credentials is None:
            server.add_insecure_port(self._address)
        else:
            server.add_secure_port(self._address, self._credentials)
        await server.start()

    def _new_server(self, most_calls: int, is_shared: bool) -> grpc.aio.Server:
        server = grpc.aio.server(
            maximum_concurrent_rpcs=most_calls,
            options=[
                ("grpc.so_reuseport", int(is_shared)),
                ("grpc.max_receive_message_length", self._config.caps.payload_limit),
                ("grpc.max_allowed_incoming_connections", most_calls),
                # So little of a message is buffered before the router asks for it.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.http2.lookahead_bytes", 16 * KIB),
            ],
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._servers.append(server)
        return server

    def _claim_port(self) -> socket.socket:
        """With a plain socket, because gRPC does not say why it could not bind."""
        host, wanted = self._config.host, self._config.grpc.port
        port = USUAL_PORT if wanted is None else wanted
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


def _credentials(config: GrpcConfig) -> grpc.ServerCredentials | None:
    certificate, key, authority = (
        config.tls_certificate,
        config.tls_key,
        config.tls_client_authority,
    )
    if certificate is None or key is None:
        return None
    try:
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trial.load_cert_chain(certificate, key, password="")
        if authority is not None:
            trial.load_verify_locations(authority)
    except OSError as error:
        files = ", ".join(str(path) for path in (certificate, key, authority) if path)
        raise StartError(f"The TLS files {files} cannot be used: {error}") from None
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), certificate.read_bytes())],
        root_certificates=authority.read_bytes() if authority else None,
        require_client_auth=authority is not None,
    )
