"""The public gRPC server: its port, TLS, health and reflection."""

import logging
import ssl
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from plimsoll_proto.errors import StartError
from plimsoll_proto.sizes import KIB
from plimsoll_router.api.fmaas.handlers import SERVICE_NAME, create_handler
from plimsoll_router.config import GrpcConfig
from plimsoll_router.listening import host_and_port, listen
from plimsoll_router.service import Service

log = logging.getLogger(__name__)

USUAL_PORT = 8033
# Beyond the calls that generate: for health checks, and for calls on their way to being refused.
_SPARE_CALLS = 256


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
        self._config = config = service.config
        most_calls = config.caps.max_concurrent_requests + _SPARE_CALLS
        self._server = grpc.aio.server(
            handlers=[create_handler(service)],
            maximum_concurrent_rpcs=most_calls,
            options=[
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", config.caps.payload_limit),
                ("grpc.max_allowed_incoming_connections", most_calls),
                # So little of a message is buffered before the router asks for it.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.http2.lookahead_bytes", 16 * KIB),
            ],
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, self._server, _Descriptors())

    async def start(self) -> None:
        config, credentials = self._config, _credentials(self._config.grpc)
        address = host_and_port(config.host, self._choose_port())
        if credentials is None:
            port = self._server.add_insecure_port(address)
        else:
            port = self._server.add_secure_port(address, credentials)
        await self.set_ready(False)
        await self._server.start()
        log.info(f"gRPC on {host_and_port(config.host, port)}{' with TLS' * bool(credentials)}")

    async def set_ready(self, is_ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in "", SERVICE_NAME:
            await self._health.set(name, states.SERVING if is_ready else states.NOT_SERVING)

    async def drain(self, seconds: float) -> None:
        await self.set_ready(False)
        await self._server.stop(seconds)

    def _choose_port(self) -> int:
        """Tried with a plain socket, because gRPC does not say why it could not bind."""
        host, wanted = self._config.host, self._config.grpc.port
        port = USUAL_PORT if wanted is None else wanted
        try:
            listen(host, port, "--grpc-port").close()
        except StartError:
            if wanted is not None:
                raise
            log.warning(f"Port {port} is taken, so gRPC gets another. Set it with --grpc-port.")
            return 0
        return port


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
