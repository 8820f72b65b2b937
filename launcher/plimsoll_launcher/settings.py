"""Every setting, once: its flag, variable, default and help all come from here.

A flag's environment variable is its name in upper snake case, as in TGI. The flag wins.
"""

import ipaddress
import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from plimsoll_proto.errors import StartError
from plimsoll_proto.logs import LogConfig
from plimsoll_proto.sizes import parse_size
from plimsoll_router.config import Caps

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}
# What Kubernetes puts in NAME_PORT for each Service called NAME.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _memory(value: Any) -> Any:
    """vLLM's --swap-space counts GiB, so a small bare number is not taken as bytes."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+", value) and 0 < float(value) < 4096:
        raise ValueError(f"needs a unit, as in {value}GiB")
    return _size(value)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Bytes = Annotated[int, BeforeValidator(_size)]
Memory = Annotated[int, BeforeValidator(_memory)]
Lower = BeforeValidator(_lower)
Kernels = Literal["auto", "avx512_bf16", "avx512", "avx2", "portable", "reference"]


def _setting(default: Any, help_: str, variables: tuple[str, ...] = (), **limits: Any) -> Any:
    extra: dict[str, Any] = {"variables": list(variables)} if variables else {}
    return Field(default, description=help_, json_schema_extra=extra, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    model_id: str = _setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "A model on the Hugging Face Hub, or a folder."
    )
    revision: str | None = _setting(None, "The model's branch, tag or commit on the Hub.")
    served_model_name: str | None = _setting(None, "The model's name in replies. Default: its id.")
    num_shard: int = _setting(1, "How many tensor-parallel shards to run.", ge=1)
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], Lower] = _setting(
        "auto", "Of weights and KV cache: bfloat16, float16, float32, or auto for the checkpoint's."
    )
    kernels: Annotated[Kernels, Lower] = _setting(
        "auto",
        "Force avx512_bf16, avx512, avx2 or portable kernels, or plain torch with reference.",
        variables=("PLIMSOLL_KERNELS",),
    )

    hostname: str | None = _setting(
        None, "The IP address to listen on. Default: 127.0.0.1, or 0.0.0.0 under Kubernetes."
    )
    port: int = _setting(3000, "The HTTP port; 0 takes a free one.", ge=0, le=65535)

    memory_limit: Memory | None = _setting(
        None, "The most that all processes together may use, such as 1.5GiB.", gt=0
    )
    swap_space: Memory = _setting(0, "Host memory for the KV blocks of parked requests.", ge=0)
    max_total_tokens: int | None = _setting(
        None, "The limit on prompt plus output. Default: the model's, or what fits.", ge=2
    )
    max_input_tokens: int | None = _setting(
        None, "The limit on a prompt. Default: one less than the total.", ge=1
    )
    max_batch_total_tokens: int | None = _setting(
        None, "A cap on the KV pool. Default: what warmup finds room for.", ge=2
    )
    max_batch_prefill_tokens: int = _setting(
        512, "The tokens in one step. Longer prompts are computed in chunks.", ge=1
    )
    max_batch_size: int = _setting(256, "The most sequences that run at once.", ge=1)
    prefix_caching: bool = _setting(
        True,
        "Reuse the KV blocks of prompts that begin alike.",
        variables=("PREFIX_CACHING", "USE_PREFIX_CACHING"),
    )

    max_concurrent_requests: int = _setting(
        1024, "Calls queued or running. Any more get status 429.", ge=1
    )
    max_client_batch_size: int = _setting(512, "The most prompts in one call.", ge=1)
    max_best_of: int = _setting(16, "The limit on best_of and n.", ge=1)
    max_stop_sequences: int = _setting(16, "The most stop strings in one call.", ge=0)
    max_top_n_tokens: int = _setting(20, "The most alternatives reported for a token.", ge=0)
    payload_limit: Bytes = _setting(2_000_000, "The largest request body, in bytes.", gt=0)
    client_timeout: float = _setting(
        60, "Seconds that a client may take to send a request, or leave a reply unread.", gt=0
    )
    graceful_termination_timeout: float = _setting(
        90, "Seconds that running requests get to finish after SIGTERM.", ge=0
    )

    json_output: bool = _setting(False, "Write the log as JSON lines.")
    log_level: str = _setting("info", "debug, info, warn or error.")

    @model_validator(mode="after")
    def _check_limits_agree(self) -> Self:
        for smaller, larger, gap in (
            ("max_input_tokens", "max_total_tokens", 1),
            ("max_input_tokens", "max_batch_total_tokens", 1),
            ("max_total_tokens", "max_batch_total_tokens", 0),
        ):
            low, high = getattr(self, smaller), getattr(self, larger)
            if low and high and low + gap > high:
                relation = "less than" if gap else "at most"
                raise ValueError(
                    f"{flag(smaller)} ({low}) must be {relation} {flag(larger)} ({high})"
                )
        return self

    @property
    def caps(self) -> Caps:
        return Caps(**{name: getattr(self, name) for name in Caps.__annotations__})

    @property
    def logs(self) -> LogConfig:
        # TGI takes a filter such as "info,text_generation_router=debug".
        words = [word.strip() for word in self.log_level.lower().split(",")]
        level = next((_LEVELS[word] for word in words if word in _LEVELS), logging.INFO)
        return LogConfig(level, self.json_output)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variables(name: str) -> list[str]:
    extra: Any = Settings.model_fields[name].json_schema_extra
    return list(extra.get("variables", [name.upper()]))


def read_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    """Flags that were not given are None. An empty variable is as good as unset."""
    values, sources = {}, {}
    for name in Settings.model_fields:
        given = [(flag(name), flags.get(name))]
        given += [(key, environment.get(key, "").strip() or None) for key in variables(name)]
        for source, value in given:
            if value is not None and not (source.endswith("PORT") and _SERVICE_LINK.match(value)):
                values[name], sources[name] = value, source
                break
    values["hostname"] = _bind_address(values.get("hostname"), sources.get("hostname"), environment)
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if not first["loc"]:
            raise StartError(f"{problem}.") from None
        name = str(first["loc"][0])
        raise StartError(f"{sources[name]} is {values[name]!r}: {problem}.") from None


def _bind_address(given: str | None, source: str | None, environment: Mapping[str, str]) -> str:
    """Shells and containers set HOSTNAME to the machine's name, which is not meant for us."""
    if given == "localhost" and source != "HOSTNAME":
        return "127.0.0.1"
    try:
        return str(ipaddress.ip_address((given or "").strip("[]")))
    except ValueError:
        if given is not None and source != "HOSTNAME":
            raise StartError(f"{source} is {given!r}: it must be an IP address.") from None
    return "0.0.0.0" if environment.get("KUBERNETES_SERVICE_HOST") else "127.0.0.1"
