"""Where traces go, by the flags and OpenTelemetry's variables. Importing this loads none of it."""

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from plimsoll_proto.errors import StartError

_HTTP_PORT, _HTTP_PATH = 4318, "/v1/traces"


class Collector(NamedTuple):
    url: str
    speaks_http: bool


def find_collector(flag: str | None, environment: Mapping[str, str]) -> Collector | None:
    """None if traces are off."""

    def variable(name: str) -> str:
        return environment.get(f"OTEL_{name}", "").strip()

    whole = variable("EXPORTER_OTLP_TRACES_ENDPOINT")
    url = flag or whole or variable("EXPORTER_OTLP_ENDPOINT")
    exporters = (variable("TRACES_EXPORTER") or "otlp").lower()
    if not url or variable("SDK_DISABLED").lower() == "true" or "otlp" not in exporters:
        return None
    given, url = url, url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        looks_like_http = parts.port == _HTTP_PORT or parts.path.endswith(_HTTP_PATH)
    except ValueError:
        problem = f"The OTLP endpoint {given!r} is not a URL such as http://collector:4317."
        raise StartError(problem) from None
    protocol = variable("EXPORTER_OTLP_TRACES_PROTOCOL") or variable("EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "grpc", "http/protobuf"):
        raise StartError(f"The OTLP protocol is {protocol!r}. Use grpc or http/protobuf.")
    if protocol == "grpc" or not (protocol or looks_like_http):
        # Without a scheme, the exporter goes by OTEL_EXPORTER_OTLP_INSECURE.
        return Collector(url if flag else given, speaks_http=False)
    is_whole = parts.path.endswith(_HTTP_PATH) or (whole and not flag)
    return Collector(url if is_whole else url.rstrip("/") + _HTTP_PATH, speaks_http=True)
