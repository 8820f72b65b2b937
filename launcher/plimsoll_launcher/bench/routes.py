"""A Plimsoll server's HTTP routes and RPCs, each with a JSON schema of its request."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import orjson
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from plimsoll_proto import generation_pb2

Schema = dict[str, Any]

# Protobuf has no required fields, but a request without its input does nothing.
_RPC_INPUTS = "request", "requests", "text"
_PROTOBUF_TYPES = {
    FieldDescriptor.CPPTYPE_STRING: "string",
    FieldDescriptor.CPPTYPE_BOOL: "boolean",
    FieldDescriptor.CPPTYPE_FLOAT: "number",
    FieldDescriptor.CPPTYPE_DOUBLE: "number",
}


@dataclass(frozen=True)
class Route:
    method: str  # an HTTP method, or RPC
    path: str
    # Without references. None if the route takes no body.
    schema: Schema | None = field(default=None, compare=False, repr=False)
    encode: Callable[[Any], bytes] = field(default=orjson.dumps, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def is_rpc(self) -> bool:
        return self.method == "RPC"


def http_routes(description: dict[str, Any]) -> Iterator[Route]:
    """From an OpenAPI description."""
    components = description.get("components", {}).get("schemas", {})

    def inline(node: Any, enclosing: tuple[str, ...] = ()) -> Any:
        if isinstance(node, list):
            return [inline(item, enclosing) for item in node]
        if not isinstance(node, dict):
            return node
        inlined = {key: inline(value, enclosing) for key, value in node.items() if key != "$ref"}
        name = node.get("$ref", "").rpartition("/")[2]
        # A recursive reference is left out, so any value is allowed there.
        if name in components and name not in enclosing:
            inlined |= inline(components[name], (*enclosing, name))
        return inlined

    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {})
            schema = content.get("application/json", {}).get("schema")
            yield Route(method.upper(), path, inline(schema))


def rpc_routes() -> Iterator[Route]:
    for service in generation_pb2.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            encode = partial(_serialize, GetMessageClass(method.input_type))
            path = f"/{service.full_name}/{method.name}"
            yield Route("RPC", path, _message_schema(method.input_type), encode)


def _serialize(message_class: Any, fields: dict[str, Any]) -> bytes:
    return bytes(message_class(**fields).SerializeToString())


def _message_schema(message: Any) -> Schema:
    return {
        "type": "object",
        "properties": {each.name: _field_schema(each) for each in message.fields},
        "required": [each.name for each in message.fields if each.name in _RPC_INPUTS],
        "additionalProperties": False,
    }


def _field_schema(described: Any) -> Schema:
    if described.message_type is not None:
        schema = _message_schema(described.message_type)
    elif described.enum_type is not None:
        schema = {"enum": [value.name for value in described.enum_type.values]}
    else:
        schema = {"type": _PROTOBUF_TYPES.get(described.cpp_type, "integer")}
    return {"type": "array", "items": schema} if described.is_repeated else schema
