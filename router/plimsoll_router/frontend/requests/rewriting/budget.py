"""Bounds the rewrites whose work or result could grow faster than the schema does."""

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.text.allowance import current_allowance
from plimsoll_router.frontend.text.cancellation import raise_if_cancelled

_MAX_STEPS_OF_ONE_REWRITE = 100_000


class RewriteError(ValueError):
    """Why a keyword cannot be rewritten. It is then left for llguidance to refuse."""


class Budget:
    """The steps of one rewrite. They are also charged to the request, as is the text it adds."""

    def __init__(self) -> None:
        raise_if_cancelled()
        self._allowance = current_allowance()
        self._left = _MAX_STEPS_OF_ONE_REWRITE

    def spend(self, steps: int = 1) -> None:
        if steps > self._left:
            raise RewriteError("it is too complex")
        self._left -= steps
        self._allowance.schema_steps_left -= steps
        if self._allowance.schema_steps_left < 0:
            self._allowance.is_exceeded = True
            raise InvalidRequestError(
                None,
                "The request's JSON schemas are too complex. They have too many `oneOf`, "
                "`propertyNames`, `uniqueItems` and patterns that look ahead",
            )
