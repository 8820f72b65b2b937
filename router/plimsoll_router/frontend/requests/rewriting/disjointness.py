"""Proves that no value matches two branches of a `oneOf`, which then is an `anyOf`."""

from itertools import combinations
from typing import Any, NamedTuple

from plimsoll_router.frontend.requests.rewriting.budget import Budget, RewriteError
from plimsoll_router.frontend.requests.rewriting.document import (
    MAX_DEPTH,
    Document,
    Schema,
    common_types,
    listed_values,
)

_MAX_PROPERTY_DEPTH = 3


class _Outline(NamedTuple):
    """Allows all that a schema without unions does, and perhaps more."""

    types: frozenset[str]
    values: frozenset[tuple[str, Any]] | None
    required: dict[str, None]
    parts: list[dict[str, Any]]


def are_disjoint(document: Document, keywords: dict[str, Any], required: tuple[str, ...]) -> bool:
    """For values that match the other keywords and have these properties. False if in doubt."""
    context = {"required": [*required, *keywords.get("required", ())]}
    if "type" in keywords:
        context["type"] = keywords["type"]
    try:
        proof = _Proof(document)
        branches = [proof.outlines([branch], [context]) for branch in keywords["oneOf"]]
        # A long list of constants need not be compared in pairs.
        listed = [outline.values for outlines in branches for outline in outlines]
        values = [value for some in listed for value in some or ()]
        if None not in listed and len(values) == len(set(values)):
            return True
        return all(proof.are_apart(*pair, 0) for pair in combinations(branches, 2))
    except RewriteError:
        return False


class _Proof:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._budget = Budget()
        self._of_properties: dict[tuple[int, str], list[_Outline]] = {}

    def outlines(
        self, schemas: list[Schema], context: list[dict[str, Any]], depth: int = 0
    ) -> list[_Outline]:
        """Whatever matches all the schemas and the context fits one of these."""
        own = [part for schema in schemas for part in self._document.parts(schema, self._budget)]
        parts = own + context
        self._budget.spend(len(parts))
        union = next((p[key] for p in own for key in ("oneOf", "anyOf") if key in p), None)
        if union is not None and depth < MAX_DEPTH:
            return [o for branch in union for o in self.outlines([branch], parts, depth + 1)]
        values = listed_values(parts, self._budget)
        required = [name for part in parts for name in part.get("required", ())]
        self._budget.spend(len(required))
        if values is None:
            return [_Outline(common_types(parts), None, dict.fromkeys(required), parts)]
        types = frozenset(name for name, _ in values)
        return [_Outline(types, frozenset(values), dict.fromkeys(required), parts)]

    def are_apart(self, first: list[_Outline], second: list[_Outline], depth: int) -> bool:
        self._budget.spend(1 + len(first) * len(second))
        return all(self._differ(left, right, depth) for left in first for right in second)

    def _differ(self, first: _Outline, second: _Outline, depth: int) -> bool:
        types = first.types & second.types
        if first.values is not None and second.values is not None:
            self._budget.spend(min(len(first.values), len(second.values)))
            return first.values.isdisjoint(second.values)
        if types != {"object"} or depth == _MAX_PROPERTY_DEPTH:
            return not types
        return any(
            self.are_apart(self._property(first, name), self._property(second, name), depth + 1)
            for outline in (first, second)
            for name in outline.required
        )

    def _property(self, outline: _Outline, name: str) -> list[_Outline]:
        key = (id(outline), name)
        if key not in self._of_properties:
            self._budget.spend(len(outline.parts))
            schemas: list[Schema] = [True]
            for part in outline.parts:
                if name in part.get("properties", ()):
                    schemas.append(part["properties"][name])
                elif "additionalProperties" in part and not part.get("patternProperties"):
                    schemas.append(part["additionalProperties"])
            self._of_properties[key] = self.outlines(schemas, [])
        return self._of_properties[key]
