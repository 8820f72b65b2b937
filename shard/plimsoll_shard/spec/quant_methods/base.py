"""What the settings of all quantization methods share: the ways in which they name layers."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator

from plimsoll_shard.spec.quantization import QuantizedFormat, Rule
from plimsoll_shard.spec.schema import Schema

ANY_LAYER = re.compile("")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """For a validator, which reports a ValueError as the key's problem."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"but {pattern!r} is not a regular expression: {error}") from None


def whole_parts(pattern: str) -> re.Pattern[str]:
    """Matches whole parts of a dotted name, so that `gate` does not match `gate_proj`."""
    return compile_pattern(rf"(?:.*\.)?(?:{pattern})(?:(?<=\.)|\.|$)")


def _module_pattern(name: str) -> re.Pattern[str]:
    """transformers reads these as regular expressions, and people also write globs."""
    with_plain_dots = re.sub(r"(?<!\\)\.(?![*+?])", r"\\.", name)
    return whole_parts(re.sub(r"(?<![.)\]])\*", ".*", with_plain_dots))


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Lower = BeforeValidator(_lower)
# As in `modules_to_not_convert`. Each is a pattern once it has been read.
ModuleNames = Annotated[list[str], AfterValidator(lambda names: list(map(_module_pattern, names)))]


def rules_for(patterns: Iterable[Any], quantized: QuantizedFormat | None) -> Iterator[Rule]:
    return (Rule(pattern, quantized) for pattern in patterns)


class Method(Schema):
    """One method's `quantization_config`."""

    # What --quantize may say of such a checkpoint. The first is the method's name.
    names: ClassVar[tuple[str, ...]]

    @abstractmethod
    def rules(self) -> Iterator[Rule]: ...

    @property
    def has_other_kv_scales(self) -> bool:
        """Whether the checkpoint's KV cache scales are for another type than FP8."""
        return False
