"""How `python -m benchmarks.race` judges its laps."""

from dataclasses import dataclass

import pytest

from benchmarks.race.__main__ import hold
from benchmarks.race.races import RACES, Lap
from benchmarks.race.table import table

RACE = RACES["intent"].cut_to(2)


@dataclass
class Side:
    name: str
    seconds: dict  # of each round, by the settings
    tokens_in: tuple = (770, 771)
    tokens_out: tuple = (6, 6)

    def settings(self, race):
        return list(self.seconds)

    def lap(self, race, settings):
        return Lap(self.seconds[settings].pop(0), list(self.tokens_in), list(self.tokens_out))


@pytest.mark.parametrize(
    ("tries_all_settings", "expected"),
    [(False, "| 4.0 | 1.0 | 0.5 | **5.0 times** steady |"), (True, "| 4.0 | 1.0 | 2.0 | **2.0 times** tunable |")],
)
def test_the_lead_is_the_median_of_the_rounds_against_the_best_peer_at_its_best(tries_all_settings, expected):
    sides = [
        Side("headrace", {"": [0.5, 0.25, 1]}),
        Side("steady", {"": [2, 2, 5]}),
        Side("tunable", {"usual": [4, 4, 4], "other": [1, 1, 1]}),
    ]
    header, _, row = table({RACE: hold(RACE, sides, 3, tries_all_settings)}).splitlines()
    assert "| headrace | steady | tunable |" in header
    assert row.endswith(expected)


@pytest.mark.parametrize("shortfall", [{"tokens_out": (6, 5)}, {"tokens_out": (6,)}, {"tokens_in": (770, 512)}])
def test_a_side_that_did_less_ends_the_race(shortfall):
    with pytest.raises(SystemExit, match="lazy did not do the whole job"):
        hold(RACE, [Side("headrace", {"": [1]}), Side("lazy", {"": [1]}, **shortfall)], 1, False)
