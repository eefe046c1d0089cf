import math

import pytest

from headrace.durations import keep_alive_seconds


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("1h30m", 5400),
        ("1.5s", 1.5),
        ("250ms", 0.25),
        ("0", 0),
        ("-0s", 0),
        (20, 20),
        ("-1m", math.inf),
        (-1, math.inf),
    ],
)
def test_durations_are_gos(value, seconds):
    assert keep_alive_seconds(value) == seconds
