"""Where the server listens, and who may call it."""

from functools import partial
from pathlib import Path
from typing import Self

from pydantic import FilePath, model_validator

from plimsoll_launcher.settings.fields import Topic, TopicSettings, setting
from plimsoll_launcher.settings.values import (
    Origins,
    Port,
    Route,
)
from plimsoll_proto.addresses import LOOPBACK, is_loopback

_setting = partial(setting, Topic.NETWORK)


class NetworkSettings(TopicSettings):
    hostname: str | None = _setting(
        None,
        "The IP address to listen on, or a name of this machine. A name other than localhost is "
        "ignored if it comes from the environment, because shells and containers set HOSTNAME to "
        "the machine's name. "
        "Default: 127.0.0.1, or 0.0.0.0 under Kubernetes.",
        with_model_name=("HOST",),
        metavar="ADDRESS",
    )
    port: Port = _setting(
        3000,
        "The HTTP port. 0 picks a free port. Default: 3000, or 8000 if the model is named as in "
        "vLLM.",
        variables=("PORT", "AIP_HTTP_PORT", "SAGEMAKER_BIND_TO_PORT"),
        short_flag="-p",
        metavar="PORT",
    )
    grpc_port: Port | None = _setting(
        None, "The gRPC port. Default: 8033, or a free port if 8033 is in use.", metavar="PORT"
    )
    grpc_health_port: Port | None = _setting(
        None,
        "Also serve gRPC health checks on this port, without TLS or request limits, for "
        "Kubernetes probes.",
        metavar="PORT",
    )
    tls_cert_path: FilePath | None = _setting(
        None,
        "A PEM certificate chain, for TLS on the gRPC port, and with --http-tls on both ports.",
    )
    tls_key_path: FilePath | None = _setting(None, "The private key of that certificate.")
    tls_client_ca_cert_path: FilePath | None = _setting(
        None,
        "Require clients of the TLS ports to present a certificate signed by this CA. It names "
        "their caller.",
    )
    http_tls: bool = _setting(False, "Use the TLS files on the HTTP port too.")
    api_key: list[str] = _setting(
        [],
        "Require this bearer token on every route except health, metrics, /version and the API "
        "description. Repeat the flag for several keys. Keys in the environment are accepted as "
        "well. An empty key is an error.",
        variables=("API_KEY", "VLLM_API_KEY"),
        metavar="KEY",
    )
    api_keys_file: Path | None = _setting(
        None,
        "A file of callers and their keys, with NAME: KEY on each line. Callers get equal shares "
        "of the server, and separate prefix caches. Changes take effect without a restart.",
    )
    allow_anonymous: bool = _setting(
        False, "Serve HTTP without an API key even though gRPC requires client certificates."
    )
    cors_allow_origin: Origins = _setting(
        [],
        "Allow browser requests from this origin, or from any with *. For several origins, repeat "
        "the flag or use commas.",
        metavar="ORIGIN",
    )
    compute_type: str | None = _setting(
        None, "The value of the x-compute-type response header.", has_flag=False
    )
    aip_health_route: Route | None = _setting(
        None, "Vertex AI's path for /health. An existing route keeps its meaning.", has_flag=False
    )
    aip_predict_route: Route | None = _setting(
        None, "Vertex AI's path for /vertex. An existing route keeps its meaning.", has_flag=False
    )

    @property
    def has_named_callers(self) -> bool:
        return bool(self.api_keys_file or self.tls_client_ca_cert_path)

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        pair = self.tls_cert_path, self.tls_key_path
        if any([*pair, self.tls_client_ca_cert_path, self.http_tls]) and not all(pair):
            raise ValueError("TLS needs both --tls-cert-path and --tls-key-path")
        is_guarded = self.api_key or self.api_keys_file or self.http_tls
        is_open = not (is_guarded or is_loopback(self.hostname or LOOPBACK))
        if self.tls_client_ca_cert_path and is_open and not self.allow_anonymous:
            raise ValueError(
                "Client certificates protect only gRPC, and the model would be open over HTTP. "
                "Set --api-key or --http-tls, or --allow-anonymous if something else guards the "
                "HTTP port"
            )
        return self
