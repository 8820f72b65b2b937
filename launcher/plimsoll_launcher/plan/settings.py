"""The settings of a `serve` command line, as far as they bear on memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plimsoll_launcher.settings import Settings, Topic, declaration, variables
from plimsoll_launcher.settings.parsing import is_given, read_one, read_settings

# They need files, secrets or addresses that the planning machine may not have.
_ELSEWHERE = {
    "chat_template",
    "tokenizer_config_path",
    *(
        name
        for name in Settings.model_fields
        if declaration(name).topic in (Topic.NETWORK, Topic.NODES)
    ),
}
_NAME_CALLERS = "api_keys_file", "tls_client_ca_cert_path"


def read_plan_settings(
    flags: Mapping[str, Any], environment: Mapping[str, str], defaults: Mapping[str, Any]
) -> Settings:
    keys = {
        key for name in _ELSEWHERE for key in (*variables(name), *declaration(name).with_model_name)
    }
    settings = read_settings(
        {name: value for name, value in flags.items() if name not in _ELSEWHERE},
        {key: value for key, value in environment.items() if key not in keys},
        defaults,
    ).settings
    # Telling callers apart takes memory, and so does TLS, whatever is in their files.
    named = {name: Path() for name in _NAME_CALLERS if is_given(name, flags, environment)}
    counted = {name: read_one(name, flags, environment) for name in ("http_tls", "num_nodes")}
    return settings.model_copy(update=named | counted)
