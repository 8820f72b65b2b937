"""The certificate, its key and the client CA, read again when they are renewed in place."""

import logging
import ssl
import time
from dataclasses import dataclass, field

from plimsoll_proto.errors import StartError
from plimsoll_router.config import TlsConfig

log = logging.getLogger(__name__)

CHECK_SECONDS = 1


@dataclass(frozen=True)
class Pems:
    certificate: bytes
    key: bytes = field(repr=False)
    client_authority: bytes | None


@dataclass(frozen=True)
class Identity:
    """One usable version of the files. gRPC takes their text, and HTTP the context."""

    pems: Pems
    context: ssl.SSLContext


class TlsFiles:
    def __init__(self, config: TlsConfig, port_name: str) -> None:
        self._config, self._port_name = config, port_name
        self._checked_at = time.monotonic()
        self._problem = ""
        try:
            self._identity = Identity(self._read(), self._new_context())
        except OSError as error:
            raise StartError(self._describe(error)) from None

    def current(self) -> Identity:
        """For a new connection. Open connections keep the version that they began with."""
        if time.monotonic() - self._checked_at >= CHECK_SECONDS:
            self._checked_at = time.monotonic()
            self._reload()
        return self._identity

    def _reload(self) -> None:
        try:
            if (pems := self._read()) != self._identity.pems:
                self._identity = Identity(pems, self._new_context())
                log.info(f"The TLS files have changed, and {self._port_name} now uses them.")
            self._problem = ""
        except OSError as error:
            if (problem := self._describe(error)) != self._problem:
                self._problem = problem
                log.warning(f"{problem}. {self._port_name} keeps the previous ones.")

    def _read(self) -> Pems:
        config, authority = self._config, self._config.client_authority
        return Pems(
            config.certificate.read_bytes(),
            config.key.read_bytes(),
            authority.read_bytes() if authority else None,
        )

    def _new_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(self._config.certificate, self._config.key, password="")
        if self._config.client_authority is not None:
            context.load_verify_locations(self._config.client_authority)
            # Probes and Prometheus have no certificate, so each route decides if it needs one.
            context.verify_mode = ssl.CERT_OPTIONAL
            # As in gRPC, the CA may be an intermediate one without its root.
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    def _describe(self, error: OSError) -> str:
        paths = self._config.certificate, self._config.key, self._config.client_authority
        return f"The TLS files {', '.join(map(str, filter(None, paths)))} cannot be used: {error}"
