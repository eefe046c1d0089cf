"""Hypothesis strategies that damage something valid, and so reach deeper than input made from nothing."""

import math

from hypothesis import strategies as st

_EDGES = [
    0,
    -1,
    1,
    3,
    2**31,
    2**63,
    2**64,
    10**400,
    0.5,
    1e308,
    math.nan,
    -math.inf,
    "",
    " ",
    "\0",
    "\ud800",
    "鹭",
    "{",
]
_KEYS = ["type", "role", "content", "name", "function", "text", "1", "", "\ud800"]

json_values = st.recursive(
    st.sampled_from([None, True, False, *_EDGES]) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=2),
    max_leaves=3,
)
ABSENT = object()


def places(value, path=()):
    """The path to every value within this one."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def replaced(value, path, new):
    key, *rest = path
    copy = value.copy()
    if rest or new is not ABSENT:
        copy[key] = replaced(value[key], rest, new) if rest else new
    else:
        del copy[key]
    return copy


@st.composite
def damaged_json(draw, valid):
    """`valid` with one or two of its values, at any depth, replaced or removed."""
    for _ in range(draw(st.integers(1, 2))):
        if paths := list(places(valid)):
            valid = replaced(valid, draw(st.sampled_from(paths)), draw(json_values | st.just(ABSENT)))
    return valid


@st.composite
def damaged_bytes(draw, valid, within=None):
    """`valid` with a few bytes among its first `within` overwritten, inserted or dropped."""
    start = draw(st.randoms(use_true_random=False)).randrange(within or len(valid))
    return valid[:start] + draw(st.binary(max_size=3)) + valid[start + draw(st.integers(0, 3)) :]
