"""A schema that declares its keys gets no others, and stays as satisfiable as it was. jsonschema is the judge."""

import json
from itertools import combinations

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.engine.grammars.build import build_grammar
from headrace.engine.grammars.parser import TokenizerSpec, compile_parser, load_tokenizer
from headrace.engine.grammars.schemas.closing import close_objects
from headrace.engine.grammars.source import GrammarSource
from tests.support.models.toy_tokenizers import EOS, byte_level

TOY = byte_level()
TOKENIZER = load_tokenizer(TokenizerSpec(TOY.to_str(), TOY.get_vocab_size(), [EOS], {}))
INTEGER = {"type": "integer"}


def can_write(schema, value):
    parser = compile_parser(TOKENIZER, build_grammar(GrammarSource("json", json.dumps(schema)), {}).text)
    return parser.consume_tokens(TOKENIZER.tokenize_str(json.dumps(value))) and parser.is_accepting()


def keys(*names, **keywords):
    return {"type": "object", "properties": dict.fromkeys(names, INTEGER), **keywords}


def ones(names):
    return dict.fromkeys(names, 1)


class Pet(pydantic.BaseModel):
    age: int
    friends: list["Pet"] = []


class Home(pydantic.BaseModel):
    pet: Pet | None
    by_name: dict[str, Pet] = {}


class Open(pydantic.BaseModel, extra="allow"):
    age: int


BASE = {"$ref": "#/$defs/base"}
CASES = {  # a schema, a value that can be written, and one that cannot
    "plain": (keys("a"), ones("a"), ones("ax")),
    "none declared": (keys(), {}, ones("x")),
    "pydantic": (Home.model_json_schema(), {"pet": {"age": 1}}, {"pet": {"age": 1, "x": 1}}),
    "recursive": (
        Pet.model_json_schema(),
        {"age": 1, "friends": [{"age": 2}]},
        {"age": 1, "friends": [{"age": 2, "x": 1}]},
    ),
    "map": (
        Home.model_json_schema(),
        {"pet": None, "by_name": {"x": {"age": 1}}},
        {"pet": None, "by_name": {"x": {"age": 1, "x": 1}}},
    ),
    "tuple": ({"prefixItems": [keys("a")]}, [ones("a")], [ones("ax")]),
    "required alone": (keys("a", required=["b"]), ones("ab"), ones("abx")),
    "patterns": (keys("a", patternProperties={"^p": INTEGER}), ones("ap"), ones("ax")),
    "enough keys": (keys("a", "b", minProperties=1), ones("b"), ones("x")),
    "allOf": ({"allOf": [keys("a"), keys("b")]}, ones("ab"), ones("abx")),
    "anyOf": ({"anyOf": [keys("a"), keys("b")]}, ones("b"), ones("ab")),
    "anyOf beside keys": (keys("a", anyOf=[keys("b"), keys("c")]), ones("ac"), ones("abc")),
    "required by a branch": (keys("a", anyOf=[{"required": ["b"]}, {"required": ["c"]}]), ones("ac"), ones("acx")),
    "a base used twice": (
        {"properties": {"p": BASE, "q": {"allOf": [BASE, keys("b")]}}, "$defs": {"base": keys("a")}},
        {"p": ones("a"), "q": ones("ab")},
        {"p": ones("ab")},
    ),
    "beside a $ref": ({**BASE, **keys("b"), "$defs": {"base": keys("a")}}, ones("ab"), ones("abx")),
    "one key twice": (
        {"allOf": [{"properties": {"p": {"items": keys("a")}}}, {"properties": {"p": {"items": keys("b")}}}]},
        {"p": [ones("ab")]},
        {"p": [ones("abx")]},
    ),
    "OpenAPI": ({"$ref": "#/components/a~1b", "components": {"a/b": keys("a")}}, ones("a"), ones("ax")),
    "anchor": ({"$ref": "#it", "$defs": {"x": keys("a", **{"$anchor": "it"})}}, ones("a"), ones("ax")),
    "id": ({"$id": "urn:root", "$ref": "It", "$defs": {"x": keys("a", **{"$id": "It"})}}, ones("a"), ones("ax")),
    "keys named as keywords": (keys("id", "$defs", "properties"), ones(["id", "$defs", "properties"]), ones("x")),
    "an object as a constant": (keys("a", const=ones("ab")), ones("ab"), ones("a")),
    "a newer keyword in an older draft": (
        {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "prefixItems": [INTEGER]},
        [1],
        ["a"],
    ),
}


@pytest.mark.parametrize(("schema", "fitting", "other"), CASES.values(), ids=CASES)
def test_only_declared_keys_can_be_written(schema, fitting, other):
    assert (can_write(schema, fitting), can_write(schema, other)) == (True, False)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        Open.model_json_schema(),
        keys("age", additionalProperties=INTEGER),
        keys("age", required=["age"], minProperties=2),
        {"allOf": [keys("age"), {"additionalProperties": True}]},
        {"allOf": [keys("age"), {"patternProperties": {"^x": INTEGER}}]},
    ],
)
def test_a_schema_that_asks_for_other_keys_gets_them(schema):
    assert can_write(schema, {"age": 1, "x": 1})


def test_branches_that_overlap_until_they_are_closed_are_still_refused():
    with pytest.raises(ValueError, match="oneOf"):
        can_write({"oneOf": [keys("a", required=["a"]), keys("b")]}, ones("a"))


def test_a_keyword_that_cannot_be_enforced_is_named_in_any_draft():
    with pytest.raises(ValueError, match="dependentRequired"):
        can_write(
            keys("a", dependentRequired={"a": ["b"]}, **{"$schema": "http://json-schema.org/draft-07/schema#"}), {}
        )


NAMES = st.lists(st.sampled_from("abc"), unique=True)
LEAVES = st.fixed_dictionaries(
    {},
    optional={
        "properties": NAMES.map(lambda names: dict.fromkeys(names, INTEGER)),
        "required": NAMES,
        "minProperties": st.integers(0, 2),
        "additionalProperties": st.booleans(),
    },
)


def combined(parts):
    return st.builds(
        lambda own, keyword, listed: own | {keyword: listed},
        LEAVES,
        st.sampled_from(["allOf", "anyOf"]),
        st.lists(parts, min_size=1, max_size=2),
    )


@settings(max_examples=300)
@given(st.recursive(LEAVES, combined, max_leaves=4))
def test_closing_allows_nothing_new_and_leaves_something(schema):
    values = [ones(names) for size in range(6) for names in combinations("abcxy", size)]
    before, after = (
        [value for value in values if jsonschema.Draft202012Validator(each).is_valid(value)]
        for each in (schema, close_objects(schema))
    )
    assert all(value in before for value in after)
    assert bool(after) == bool(before)
