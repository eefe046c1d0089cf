from hypothesis import given
from hypothesis import strategies as st

from headrace.text.stop_strings import StopStrings

stop_lists = st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3)
piece_lists = st.lists(st.text("abcd", max_size=4))


def first_match(text, stops):
    """Read one character at a time, until the text ends in a stop string; the longest one counts."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[:end], max(found, key=len)
    return text, None


@given(stop_lists, piece_lists, st.booleans())
def test_the_result_does_not_depend_on_how_the_text_was_cut(stops, pieces, keep_match):
    matcher, shown = StopStrings(stops, keep_match), ""
    for piece in pieces:
        shown += matcher.push(piece)
        if matcher.matched:
            break
    text, stop = first_match("".join(pieces), stops)
    assert matcher.matched == stop
    assert shown + matcher.held == (text if keep_match else text.removesuffix(stop or ""))


@given(stop_lists, piece_lists)
def test_only_text_that_could_begin_a_stop_string_is_held_back(stops, pieces):
    matcher, seen = StopStrings(stops), ""
    for piece in pieces:
        matcher.push(piece)
        if matcher.matched:
            return
        seen += piece
        endings = (seen[start:] for start in range(len(seen) + 1))
        assert matcher.held == next(ending for ending in endings if any(stop.startswith(ending) for stop in stops))
