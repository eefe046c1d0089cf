"""From the rates of laps to the README's table."""

from statistics import median
from typing import NamedTuple

from benchmarks.race.races import Race


class Entry(NamedTuple):
    """One side with one of its settings, in one race."""

    name: str
    settings: str
    rates: list[float]  # by round


def table(results: dict[Race, list[Entry]]) -> str:
    """In Markdown. A race's first entry is ours, and a peer is shown with the fastest of its settings."""
    peers = list(dict.fromkeys(entry.name for entries in results.values() for entry in entries[1:]))
    header = ["Race", "Unit", "headrace", *peers, "Against the best peer"]
    rows = [header, ["---"] * len(header)]
    for race, (ours, *theirs) in results.items():
        fastest = [max((entry for entry in theirs if entry.name == peer), key=_rate) for peer in peers]
        best = max(fastest, key=_rate)
        lead = median(our / their for our, their in zip(ours.rates, best.rates, strict=True))
        rates = [figure(_rate(entry)) for entry in (ours, *fastest)]
        rows.append([race.title, race.unit, *rates, f"**{lead:.1f} times** {best.name}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def _rate(entry: Entry) -> float:
    return median(entry.rates)
