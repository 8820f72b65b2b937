"""Reads generation_config.json. Every key that changes the output is either honoured or refused."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from plimsoll_proto.errors import StartError
from plimsoll_router.config import MAX_STOP_CHARACTERS
from plimsoll_shard.spec.config_file import CONFIG_FILE, read_json, with_text_keys, without_nulls

FILE_NAME = "generation_config.json"
_FLAG = "--override-generation-config"
_REMEDY = "Pass --generation-config a copy without that key, or `none` to ignore the defaults."

# transformers implements these keys and Plimsoll does not. Each maps to the value that disables it.
_NOT_IMPLEMENTED: dict[str, object] = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": [],
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "forced_eos_token_id": [],
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "watermarking_config": {},
}

_OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Fraction = Annotated[float, Field(gt=0, le=1)]


class GenerationConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    eos_token_id: Annotated[list[int], _OneOrMany] = []
    suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []

    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: _Fraction | None = None
    typical_p: _Fraction | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    max_tokens: int | None = Field(None, ge=1, alias="max_new_tokens")
    min_tokens: int | None = Field(None, ge=0, alias="min_new_tokens")
    stop: Annotated[list[_Stop], _OneOrMany] | None = Field(None, alias="stop_strings")

    @property
    def banned_tokens(self) -> set[int]:
        # As in transformers, a bad word does not ban the end token.
        bad_words = {token for word in self.bad_words_ids for token in word}
        return {*self.suppress_tokens, *(bad_words - set(self.eos_token_id))}

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        others = {"eos_token_id", "suppress_tokens", "bad_words_ids", "do_sample"}
        defaults = self.model_dump(exclude_none=True, exclude=others)
        return defaults | ({"temperature": 0} if self.do_sample is False else {})


class _File(NamedTuple):
    name: str
    values: dict[str, Any]


def read_generation_config(
    folder: Path, choice: str, overrides: dict[str, Any]
) -> tuple[GenerationConfig, bool]:
    """`choice` is --generation-config. Also returns whether such a file sets eos_token_id."""
    model = _read(folder / CONFIG_FILE, CONFIG_FILE)
    if os.path.lexists(folder / FILE_NAME):
        own = _read(folder / FILE_NAME, FILE_NAME)
    else:
        # Older checkpoints keep these in config.json, where do_sample is only a saved default.
        own = _File(CONFIG_FILE, without_nulls(model.values | {"do_sample": None}))
    end_tokens = own.values.get(
        "eos_token_id", with_text_keys(model.values).get("eos_token_id", [])
    )
    if choice.lower() == "auto":
        chosen = own
    elif choice.lower() in ("none", "vllm"):
        chosen = _File(own.name, {})
    else:
        path = Path(choice).expanduser()
        if not path.exists():
            raise StartError(f"--generation-config is {choice!r}, but there is no such file.")
        path = path / FILE_NAME if path.is_dir() else path
        chosen = _read(path, str(path))
    names_end_tokens = any(
        "eos_token_id" in file.values and file.name != CONFIG_FILE for file in (own, chosen)
    )
    values = {"eos_token_id": end_tokens} | chosen.values
    if "temperature" in overrides and values.get("do_sample") is False:
        del values["do_sample"]  # or the file would turn that temperature into 0
    values = without_nulls(values | _checked(overrides))
    return _validate(
        values, chosen.name, overrides
    ), names_end_tokens or "eos_token_id" in overrides


def _checked(overrides: dict[str, Any]) -> dict[str, Any]:
    """A file has many keys that are not about sampling. In the flag, such a key is a mistake."""
    known = {field.alias or name for name, field in GenerationConfig.model_fields.items()}
    if "max_new_tokens" in overrides:
        raise StartError(
            f"{_FLAG} sets max_new_tokens, which in vLLM caps every request. Plimsoll has no such "
            "cap, other than --max-total-tokens. For a default, put it in --generation-config."
        )
    if unknown := sorted(overrides.keys() - known - _NOT_IMPLEMENTED.keys()):
        keys = ", ".join(sorted(known - {"max_new_tokens"}))
        raise StartError(f"{_FLAG} sets {unknown[0]}, which is not one of {keys}.")
    return overrides


def _read(path: Path, name: str) -> _File:
    return _File(name, without_nulls(read_json(path)))


def _validate(values: dict[str, Any], file: str, overrides: dict[str, Any]) -> GenerationConfig:
    def refusal(key: str, problem: str) -> StartError:
        value = json.dumps(values[key])
        shown = value if len(value) <= 80 else f"{value[:80]}..."
        if key in overrides:
            return StartError(f"{_FLAG} sets {key} to {shown}, {problem}.")
        return StartError(f"{file} sets {key} to {shown}, {problem}. {_REMEDY}")

    # min_length 1 has no effect, since every prompt has a token. penalty_alpha applies only to
    # greedy decoding, and the cutoffs only to sampling.
    inactive = {"min_length"} if values.get("min_length") == 1 else set()
    inactive |= (
        {"penalty_alpha"} if values.get("do_sample") else {"epsilon_cutoff", "eta_cutoff", "top_h"}
    )
    for key, off in _NOT_IMPLEMENTED.items():
        if key not in inactive and values.get(key, off) != off:
            raise refusal(key, "which changes the output, and which Plimsoll does not implement")
    try:
        config = GenerationConfig.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise refusal(str(first["loc"][0]), first["msg"].replace("Input", "but it")) from None
    if any(len(word) > 1 for word in config.bad_words_ids):
        raise refusal("bad_words_ids", "but Plimsoll bans only words of one token")
    return config
