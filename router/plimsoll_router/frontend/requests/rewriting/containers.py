"""Rewrites `propertyNames` and `uniqueItems`, which llguidance lacks, with keywords that it has."""

from collections.abc import Callable
from itertools import permutations
from typing import Any

from plimsoll_router.frontend.requests.rewriting.budget import Budget, RewriteError
from plimsoll_router.frontend.requests.rewriting.characters import escaped
from plimsoll_router.frontend.requests.rewriting.document import (
    MAX_DEPTH,
    Document,
    Schema,
    common_types,
    listed_values,
)
from plimsoll_router.frontend.requests.rewriting.patterns import NO_TEXT, one_pattern
from plimsoll_router.frontend.requests.string_rules import FORMATS

# The names that are allowed, a pattern for them, or None for all.
_Names = list[str] | str | None
_LISTING = {"type", "const", "enum"}
_UNREADABLE = {"oneOf", "not", "if", "$dynamicRef"}
_OF_PROPERTIES = ("properties", "patternProperties", "additionalProperties")
# Enough for every order of five values. The parser follows all of them at once.
_MAX_ARRAYS = 400


def with_names(
    document: Document, result: dict[str, Any], names: Schema, shared: Callable[[Schema], Schema]
) -> dict[str, Any]:
    """Restricts an adjusted schema's keys. `shared` gives a short schema that equals a long one."""
    budget = Budget()
    allowed = _names(document, names, budget, 0)
    if allowed is None:
        return result
    named, by_pattern = result.get("properties", {}), result.get("patternProperties", {})
    others = result.get("additionalProperties", True)
    others = {} if others is True else others
    rest = {key: value for key, value in result.items() if key not in _OF_PROPERTIES}
    if isinstance(allowed, list) and not by_pattern:
        budget.spend(sum(len(name) + 32 for name in allowed))
        others = shared(others)
        properties = {name: named.get(name, others) for name in allowed}
        order = [name for name in named if name in properties]
        properties = dict.fromkeys(order) | properties
        return rest | {"properties": properties, "additionalProperties": False}
    pattern = _as_pattern(allowed, budget)
    properties = {
        name: value
        for name, value in named.items()
        if one_pattern([pattern, _as_pattern([name], budget)], [], budget) != NO_TEXT
    }
    # A named property would have to match the schema for the others too, once that has a pattern.
    taken = [*by_pattern, *([_as_pattern(list(properties), budget)] if properties else [])]
    pairs = [(one_pattern([pattern, p], [], budget), value) for p, value in by_pattern.items()]
    pairs.append((one_pattern([pattern], taken, budget), others))
    budget.spend(sum(len(key) for key, _ in pairs))
    patterns = by_distinct_patterns([pair for pair in pairs if pair[0] != NO_TEXT])
    rest |= {"properties": properties} if properties else {}
    return rest | {"patternProperties": patterns, "additionalProperties": False}


def by_distinct_patterns(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise RewriteError("two of its patterns are the same")
    return result


def _names(document: Document, schema: Schema, budget: Budget, depth: int) -> _Names:
    parts = document.parts(schema, budget)
    if depth > MAX_DEPTH or any(part.keys() & _UNREADABLE for part in parts):
        raise RewriteError("it has a keyword that cannot be enforced")
    if "string" not in common_types(parts):
        return []
    terms: list[_Names] = []
    if (values := listed_values(parts, budget)) is not None:
        terms.append([value for value in values.values() if isinstance(value, str)])
    has_pattern = any("pattern" in part for part in parts)
    for part in parts:
        terms.append(part.get("pattern"))
        # Beside a pattern, a format only names it, and the two together are too large.
        if "format" in part and not has_pattern:
            terms.append(f"^(?:{FORMATS[part['format']]})$")
        if part.get("minLength") or "maxLength" in part:
            terms.append(f"^[^]{{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$")
        if "anyOf" in part:
            options = [_names(document, branch, budget, depth + 1) for branch in part["anyOf"]]
            terms.append(_union(options, budget))
    given = [term for term in terms if term is not None]
    if len(given) > 1:
        return one_pattern([_as_pattern(term, budget) for term in given], [], budget)
    return given[0] if given else None


def _union(options: list[_Names], budget: Budget) -> _Names:
    given = [option for option in options if option is not None]
    if len(given) < len(options):
        return None
    if all(isinstance(option, list) for option in given):
        return [name for option in given for name in option]
    return "|".join(f"(?:{one_pattern([_as_pattern(o, budget)], [], budget)})" for o in given)


def _as_pattern(names: list[str] | str, budget: Budget) -> str:
    if isinstance(names, str):
        return names
    budget.spend(len(names) + sum(map(len, names)))
    return f"^(?:{'|'.join(map(escaped, names))})$" if names else NO_TEXT


def unique_arrays(document: Document, keywords: dict[str, Any]) -> list[list[Any]]:
    """Every array that has no item twice, if the items come from a short list."""
    budget = Budget()
    parts = document.parts(keywords.get("items", True), budget)
    if common_types(parts) <= {"boolean", "null"}:
        parts.append({"enum": [False, True, None]})
    values = listed_values(parts, budget)
    if values is None or "prefixItems" in keywords or any(p.keys() - _LISTING for p in parts):
        raise RewriteError("its items are not listed")
    if any(isinstance(value, dict | list) for value in values.values()):
        raise RewriteError("its items are containers")
    arrays: list[list[Any]] = []
    longest = min(len(values), keywords.get("maxItems", len(values)))
    for length in range(keywords.get("minItems", 0), longest + 1):
        for array in permutations(values.values(), length):
            budget.spend(sum(len(str(item)) + 4 for item in array))
            arrays.append(list(array))
            if len(arrays) > _MAX_ARRAYS:
                raise RewriteError("its items have too many orders")
    return arrays
