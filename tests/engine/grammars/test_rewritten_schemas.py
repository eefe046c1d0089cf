"""What pydantic and zod write is accepted, and what is written under it passes them and jsonschema."""

import datetime
import decimal
import enum
import ipaddress
import json
import os
import pathlib
import subprocess
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

from headrace.engine.grammars.schemas.prepare import Schemas
from headrace.engine.grammars.schemas.vocabulary import problem_with
from tests.support.grammars import Writer
from tests.support.servers.peers import node_packages

FLAG = {"type": "boolean"}


class Side(enum.Enum):
    NORTH = "north"
    SOUTH = "south"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Stub(pydantic.BaseModel):
    kind: Literal["stub", "bud"] = "stub"


class Knot(pydantic.BaseModel):
    kind: Literal["knot"] = "knot"
    below: Annotated["Leaf | Knot", Field(discriminator="kind", description="The rest")]


class Twig(pydantic.BaseModel):
    kind: Literal["twig"] = "twig"


TYPES = {
    "discriminated": Annotated[Leaf | Stub, Field(discriminator="kind")],
    "discriminated by defaults": Annotated[Twig | Stub, Field(discriminator="kind")],
    "recursive": Annotated[Leaf | Knot, Field(discriminator="kind")],
    "enum keys": dict[Side, bool],
    "literal keys": Annotated[dict[Literal["a", "b", "c"], bool], Field(min_length=2, max_length=2)],
    "short keys": dict[Annotated[str, Field(pattern="^a", max_length=3)], bool],
    "uuid keys": dict[uuid.UUID, bool],
    "date keys": dict[datetime.date, bool],
    "set of an enum": Annotated[set[Side], Field(min_length=2)],
    "optional set": frozenset[Literal[1, 2, 3, 4, 5, 6]] | None,
    "tuple": tuple[int, str, bool],
    "int64": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "tiny": Annotated[float, Field(gt=1e-300, lt=1)],
    "long": Annotated[list[Annotated[str, Field(max_length=2**40)]], Field(max_length=10**9)],
    "times": tuple[datetime.date, datetime.datetime, datetime.time],
    "uuids": tuple[uuid.UUID, pydantic.UUID4, pydantic.UUID7],
    "addresses": tuple[ipaddress.IPv4Address, ipaddress.IPv6Address],
    "annotations": tuple[pathlib.Path, bytes, pydantic.SecretStr],
}
# Their schemas say less than pydantic checks.
LOOSE_TYPES = [
    decimal.Decimal,
    datetime.timedelta,
    pydantic.AnyUrl,
    pydantic.IPvAnyNetwork,
    pydantic.Json[int],
    complex,
]


def checked_samples(schema, count=15):
    texts = Writer(schema).samples(count)
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    return texts


@pytest.mark.parametrize("annotation", TYPES.values(), ids=TYPES)
def test_pydantic_takes_what_is_written_under_its_schema(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    for text in checked_samples(adapter.json_schema()):
        adapter.validate_json(text)


@pytest.mark.parametrize("annotation", LOOSE_TYPES)
def test_pydantics_other_schemas_are_accepted(annotation):
    assert checked_samples(pydantic.TypeAdapter(annotation).json_schema(), 3)


@pytest.mark.full
def test_zod_takes_what_is_written_under_its_schemas():
    def zod(text):
        command = ["node", pathlib.Path(__file__).with_name("zod_schemas.cjs")]
        environment = os.environ | {"NODE_PATH": str(node_packages() / "node_modules")}
        return json.loads(subprocess.check_output(command, input=text, text=True, env=environment))

    values = {name: list(map(json.loads, Writer(schema).samples(15))) for name, schema in zod("").items()}
    assert len(values) > 40 and zod(json.dumps(values)) == []


def flags(*names, **keywords):
    return {"type": "object", "properties": dict.fromkeys(names, FLAG), **keywords}


def trues(*names):
    return dict.fromkeys(names, True)


def mapping(names, **keywords):
    return {"type": "object", "propertyNames": names, "additionalProperties": FLAG, **keywords}


TIDAL = flags("tidal", required=["tidal"], additionalProperties=False)
CASES = {  # a schema, a value that can be written, and one that cannot
    "listed names": (mapping({"enum": ["north", "south"]}), trues("north", "south"), trues("east")),
    "names by pattern": (mapping({"pattern": "^(?!_)[a-z_]+$"}), trues("a_"), trues("_a")),
    "names and keys": (
        mapping({"maxLength": 2}, properties={"a": {"const": 1}, "abc": FLAG}),
        {"a": 1, "b": True},
        trues("abc"),
    ),
    "no names": (mapping(False), {}, trues("a")),
    "a spent pattern": (TIDAL | {"patternProperties": {"^tidal$": FLAG}}, trues("tidal"), trues("tidal", "a")),
    "a pattern with keys left": (
        TIDAL | {"patternProperties": {"^[a-c]$": FLAG}},
        trues("tidal", "b"),
        trues("tidal", "d"),
    ),
    "patterns that overlap": (
        flags(patternProperties={"^a": FLAG, "b$": {"type": "null"}}),
        {"a": True, "b": None},
        trues("ab"),
    ),
    "an unknown format": ({"type": "string", "format": "path", "maxLength": 2}, "ab", "abc"),
    "a leap day": ({"type": "string", "format": "date"}, "2024-02-29", "2100-02-29"),
    "at least two keys": (flags("a", "b", "c", minProperties=2), trues("a", "c"), trues("b")),
    "at most two keys": (flags("a", "b", "c", maxProperties=2), trues("a", "c"), trues("a", "b", "c")),
    "a set in any order": ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, [2, 1], [1, 1]),
    "never": ({"type": "object", "properties": {"a": {"not": {}}, "b": FLAG}}, trues("b"), trues("a")),
}


@pytest.mark.parametrize(("schema", "fitting", "other"), CASES.values(), ids=CASES)
def test_a_rewritten_keyword_binds_and_leads_to_no_dead_end(schema, fitting, other):
    writer = Writer(schema)
    assert (writer.can_write(fitting), writer.can_write(other)) == (True, False)
    for text in writer.samples(10, favourites=(b",", b'"', b"b")):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("keyword", "part"),
    [
        ("uniqueItems", pydantic.TypeAdapter(set[int]).json_schema()),
        ("not", {"not": {"const": 3}}),
        ("if", {"if": {"type": "string"}, "then": {"maxLength": 1}}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("multipleOf", {"type": "number", "multipleOf": 1e-12}),
        ("minimum", {"type": "integer", "minimum": 10**30}),
        ("const", {"type": "integer", "const": 2**53 + 1}),
        ("propertyNames", mapping({"pattern": r"(a)\1"})),
    ],
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_otherwise_named(keyword, part):
    schema = {"type": "object", "properties": {"flag": FLAG, "part": part}, "required": ["flag"]}
    with pytest.raises(ValueError, match=f"its `{keyword}` cannot be enforced"):
        Writer(schema)
    writer = Writer(schema, strict=False)
    assert writer.unenforced == (keyword,)
    assert (writer.can_write({"flag": True}), writer.can_write({"flag": 1})) == (True, False)


def test_a_count_that_a_repeated_key_could_meet_is_kept_and_named():
    writer = Writer({"type": "object", "additionalProperties": FLAG, "minProperties": 2}, strict=False)
    assert writer.unenforced == ("minProperties",)
    assert (writer.can_write(trues("a", "b")), writer.can_write(trues("a"))) == (True, False)


@pytest.mark.parametrize(
    ("part", "keyword"),
    [
        ({"type": "str"}, "type"),
        ({"type": "string", "required": True}, "required"),
        ({"$ref": "#/$defs/absent"}, "$ref"),
        ("string", "properties"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
    ],
)
def test_a_mistake_in_a_tool_that_is_not_strict_is_only_named(part, keyword):
    schemas = Schemas()
    prepared = schemas.for_tool({"type": "object", "properties": {"part": part}, "required": ["part"]}, strict=False)
    assert keyword in schemas.unenforced and not problem_with(prepared)
