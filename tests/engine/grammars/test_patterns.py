"""A rewritten pattern matches what the original does. Python's `re` is the judge."""

import json
import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.grammars import Writer

TEXTS = ["".join(letters) for size in range(4) for letters in product("ab-", repeat=size)]


def wider(parts):
    return st.one_of(
        st.tuples(parts, parts).map("".join),
        st.tuples(parts, parts).map("(?:%s|%s)".__mod__),
        st.tuples(parts, st.sampled_from(["*", "+", "?", "{2}", "{1,2}"])).map("(?:%s)%s".__mod__),
        st.tuples(st.sampled_from("=!"), parts).map("(?%s%s)".__mod__),
    )


ATOMS = st.sampled_from(["a", "b", ".", "[^a]", r"\w", "^", "$", r"\b", "(?<=a)", "(?<!b-)"])


@settings(max_examples=100)
@given(st.sampled_from(["", "^"]), st.lists(st.recursive(ATOMS, wider, max_leaves=4), min_size=1, max_size=3))
def test_any_pattern_allows_the_texts_that_it_matches(anchor, parts):
    pattern = anchor + "".join(parts)
    writer = Writer({"type": ["string", "null"], "pattern": pattern})
    assert list(filter(writer.can_write, TEXTS)) == [text for text in TEXTS if re.search(pattern, text)]


@pytest.mark.parametrize(
    ("pattern", "fitting", "other"),
    [
        (r"^(?!0)[0-9]{3}$", "100", "010"),
        (
            r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
            "a.b@c.de",
            "a..b@c.de",
        ),
        (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[^\w\s]).{8,64}$", "Pass-w0rd", "Passw0rds"),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)", "12.50", "+."),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,8}|(?=[\d.]{1,11}0*$)\d{0,8}\.\d{0,2}0*$)$", "12.50", "1.123"),
        (r"^(?!-)[a-z0-9-]{1,63}(?<!-)$", "a-b", "ab-"),
        (r"^(?!admin$|root$)[a-zé]+$", "rooté", "root"),
        (r"^(?!\s*$).+", " 鹭", "  "),
        (r"^(?P<word>\w+)\Z", "ab", "a b"),
    ],
)
def test_the_patterns_that_people_write(pattern, fitting, other):
    writer = Writer({"type": "string", "pattern": pattern})
    assert (writer.can_write(fitting), writer.can_write(other)) == (True, False)
    assert all(re.search(pattern, json.loads(text)) for text in writer.samples(10))


@pytest.mark.parametrize("pattern", [r"^(a|b)\1$", "a(", r"x(?!.*a.{20}$)"])
def test_a_pattern_beyond_an_automaton_is_named(pattern):
    schema = {"type": "string", "pattern": pattern, "maxLength": 2}
    with pytest.raises(ValueError, match="its `pattern` cannot be enforced"):
        Writer(schema)
    writer = Writer(schema, strict=False)
    assert (writer.unenforced, writer.can_write("ab"), writer.can_write("abc")) == (("pattern",), True, False)
