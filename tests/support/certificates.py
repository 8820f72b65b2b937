"""A certificate authority for the tests, and the flags that give a server its certificate."""

import ssl
from functools import cache

import trustme


@cache
def authority():
    return trustme.CA()


def tls_flags(folder, issuer=None, client_authority=None):
    """Writes a new certificate and key each time, under the same names."""
    issued = (issuer or authority()).issue_cert("127.0.0.1", "localhost")
    pems = {"tls_cert_path": issued.cert_chain_pems[0], "tls_key_path": issued.private_key_pem}
    if client_authority:
        pems["tls_client_ca_cert_path"] = client_authority.cert_pem
    for name, pem in pems.items():
        pem.write_to_path(folder / name)
    return {name: folder / name for name in pems} | {"http_tls": True}


def client_context(identity=None, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = version
    authority().configure_trust(context)
    if identity:
        identity.configure_cert(context)
    return context
