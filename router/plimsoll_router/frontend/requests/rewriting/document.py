"""A client's schema as the rewrites read it."""

from typing import Any

from plimsoll_router.frontend.requests.rewriting.budget import Budget, RewriteError
from plimsoll_router.frontend.requests.rewriting.keywords import keywords_of, type_of, types_of
from plimsoll_router.frontend.requests.rewriting.references import References

Schema = dict[str, Any] | bool
# References may form a cycle.
MAX_DEPTH = 16


class Document:
    def __init__(self, field: str, root: dict[str, Any], is_strict: bool = True) -> None:
        self._field, self._is_strict = field, is_strict
        self.references = References(root)
        # Each schema is kept, so that no other takes its id.
        self._read: dict[int, tuple[Schema, dict[str, Any]]] = {}

    def keywords(self, schema: Schema) -> dict[str, Any]:
        """Read once, however many references lead to it. The caller must not change them."""
        if isinstance(schema, bool):
            return {} if schema else {"enum": []}
        if id(schema) not in self._read:
            self._read[id(schema)] = schema, keywords_of(self._field, schema, self._is_strict)
        return self._read[id(schema)][1]

    def parts(self, schema: Schema, budget: Budget, depth: int = 0) -> list[dict[str, Any]]:
        """The keywords of it and of all that it includes by `$ref` and `allOf`, without those."""
        budget.spend()
        if depth > MAX_DEPTH:
            raise RewriteError("it is nested too deeply")
        own = dict(self.keywords(schema))
        included = own.pop("allOf", [])
        if isinstance(schema, dict) and own.pop("$ref", None) is not None:
            target = self.references.target(schema)
            if target is None:
                raise RewriteError("it has a reference without a target")
            included = [target, *included]
        return [own, *(part for i in included for part in self.parts(i, budget, depth + 1))]


def identity(value: Any) -> tuple[str, Any]:
    """Equal for equal JSON values, such as 1 and 1.0 but not true, and for any two containers."""
    return type_of(value), None if isinstance(value, dict | list) else value


def listed_values(parts: list[dict[str, Any]], budget: Budget) -> dict[tuple[str, Any], Any] | None:
    """What `const`, `enum` and `type` allow, by identity. None if neither of the first is there."""
    lists = [part["enum"] for part in parts if "enum" in part]
    lists += [[part["const"]] for part in parts if "const" in part]
    if not lists:
        return None
    budget.spend(sum(map(len, lists)))
    types = common_types(parts)
    common = set.intersection(*(set(map(identity, values)) for values in lists))
    pairs = ((identity(value), value) for value in lists[0])
    return {key: value for key, value in pairs if key in common and key[0] in types}


def common_types(parts: list[dict[str, Any]]) -> frozenset[str]:
    return frozenset.intersection(*map(types_of, parts))
