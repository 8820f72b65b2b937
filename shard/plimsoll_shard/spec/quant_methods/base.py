"""What the settings of all quantization methods share: the ways in which they name layers."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import ClassVar

from pydantic import BeforeValidator

from plimsoll_proto.errors import StartError
from plimsoll_shard.spec.quantization import QuantizedFormat, Rule
from plimsoll_shard.spec.schema import Schema

ANY_LAYER = re.compile("")
_PLAIN_NAME = re.compile(r"[\w.]+")

Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Method(Schema):
    """One method's `quantization_config`."""

    # What --quantize may say of such a checkpoint. The first is the method's name.
    names: ClassVar[tuple[str, ...]]

    @abstractmethod
    def rules(self) -> Iterator[Rule]: ...

    @property
    def kv_scales_are_for_fp8(self) -> bool:
        return True


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise StartError(
            f"The quantization settings name layers by {pattern!r}, which is not a regular "
            f"expression: {error}."
        ) from None


def _regex_or_glob(name: str) -> str:
    """transformers reads these as regular expressions, and people also write globs."""
    with_plain_dots = re.sub(r"(?<!\\)\.(?![*+?])", r"\\.", name)
    return re.sub(r"(?<![.)\]])\*", ".*", with_plain_dots)


def module_rules(
    names: Collection[str],
    quantized: QuantizedFormat | None,
    to_regex: Callable[[str], str] = _regex_or_glob,
) -> Iterator[Rule]:
    """As for `modules_to_not_convert`. They match whole parts, so `gate` is not `gate_proj`."""
    if plain := frozenset(name.strip(".") for name in names if _PLAIN_NAME.fullmatch(name)):
        yield Rule(plain, quantized)
    others = [
        compile_pattern(to_regex(x)).pattern for x in names if x and x.strip(".") not in plain
    ]
    if others:
        either = "|".join(others)
        yield Rule(compile_pattern(rf"(?:.*\.)?(?:{either})(?:(?<=\.)|\.|$)"), quantized)
