"""Finds what each `$ref` of a schema points to, before a rewrite moves it."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

_ROOT_URI = "file:///schema"
_LONGEST_URI = 512
_INDEX = re.compile("[0-9]{1,9}")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")


class References:
    """Nothing is fetched: a reference to another document has no target."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._named: dict[tuple[str, str], Any] = {(_ROOT_URI, ""): root}
        found = list(self._scan(root, _ROOT_URI))
        self._targets = {id(schema): self._resolve(base, schema["$ref"]) for schema, base in found}
        self._target_ids = set(map(id, self._targets.values()))

    def target(self, schema: dict[str, Any]) -> dict[str, Any] | bool | None:
        return self._targets.get(id(schema))

    def is_target(self, schema: dict[str, Any]) -> bool:
        return id(schema) in self._target_ids

    def _scan(self, node: Any, base: str) -> Iterator[tuple[dict[str, Any], str]]:
        """Looks under unknown keywords too, since OpenAPI keeps its definitions there."""
        if isinstance(node, list):
            for item in node:
                yield from self._scan(item, base)
        if not isinstance(node, dict):
            return
        if isinstance(node.get("$id"), str):
            base, anchor = _split(base, node["$id"])
            self._named.setdefault((base, anchor), node)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(node.get(keyword), str):
                self._named.setdefault((base, node[keyword]), node)
        if isinstance(node.get("$ref"), str):
            yield node, base
        for keyword, value in node.items():
            if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from self._scan(list(value.values()), base)
            elif keyword not in _VALUES:
                yield from self._scan(value, base)

    def _resolve(self, base: str, reference: str) -> dict[str, Any] | bool | None:
        document, fragment = _split(base, reference)
        anchor, *steps = unquote(fragment).split("/")
        node = self._named.get((document, anchor))
        for step in steps:
            if isinstance(node, dict):
                node = node.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(node, list) and _INDEX.fullmatch(step) and int(step) < len(node):
                node = node[int(step)]
            else:
                return None
        return node if isinstance(node, dict | bool) else None


def _split(base: str, uri: str) -> tuple[str, str]:
    """The document and the fragment."""
    document, _, fragment = uri.partition("#")
    if not document:
        return base, fragment
    if max(len(base), len(document)) > _LONGEST_URI:  # urllib would keep it in a cache
        return document, fragment
    try:
        return urljoin(base, document), fragment
    except ValueError:  # then only the same spelling refers to it
        return document, fragment
