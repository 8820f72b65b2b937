"""Parses flags and environment variables into Settings."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from plimsoll_launcher.settings import hostname
from plimsoll_launcher.settings.fields import Topic, flag
from plimsoll_launcher.settings.schema import Settings, declaration, variables
from plimsoll_proto.addresses import LOOPBACK
from plimsoll_proto.errors import StartError

# What Kubernetes puts in NAME_PORT for each Service called NAME.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_KUBERNETES_DRAIN_DELAY = 5
# The image sets PORT, as TGI's does, and this to the same value. Such a PORT is only a default.
_IMAGE_PORT = "PLIMSOLL_IMAGE_PORT"


class ParsedSettings(NamedTuple):
    settings: Settings
    # Returned, not logged, because logging is configured from the settings.
    warnings: list[str]


class Given(NamedTuple):
    source: str  # the flag or variable
    value: Any


def read_settings(
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    defaults: Mapping[str, Any] | None = None,
) -> ParsedSettings:
    """A flag overrides its variables, and they override `defaults`.

    Each of `flags` is None, a value, a list if it was repeated, or a `Given` if it was translated.
    """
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
        del values["master_addr"]  # a single pod needs no rendezvous address
    if is_in_kubernetes:
        values.setdefault("drain_delay", _KUBERNETES_DRAIN_DELAY)
    for name, value in (defaults or {}).items():
        # Several nodes need a shard each.
        if name != "sharded" or values.get("num_nodes", "1") == "1":
            values.setdefault(name, value)
    if "port" not in values and (port := environment.get(_IMAGE_PORT)):
        sources["port"], values["port"] = _IMAGE_PORT, port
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
        topic, help_ = declaration(name).topic, Settings.model_fields[name].description
        if topic is Topic.IGNORED:
            warnings.append(f"{source} has no effect. {help_}")
        elif topic is Topic.REFUSED and getattr(settings, name):
            raise StartError(f"{source} is not supported, so remove it. It asks for: {help_}")
    return ParsedSettings(
        settings.with_gpu_defaults() if settings.device == "cuda" else settings, warnings
    )


def is_given(name: str, flags: Mapping[str, Any], environment: Mapping[str, str]) -> bool:
    return bool(_look_up(name, flags, environment))


def read_one(name: str, flags: Mapping[str, Any], environment: Mapping[str, str]) -> Any:
    """One setting's value, without the checks that involve other settings."""
    field = Settings.model_fields[name]
    if not (given := _look_up(name, flags, environment)):
        return field.default
    try:
        return TypeAdapter(field.rebuild_annotation()).validate_python(given[0].value)
    except ValidationError as error:
        source, value = given[0]
        raise StartError(f"{source} is {value!r}: {error.errors()[0]['msg']}.") from None


def _look_up(name: str, flags: Mapping[str, Any], environment: Mapping[str, str]) -> list[Given]:
    """The values given for a setting, in order of precedence.

    Empty values are skipped, because deployment templates leave many variables empty.
    """
    found = []
    if isinstance(translated := flags.get(name), Given):
        found.append(translated)
    elif repeats := [value for value in _flag_values(name, flags) if value != ""]:
        found.append(Given(flag(name), repeats if _is_repeatable(name) else repeats[-1]))
    for key, value in _variable_values(name, environment).items():
        if value and not _counts_as_unset(key, value, environment):
            found.append(Given(key, [value] if _is_repeatable(name) else value))
    return found


def _is_repeatable(name: str) -> bool:
    """Whether each repeat of the flag adds a value. For other flags, the last value counts."""
    return isinstance(Settings.model_fields[name].default, list)


def _flag_values(name: str, flags: Mapping[str, Any]) -> list[Any]:
    given = flags.get(name)
    repeats = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [_trim(value) if isinstance(value, str) else value for value in repeats]


def _variable_values(name: str, environment: Mapping[str, str]) -> dict[str, str]:
    keys = variables(name)
    if environment.get("MODEL_NAME", "").strip():
        keys += declaration(name).with_model_name
    return {key: _trim(environment[key]) for key in keys if key in environment}


def _trim(value: str) -> str:
    """A value read from a file may still have a byte order mark and a trailing newline."""
    return value.removeprefix("\ufeff").strip()


def _counts_as_unset(key: str, value: str, environment: Mapping[str, str]) -> bool:
    if key == "PORT" and value == environment.get(_IMAGE_PORT):
        return True
    if key.endswith("PORT"):
        return bool(_SERVICE_LINK.match(value))
    if key.endswith("NUM_GPUS"):
        return value == "0"  # a machine without GPUs still runs one shard
    if key == "HOSTNAME" and "HOST" in _variable_values("hostname", environment):
        return hostname.from_variable(value) is None  # an address in HOST beats the machine's name
    # HF_HUB_CACHE is the newer name, and huggingface_hub reads it itself.
    return key == "TRANSFORMERS_CACHE" and bool(environment.get("HF_HUB_CACHE"))


def _overridden(name: str, given: list[Given]) -> list[str]:
    """Warn when one variable overrides another, which unlike a flag may be an accident."""
    winner, *others = given
    if declaration(name).topic is Topic.IGNORED or winner.source.startswith("--"):
        return []
    return [
        f"{other.source} has no effect, because {winner.source} is set."
        for other in others
        if other.value != winner.value
    ]


def _api_keys(flags: Mapping[str, Any], environment: Mapping[str, str]) -> list[str]:
    """Refuse an empty key.

    It usually means a missing secret, and must not turn authentication off.
    """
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
    if source and source.startswith("--"):
        return hostname.from_flag(source, given)
    if address := hostname.from_variable(given):
        return address
    warnings.append(f"{source} is {given!r}, which is not an IP address. Listening on {default}.")
    return default
