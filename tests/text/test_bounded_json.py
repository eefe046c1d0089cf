import json
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import InvalidRequestError
from headrace.text import bounded_json
from headrace.text.bounded_json import load_json

texts = st.text('[]{},"\\a鹭', max_size=6)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=12
)


def children(value):
    return [*value, *value.values()] if isinstance(value, dict) else value


def depth(value):
    return 1 + max(map(depth, children(value)), default=0) if isinstance(value, dict | list) else 0


def parts(value):
    return 1 + sum(map(parts, children(value))) if isinstance(value, dict | list) else int(isinstance(value, str))


@pytest.mark.parametrize(("limit", "measure"), [("MAX_JSON_DEPTH", depth), ("MAX_JSON_PARTS", parts)])
@given(values, st.booleans())
def test_a_limit_is_exact_whatever_the_strings_hold(limit, measure, value, ensure_ascii):
    text = json.dumps(value, ensure_ascii=ensure_ascii)
    with patch.object(bounded_json, limit, measure(value)):
        assert load_json(text, "it") == load_json(text.encode("utf-8-sig"), "it") == value
    with patch.object(bounded_json, limit, measure(value) - 1), pytest.raises(InvalidRequestError, match="limit"):
        load_json(text, "it")


@given(st.text('[]{},:"\\1 ', max_size=12))
def test_it_takes_exactly_what_the_standard_parser_takes(text):
    ours = theirs = "refused"
    with suppress(InvalidRequestError):
        ours = [load_json(text, "it")]
    with suppress(ValueError):
        theirs = [json.loads(text)]
    assert ours == theirs
