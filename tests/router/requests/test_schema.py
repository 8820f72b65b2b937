"""Adjusted schemas, as llguidance enforces them, against `jsonschema` on the originals."""

import copy
import datetime
import enum
import itertools
import json
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import pydantic
import pytest
from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.validators import validator_for
from pydantic import BaseModel, Field

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.constraint import from_schema
from plimsoll_router.frontend.requests.schema import adjusted
from plimsoll_router.frontend.text.allowance import Allowance, limited_by
from tests.support.acceptor import GrammarError, acceptor

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
UUID = "01234567-89ab-4def-8bcd-0123456789ab"
SCALARS = [None, True, 0, 1, 2, 1.5, "", "a", "b", "1.5"]
KEYS = ["", "a", "b", "c", "1", "xa", "xaaaa", "a.b", UUID, "2024-01-31"]
VALUES = [
    *SCALARS,
    *(list(t) for size in range(4) for t in itertools.product([1, "a", "b", True], repeat=size)),
    {},
    *({key: value} for key in KEYS for value in (1, "a")),
    {"a": 1, "b": 2},
    {"a": 1, "xa": 2},
    {"a": {"a": 1}},
    *({"k": tag} for tag in ["cat", "dog", "box", *SCALARS]),
    *({"k": "box", "item": item} for item in [{"k": "cat"}, {"k": 1}, {"k": "box", "item": 1}]),
]


def json_acceptor(schema):
    accepts = acceptor(from_schema("response_format", schema).source)
    return lambda value: accepts(json.dumps(value))


def assert_exact(schema, values=VALUES):
    before = copy.deepcopy(schema)
    accepts = json_acceptor(schema)
    assert schema == before
    formats = FormatChecker(["uuid", "date"])
    validator = validator_for(schema, Draft202012Validator)(schema, format_checker=formats)
    valid = [json.dumps(value) for value in values if validator.is_valid(value)]
    assert [json.dumps(value) for value in values if accepts(value)] == valid
    assert 0 < len(valid) < len(values)


class Letter(enum.StrEnum):
    A = "a"
    B = "b"


class Pair(NamedTuple):
    number: int
    letter: Letter


class Cat(BaseModel):
    k: Literal["cat"]


class Box(BaseModel):
    k: Literal["box"]
    item: Annotated["Cat | Box", Field(discriminator="k")]


def tagged(tag, default=...):
    return pydantic.create_model(f"Größe{tag}", k=(Literal[tag], default))


@pytest.mark.parametrize(
    "annotation",
    [
        set[Letter],
        frozenset[bool],
        pydantic.conset(Literal["a", "b", 1], min_length=2),
        pydantic.conset(int, max_length=1),
        tuple[int, str],
        tuple[()],
        Pair,
        dict[str, int],
        dict[Letter, int],
        dict[Literal["a", "a.b"], Letter],
        dict[Literal["a"], dict[Letter, int]],
        dict[uuid.UUID, int],
        dict[datetime.date, int],
        dict[Path, int],
        dict[pydantic.constr(min_length=2, max_length=3), int],
        dict[pydantic.constr(pattern="^x", max_length=4), int],
        Annotated[dict[Letter, int], Field(min_length=1)],
        Decimal,
        pydantic.condecimal(max_digits=3, decimal_places=1),
        bytes,
        pydantic.SecretStr,
        pydantic.Json[list[int]],
        Letter | None,
        Box,
        Annotated[tagged(1) | tagged(2), Field(discriminator="k")],
        Annotated[
            Annotated[int, pydantic.Tag("i")] | Annotated[Cat, pydantic.Tag("c")],
            pydantic.Discriminator(lambda _: "i"),
        ],
    ],
    ids=itertools.count(),
)
def test_what_pydantic_emits(annotation):
    assert_exact(pydantic.TypeAdapter(annotation).json_schema())


def test_a_discriminator_with_a_default_is_required_in_the_union_only():
    cat, dog = tagged("cat", "cat"), tagged("dog", "dog")
    adapter = pydantic.TypeAdapter(tuple[Annotated[cat | dog, Field(discriminator="k")], cat])
    accepts = json_acceptor(adapter.json_schema())
    assert accepts([{"k": "dog"}, {}])
    assert accepts([{"k": "cat"}, {"k": "cat"}])
    assert not accepts([{}, {}])


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER} | more


def variant(tag, **more):
    return {"type": "object", "properties": {"k": {"const": tag}}, "required": ["k"]} | more


NEVER = {"not": {}}
SHAPES = {
    "record": record(STRING),
    "full record": record(STRING | {"enum": ["a", "b"]}, required=["a", "b"]),
    "record of literals": record({"anyOf": [STRING | {"const": "a"}, {"const": "c"}]}),
    "record of numbers": record(STRING | {"pattern": r"^-?\d+$"}),
    "record of a union": record({"anyOf": [{"const": "b"}, {"pattern": "^x"}]}),
    "record of two patterns": record({"allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}),
    "record without keys": record({"enum": [1, 2], "type": "integer"}),
    "record with a short enum": record({"enum": ["a", "xa"], "maxLength": 1}),
    "names and properties": record({"maxLength": 1}, properties={"a": STRING, "xa": STRING}),
    "enum and properties": record({"enum": ["b", "a"]}, properties={"a": {}, "c": STRING}),
    "keys that look ahead": {"type": "object", "patternProperties": {"^(?!x)": INTEGER}},
    "optional": {"anyOf": [{"anyOf": [NEVER, STRING]}, {"type": "null"}]},
    "never": {"type": "object", "properties": {"a": NEVER}},
    "empty array": {"type": "array", "items": NEVER},
    "tuple": DRAFT_7 | {"type": "array", "items": [INTEGER], "additionalItems": STRING},
    "no tuple": DRAFT_7 | {"type": "array", "items": INTEGER, "additionalItems": False},
    "exclusive": DRAFT_4 | INTEGER | {"minimum": 0, "exclusiveMinimum": True},
    "inclusive": DRAFT_4 | INTEGER | {"maximum": 1, "exclusiveMaximum": False},
    "numeric tags": {"oneOf": [variant(1), variant(2), {"oneOf": [variant(True), STRING]}]},
    "constants": {"oneOf": [{"const": 1}, {"const": 2}, {"const": "a"}]},
    "tags required outside": variant(0, properties={})
    | {"oneOf": [{"properties": {"k": {"const": tag}}} for tag in (1, 2)]},
    "both unions": {"oneOf": [{"const": 1}, {"const": 2}], "anyOf": [{"minimum": 2}]},
    "unevaluated": {"type": "object", "properties": {"a": {}}, "unevaluatedProperties": False},
    "pointer into a tuple": DRAFT_7
    | {"items": [{"anyOf": [NEVER, INTEGER]}, {"$ref": "#/items/0/anyOf/1"}], "type": "array"},
    "pointer into a vendor's key": {"$ref": "#/x/a~1b%20~0", "x": {"a/b ~": INTEGER}},
    "pointer to the root": {"type": ["object", "integer"], "properties": {"a": {"$ref": "#"}}},
    "pointers with one name": {
        "anyOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/definitions/a"}, {"$ref": "#/$defs/b"}],
        "$defs": {"a": INTEGER, "b": False, "unused": {"uniqueItems": True}},
        "definitions": {"a": STRING},
    },
    "anchor and id": {
        "$id": "https://example.invalid/root",
        "anyOf": [{"$ref": "#a"}, {"$ref": "other"}],
        "$defs": {
            "a": INTEGER | {"$anchor": "a"},
            "b": {"$id": "other", "$ref": "#/$defs/a", "$defs": {"a": STRING}},
        },
    },
}


@pytest.mark.parametrize("name", SHAPES)
def test_what_zod_and_others_emit(name):
    assert_exact(SHAPES[name])


def test_undefined_as_zod_3_writes_it_for_openai_matches_nothing():
    anything = {"$ref": "#/definitions/any"}
    types = ["string", "number", "integer", "boolean", "array", "null"]
    definitions = {"any": {"type": types, "items": dict(anything)}}
    accepts = json_acceptor({"anyOf": [{"not": anything}, STRING], "definitions": definitions})
    assert list(filter(accepts, VALUES)) == [v for v in VALUES if isinstance(v, str)]


@pytest.mark.parametrize(
    "idle",
    [
        {"propertyNames": STRING, "minProperties": 0, "required": [], "patternProperties": {}},
        {"uniqueItems": False, "minItems": 0, "items": {"title": "a"}, "maxItems": 1e30},
        {"contentEncoding": "base64", "contentMediaType": "a/b", "contentSchema": NEVER},
        {"deprecated": True, "readOnly": True, "nullable": True, "discriminator": "a"} | DRAFT_4,
        {"x-guidance": {"lenient": True}, "x-other": NEVER, "format": ["a"], "enum": None},
        {"if": STRING, "then": {"title": "a"}, "not": False, "minContains": 2},
        {"else": False, "contains": STRING, "minContains": 0, "unevaluatedItems": True},
        {"dependentRequired": {"a": []}, "dependentSchemas": {"a": True}},
        {"dependencies": {"a": [], "b": {}}, "allOf": [True], "anyOf": [STRING, {}]},
    ],
    ids=itertools.count(),
)
def test_a_keyword_that_restricts_nothing_is_left_out(idle):
    assert adjusted("tools", idle) == {}


def test_keywords_of_other_types_are_left_out():
    assert adjusted("tools", STRING | {"uniqueItems": True, "required": True}) == STRING


def test_names_and_values_are_not_keywords():
    names = ["default", "title", "format", "not", "enum", "$ref", "$id", "x-guidance", "oneOf"]
    value = {"title": "a", "not": {}, "$ref": "#/$defs/a", "uniqueItems": False}
    properties = {name: {"$ref": "#/$defs/default"} for name in names}
    schema = {"properties": properties, "$defs": {"default": {"enum": [value]}}}
    assert_exact(schema, [{name: given} for name in names for given in (value, {}, 1)])


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", pydantic.TypeAdapter(set[int]).json_schema()),
        ("uniqueItems", {"type": "array", "uniqueItems": True, "items": {"enum": [*range(99)]}}),
        ("not", {"not": {"const": 1}}),
        ("if", {"if": STRING, "then": {"minLength": 1}}),
        ("contains", {"contains": STRING}),
        ("dependentRequired", {"dependentRequired": {"a": ["b"]}}),
        ("propertyNames", record({"not": {"const": "a"}})),
        ("unevaluatedProperties", {"allOf": [variant(1)], "unevaluatedProperties": False}),
        ("dynamicRef", {"items": {"$dynamicRef": "#a"}, "$dynamicAnchor": "a"}),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
        ("oneOf", {"oneOf": [variant(1), variant(1.0)]}),
        ("oneOf", {"oneOf": [variant(1, required=[]), variant(2, required=[])]}),
        ("oneOf", {"oneOf": [variant(tag, type=["object", "null"]) for tag in (1, 2)]}),
        ("missing", {"$ref": "#/$defs/missing"}),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(keyword, schema):
    with pytest.raises(GrammarError, match=keyword):
        json_acceptor(schema)


@pytest.mark.parametrize(
    "schema", [{"type": "boat"}, {"properties": {"a": 1}}, {"minLength": -1}, {"anyOf": {}}]
)
def test_a_malformed_keyword_is_named(schema):
    with pytest.raises(InvalidRequestError, match=f"`{next(iter(schema))}` must be"):
        adjusted("tools", {"items": schema})


def test_nesting_and_long_chains_of_references_add_little():
    schema = STRING
    for depth in reversed(range(40)):
        pointer = {"$ref": "#" + "/additionalProperties" * depth}
        schema = record(
            {"enum": list("abcd")}, additionalProperties=schema, properties={"a": pointer}
        )
    schema["allOf"] = [{"$ref": "#/$defs/0"}]
    schema["$defs"] = {str(n): {"$ref": f"#/$defs/{(n + 1) % 2000}"} for n in range(2000)}
    assert len(json.dumps(adjusted("tools", schema))) < 2 * len(json.dumps(schema))


def test_the_rewrites_of_a_request_share_one_limit():
    schema = {"anyOf": [{"pattern": f"(?!{n})a.{{40}}$"} for n in range(1000)]}
    allowance = Allowance()
    with limited_by(allowance), pytest.raises(InvalidRequestError, match="too complex"):
        adjusted("tools", schema)
    assert allowance.is_exceeded
