"""Throughput and latency against concurrency, as a few kilobytes of SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from operator import itemgetter

from headrace.bench.figures import Figures

_PANELS = (  # title, key, and what brings it to the title's unit
    ("Requests per second", "request_throughput", 1),
    ("Median time to first token (s)", "median_ttft_ms", 1e-3),
    ("Median latency (s)", "median_e2el_ms", 1e-3),
)
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # apart even to the colour-blind
_PANEL = 300
_HEIGHT = 270
_LEGEND_ROW = 20
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 284, 40, 222  # of the axes within a panel

Curve = list[tuple[float, float]]


def plot(levels: Sequence[Figures]) -> str:
    """A line for each label, through the levels in which any request succeeded."""
    served = sorted((level for level in levels if level["completed"]), key=itemgetter("max_concurrent_requests"))
    servers = {level["label"]: [each for each in served if each["label"] == level["label"]] for level in levels}
    width = _PANEL * len(_PANELS)
    height = _HEIGHT + _LEGEND_ROW * math.ceil(len(servers) / len(_PANELS)) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        'font-family="sans-serif" font-size="12" fill="#333">',
        "<title>Throughput and latency against concurrency</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for index, (title, key, scale) in enumerate(_PANELS):
        curves = [[(one["max_concurrent_requests"], one[key] * scale) for one in each] for each in servers.values()]
        parts += [f'<g transform="translate({index * _PANEL})">', *_panel(title, curves), "</g>"]
    for index, label in enumerate(servers):
        row, column = divmod(index, len(_PANELS))
        x = column * _PANEL + _LEFT
        y = _HEIGHT + row * _LEGEND_ROW + 8
        parts.append(f'<path d="M{x} {y}h20" stroke="{_colour(index)}" stroke-width="3"/>')
        parts.append(f'<text x="{x + 26}" y="{y + 4}">{escape(label)}</text>')
    return "\n".join([*parts, "</svg>", ""])


def _panel(title: str, curves: Sequence[Curve]) -> Iterator[str]:
    across = _ticks(max((x for curve in curves for x, _ in curve), default=0), smallest_step=1)
    up = _ticks(max((y for curve in curves for _, y in curve), default=0), smallest_step=1e-4)

    def left(x: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * x / across[-1]:.1f}"

    def top(y: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * y / up[-1]:.1f}"

    yield f'<text x="{_LEFT}" y="22" font-size="13" font-weight="bold">{title}</text>'
    for y in up:
        yield f'<path d="M{_LEFT} {top(y)}H{_RIGHT}" stroke="{"#e5e5e5" if y else "#888"}"/>'
        yield f'<text x="{_LEFT - 6}" y="{top(y)}" dy="4" text-anchor="end">{y:g}</text>'
    for x in across:
        yield f'<text x="{left(x)}" y="{_BOTTOM + 16}" text-anchor="middle">{x:g}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_BOTTOM + 34}" text-anchor="middle">Requests at once</text>'
    for index, curve in enumerate(curves):
        points = " ".join(f"{left(x)},{top(y)}" for x, y in curve)
        yield f'<polyline points="{points}" fill="none" stroke="{_colour(index)}" stroke-width="2"/>'
        yield "".join(f'<circle cx="{left(x)}" cy="{top(y)}" r="3" fill="{_colour(index)}"/>' for x, y in curve)


def _ticks(highest: float, smallest_step: float) -> list[float]:
    """Round numbers from zero to `highest` or just past it, in at most five steps."""
    least = max(highest / 5, smallest_step)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
    return [step * index for index in range(max(1, math.ceil(highest / step)) + 1)]


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]
