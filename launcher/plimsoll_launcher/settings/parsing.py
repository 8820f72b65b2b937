"""From flags and environment variables, as people really write them, to Settings."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from plimsoll_launcher.settings import hostname
from plimsoll_launcher.settings.schema import (
    Settings,
    Topic,
    flag,
    is_repeatable,
    spelling,
    variables,
)
from plimsoll_proto.addresses import LOOPBACK
from plimsoll_proto.errors import StartError

# What Kubernetes puts in NAME_PORT for each Service called NAME.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_KUBERNETES_DRAIN_DELAY = 5


class Reading(NamedTuple):
    settings: Settings
    # For the log, which cannot be set up until the settings are known.
    warnings: list[str]


class _Given(NamedTuple):
    source: str  # the flag or variable
    value: Any


def read_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Reading:
    """A flag wins over its variable. Each flag is None, a value, or the values of its repeats."""
    values, sources = {}, {}
    warnings: list[str] = []
    for name in Settings.model_fields:
        if name != "api_key" and (given := _look_up(name, flags, environment)):
            sources[name], values[name] = given[0]
            warnings += _overridden(name, given)
    values["api_key"] = _api_keys(flags, environment)
    is_in_kubernetes = bool(environment.get("KUBERNETES_SERVICE_HOST"))
    values["hostname"] = _bind_address(
        values.get("hostname"), sources.get("hostname"), is_in_kubernetes, warnings
    )
    if sources.get("master_addr") == "LWS_LEADER_ADDRESS" and values.get("num_nodes") == "1":
        del values["master_addr"]  # a group of one pod has nobody to meet
    if is_in_kubernetes:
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
        topic, help_ = spelling(name).topic, Settings.model_fields[name].description
        if topic is Topic.IGNORED:
            warnings.append(f"{source} has no effect. {help_}")
        elif topic is Topic.REFUSED and getattr(settings, name):
            raise StartError(
                f"{source} asks for what Plimsoll does not have, so remove it: {help_}"
            )
    return Reading(
        settings.with_gpu_defaults() if settings.device == "cuda" else settings, warnings
    )


def _look_up(name: str, flags: Mapping[str, Any], environment: Mapping[str, str]) -> list[_Given]:
    """In order of precedence. An empty value is as good as none: templates leave many of those."""
    found = []
    if repeats := [value for value in _flag_values(name, flags) if value != ""]:
        found.append(_Given(flag(name), repeats if is_repeatable(name) else repeats[-1]))
    for key, value in _variable_values(name, environment).items():
        if value and not _asks_for_nothing(key, value, environment):
            found.append(_Given(key, [value] if is_repeatable(name) else value))
    return found


def _flag_values(name: str, flags: Mapping[str, Any]) -> list[Any]:
    given = flags.get(name)
    repeats = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [_trim(value) if isinstance(value, str) else value for value in repeats]


def _variable_values(name: str, environment: Mapping[str, str]) -> dict[str, str]:
    keys = variables(name)
    if environment.get("MODEL_NAME", "").strip():
        keys += spelling(name).with_model_name
    return {key: _trim(environment[key]) for key in keys if key in environment}


def _trim(value: str) -> str:
    """A value that came from a file may still have its byte order mark and its line's end."""
    return value.removeprefix("\ufeff").strip()


def _asks_for_nothing(key: str, value: str, environment: Mapping[str, str]) -> bool:
    if key.endswith("PORT"):
        return bool(_SERVICE_LINK.match(value))
    if key.endswith("NUM_GPUS"):
        return value == "0"  # a machine without GPUs still runs one shard
    if key == "HOSTNAME" and "HOST" in _variable_values("hostname", environment):
        return hostname.from_variable(value) is None  # the machine's name gives way to an address
    if key == "KV_CACHE_DTYPE":
        return value.lower() == "auto"  # vLLM's word for the model's own type
    # huggingface_hub reads the newer name by itself.
    return key == "TRANSFORMERS_CACHE" and bool(environment.get("HF_HUB_CACHE"))


def _overridden(name: str, given: list[_Given]) -> list[str]:
    """A flag is meant to override a variable. One variable that overrides another may not be."""
    winner, *others = given
    if spelling(name).topic is Topic.IGNORED or winner.source == flag(name):
        return []
    return [
        f"{other.source} has no effect, because {winner.source} is set."
        for other in others
        if other.value != winner.value
    ]


def _api_keys(flags: Mapping[str, Any], environment: Mapping[str, str]) -> list[str]:
    """An empty key is a secret that failed to arrive, and not a wish to let everyone in."""
    given = [(flag("api_key"), key) for key in _flag_values("api_key", flags)]
    given += _variable_values("api_key", environment).items()
    for source, key in given:
        if not key:
            raise StartError(
                f"{source} is set but empty. Give it a key, or remove it to serve without one."
            )
        if "\n" in key or "\r" in key:
            raise StartError(
                f"{source} has several lines, which no client could send. For several keys, "
                "repeat --api-key."
            )
    return list(dict.fromkeys(key for _, key in given))


def _bind_address(
    given: str | None, source: str | None, is_in_kubernetes: bool, warnings: list[str]
) -> str:
    default = "0.0.0.0" if is_in_kubernetes else LOOPBACK
    if given is None:
        return default
    if source == flag("hostname"):
        return hostname.from_flag(given)
    if address := hostname.from_variable(given):
        return address
    warnings.append(f"{source} is {given!r}, which is not an IP address. Listening on {default}.")
    return default
