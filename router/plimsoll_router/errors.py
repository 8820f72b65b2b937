"""The ways in which a request can be refused or fail. Each API gives them its own shape."""

from collections.abc import Mapping


class RequestError(Exception):
    """Its text goes to the log as well as to the client, so it never quotes the request."""

    # TGI's error_type.
    kind = "generation"
    # The `reason` label of plimsoll_refused_requests_total. None if the request was accepted.
    reason: str | None = None
    # The HTTP status, unless an API has its own rule.
    status = 424

    def message(self, field_names: Mapping[str, str]) -> str:
        """What the client is told. `field_names` gives an API's own names for fields."""
        return str(self)


class InvalidRequestError(RequestError):
    """No retry will help. `field` has the name that it has in GenerationRequest, or in the body.

    `detail` follows the problem in the client's message. It is not logged, so it is the place for
    anything that may quote the request.
    """

    kind, reason, status = "validation", "invalid_request", 400

    def __init__(self, field: str | None, problem: str, detail: str = "") -> None:
        super().__init__(problem)
        self.field, self.detail = field, detail

    def field_name(self, field_names: Mapping[str, str]) -> str | None:
        return self.field and field_names.get(self.field, self.field)

    def message(self, field_names: Mapping[str, str]) -> str:
        problem = f"{self}: {self.detail}" if self.detail else str(self)
        return f"`{self.field_name(field_names)}` {problem}" if self.field else problem


class ContextLengthError(InvalidRequestError):
    reason = "context_length_exceeded"


class PromptTooLongError(ContextLengthError):
    """`tokens` is None for a prompt so far over the limit that it was not counted."""

    def __init__(self, problem: str, tokens: int | None, limit: int) -> None:
        super().__init__("prompts", problem)
        self.tokens, self.limit = tokens, limit


class ChatTemplateError(InvalidRequestError):
    kind, reason = "template_error", "chat_template"


class ImageError(InvalidRequestError):
    """An image cannot be fetched or decoded, or is past a limit."""

    def __init__(self, problem: str, detail: str = "") -> None:
        super().__init__("image", problem, detail)


class MalformedBodyError(InvalidRequestError):
    reason = "malformed_body"

    def __init__(self, problem: str) -> None:
        super().__init__(None, problem)


class BodyTooLargeError(InvalidRequestError):
    reason, status = "body_too_large", 413

    def __init__(self, limit: int, image_limit: int = 0) -> None:
        problem = f"The body is over the limit of {limit} bytes (--payload-limit)"
        if image_limit:
            problem += f", plus {image_limit} bytes of images in base64 (--max-image-bytes)"
        super().__init__(None, problem)


class EncodedBodyError(InvalidRequestError):
    """Compressed bodies are not read, since their size is unknown until they are unpacked."""

    reason, status = "encoded_body", 415

    def __init__(self, header: str, encoding: str) -> None:
        problem = f"{header} {encoding[:64]!a} is not supported. Send the body uncompressed"
        super().__init__(None, problem)


class MalformedHttpError(RequestError):
    kind, reason, status = "validation", "malformed_http", 400


class UnauthorizedError(RequestError):
    kind, reason, status = "validation", "unauthorized", 401


class ForbiddenOriginError(RequestError):
    kind, reason, status = "validation", "forbidden_origin", 403


class NotFoundError(InvalidRequestError):
    reason, status = "not_found", 404


class MethodNotAllowedError(InvalidRequestError):
    reason, status = "method_not_allowed", 405


class ClientTimeoutError(RequestError):
    kind, reason, status = "validation", "client_timeout", 408


class HeadersTooLargeError(RequestError):
    kind, reason, status = "validation", "headers_too_large", 431


class OverloadedError(RequestError):
    kind, reason, status = "overloaded", "overloaded", 429


class UnavailableError(RequestError):
    """The server is loading or stopping, or a part that this request needs is restarting."""

    kind, reason, status = "healthcheck", "unavailable", 503


class GenerationError(RequestError):
    """The request was accepted, but the model failed it."""


class ServerStoppedError(GenerationError):
    """The server failed or was shut down. Another replica can serve the request.

    vllm-router retries a 503, and passes a 424 on to the client.
    """

    status = 503


class HungUpError(Exception):
    """The client has disconnected, so there is no response to send."""


def _reasons(kind: type[RequestError]) -> list[str]:
    own = [kind.reason] if kind.reason else []
    return own + [reason for subclass in kind.__subclasses__() for reason in _reasons(subclass)]


REFUSAL_REASONS = sorted(set(_reasons(RequestError)))
