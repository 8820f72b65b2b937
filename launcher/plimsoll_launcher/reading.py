"""From flags and environment variables, as people really write them, to Settings."""

import ipaddress
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from plimsoll_launcher.settings import Settings, Topic, flag, spelling, variables
from plimsoll_proto.errors import StartError

# What Kubernetes puts in NAME_PORT for each Service called NAME.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_KUBERNETES_DRAIN_DELAY = 5


class Reading(NamedTuple):
    settings: Settings
    # For the log, which cannot be set up until the settings are known.
    warnings: list[str]


def read_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Reading:
    """A flag wins over its variable. Flags that were not given are None."""
    values, sources = {}, {}
    warnings: list[str] = []
    for name in Settings.model_fields:
        if found := _look_up(name, flags, environment):
            sources[name], values[name] = found
    values["hostname"] = _bind_address(
        values.get("hostname"), sources.get("hostname"), environment, warnings
    )
    if sources.get("master_addr") == "LWS_LEADER_ADDRESS" and values.get("num_nodes") == "1":
        del values["master_addr"]  # a group of one pod has nobody to meet
    if environment.get("KUBERNETES_SERVICE_HOST"):
        values.setdefault("drain_delay", _KUBERNETES_DRAIN_DELAY)
    try:
        settings = Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if not first["loc"]:
            raise StartError(f"{problem}.") from None
        name = str(first["loc"][0])
        raise StartError(f"{sources[name]} is {values[name]!r}: {problem}.") from None

    for name, source in sources.items():
        value, how, help_ = (
            getattr(settings, name),
            spelling(name),
            Settings.model_fields[name].description,
        )
        if how.topic is Topic.IGNORED:
            warnings.append(f"{source} has no effect. {help_}")
        elif how.topic is Topic.REFUSED and value:
            raise StartError(
                f"{source} asks for what Plimsoll does not have, so remove it: {help_}"
            )
    return Reading(
        settings.with_gpu_defaults() if settings.device == "cuda" else settings, warnings
    )


def _look_up(
    name: str, flags: Mapping[str, Any], environment: Mapping[str, str]
) -> tuple[str, Any] | None:
    """An empty value is as good as none: templates leave many of those."""
    if flags.get(name) not in (None, ""):
        return flag(name), flags[name]
    for key in variables(name):
        value = environment.get(key, "").strip()
        if value and not (key.endswith("PORT") and _SERVICE_LINK.match(value)):
            return key, value
    return None


def _bind_address(
    given: str | None, source: str | None, environment: Mapping[str, str], warnings: list[str]
) -> str:
    default = "0.0.0.0" if environment.get("KUBERNETES_SERVICE_HOST") else "127.0.0.1"
    if given is None:
        return default
    try:
        return str(ipaddress.ip_address(given.strip("[]")))
    except ValueError:
        # Shells and containers set the variable to the machine's name, which asks for nothing.
        # A name given in the flag does ask to be reached from outside.
        address = (
            default if source == "HOSTNAME" else "127.0.0.1" if given == "localhost" else "0.0.0.0"
        )
        warnings.append(
            f"{source} is {given!r}, which is not an IP address. Listening on {address}."
        )
        return address
