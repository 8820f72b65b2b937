"""The ways a call can be turned down or fail. Each API gives them its own shape."""

from collections.abc import Mapping


class CallError(Exception):
    """`kind` is TGI's error_type, and labels the metrics."""

    kind = "generation"

    def message(self, field_names: Mapping[str, str]) -> str:
        return str(self)


class InvalidRequestError(CallError):
    """No retry will help. `field` has the name it has in GenerationRequest, or in the body."""

    kind = "validation"

    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(problem)
        self.field = field

    def field_name(self, field_names: Mapping[str, str]) -> str | None:
        return self.field and field_names.get(self.field, self.field)

    def message(self, field_names: Mapping[str, str]) -> str:
        return f"`{self.field_name(field_names)}` {self}" if self.field else str(self)


class MalformedBodyError(InvalidRequestError):
    def __init__(self, problem: str) -> None:
        super().__init__(None, problem)


class BodyTooLargeError(InvalidRequestError):
    def __init__(self, limit: int) -> None:
        super().__init__(None, f"The body is over the limit of {limit} bytes (--payload-limit)")


class EncodedBodyError(InvalidRequestError):
    """Compressed bodies are not read, since their size is unknown until they are unpacked."""

    def __init__(self, header: str, encoding: str) -> None:
        problem = f"{header} {encoding[:64]!a} is not supported. Send the body uncompressed"
        super().__init__(None, problem)


class ChatTemplateError(InvalidRequestError):
    kind = "template_error"


class OverloadedError(CallError):
    kind = "overloaded"


class NotReadyError(CallError):
    kind = "healthcheck"


class GenerationError(CallError):
    """The call was fine, but the model or a shard failed it."""


class HungUpError(Exception):
    """Nobody is left to answer."""
