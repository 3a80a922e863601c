"""Draws a target file's measurements as small SVG line charts."""

from __future__ import annotations

import html
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..bench._work import BenchError

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 290, 250, 44, 26, 44
_COLOURS = {
    "tma": "#0b62a4",
    "multicast": "#1b9e77",
    "dsm": "#7b3294",
    "cp_async": "#e08214",
    "staged": "#c51b4d",
    "direct": "#666666",
}


class _Panel(NamedTuple):
    title: str
    across: str
    """What the logarithmic x axis counts."""
    lines: Mapping[str, Sequence[tuple[float, float]]]
    """By transfer."""


def _latency(curve: Mapping[str, Any]) -> list[tuple[float, float]]:
    return list(zip(curve["bytes"], curve["latency_ns"], strict=True))


def _rate(curve: Mapping[str, Any]) -> list[tuple[float, float]]:
    return [
        (size, size / ns) for size, ns in zip(curve["bytes"], curve["interval_ns"], strict=True)
    ]


def _charts(description: Mapping[str, Any]) -> dict[str, list[_Panel]]:
    def curves(**kind: Any) -> dict[str, Any]:
        wanted = {"consumer": "mma", "vector": 16, "ctas": 1, "gathered": False} | kind
        return {c["transfer"]: c for c in description["curves"] if wanted.items() <= c.items()}

    def by_size(title: str, measure: Any, **kind: Any) -> _Panel:
        lines = {transfer: measure(curve) for transfer, curve in curves(**kind).items()}
        return _Panel(title, "bytes in a tile", lines)

    def by_pages(dtype: str, tokens: int) -> _Panel:
        lines: dict[str, list[tuple[float, float]]] = {}
        for row in description["pages"]:
            if (row["dtype"], row["tokens"]) == (dtype, tokens):
                lines.setdefault(row["transfer"], []).append((row["page"], row["gb_per_s"]))
        return _Panel(f"{dtype}, {tokens} token(s): GB/s", "keys in a page", lines)

    clusters = (2, 4, 8)
    return {
        "sizes": [
            by_size("To an MMA: latency, ns", _latency),
            by_size("To an MMA: GB/s an SM", _rate),
            by_size("The same, aligned to 4 bytes", _rate, vector=4),
            by_size("To registers: latency, ns", _latency, consumer="registers"),
            by_size("To registers: GB/s an SM", _rate, consumer="registers"),
            by_size("Gathered, to an MMA: GB/s an SM", _rate, gathered=True),
        ],
        "clusters": [
            by_size(f"{ctas} CTAs: {title}", measure, ctas=ctas)
            for title, measure in (("latency, ns", _latency), ("GB/s an SM", _rate))
            for ctas in clusters
        ],
        "pages": [by_pages(*key) for key in itertools.product(("e4m3", "bf16"), (1, 2, 8))],
    }


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#222") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{html.escape(text)}</text>'


def _draw_panel(panel: _Panel) -> Iterator[str]:
    points = [point for line in panel.lines.values() for point in line]
    ticks, most = sorted({x for x, _ in points}), max(y for _, y in points)
    unit = 10 ** math.floor(math.log10(most / 5))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n * 5 >= most)
    steps, right, floor = math.ceil(most / step), _WIDTH - 16, _HEIGHT - _BOTTOM

    def across(x: float) -> float:
        return _LEFT + (right - _LEFT) * math.log(x / ticks[0], ticks[-1] / ticks[0])

    def down(y: float) -> float:
        return float(floor - (floor - _TOP) * y / (steps * step))

    yield _text((_LEFT + right) / 2, 14, panel.title)
    yield _text((_LEFT + right) / 2, floor + 30, panel.across)
    for y in (step * n for n in range(steps + 1)):
        yield f'<path d="M{_LEFT} {down(y):.0f}H{right}" stroke="#ddd"/>'
        yield _text(_LEFT - 5, down(y) + 4, f"{y:g}", "end")
    for x in ticks:
        yield _text(across(x), floor + 15, f"{x / 1024:g}K" if x >= 1024 else f"{x:g}")
    for transfer, line in panel.lines.items():
        places = " ".join(f"{across(x):.0f},{down(y):.0f}" for x, y in line)
        stroke = f'fill="none" stroke="{_COLOURS[transfer]}" stroke-width="2"'
        yield f'<polyline points="{places}" {stroke}/>'


def _draw_chart(card: str, panels: Sequence[_Panel]) -> str:
    width, height = 3 * _WIDTH, 2 * _HEIGHT + 24
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(width - 16, height - 8, card, "end"),
    ]
    drawn = [name for name in _COLOURS if any(name in panel.lines for panel in panels)]
    for place, name in enumerate(drawn):
        parts.append(_text(_LEFT + 100 * place, height - 8, f"━ {name}", "start", _COLOURS[name]))
    for place, panel in enumerate(panels):
        shift = f"translate({place % 3 * _WIDTH} {place // 3 * _HEIGHT + 4})"
        parts.append(f'<g transform="{shift}">{"".join(_draw_panel(panel))}</g>')
    return "\n".join([*parts, "</svg>\n"])


def draw(description: Mapping[str, Any], folder: Path) -> None:
    try:
        charts = {
            name: _draw_chart(description["card"], panels)
            for name, panels in _charts(description).items()
        }
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        # The compiler's reader lets through a file with fewer curves, or with any `pages`.
        raise BenchError(f"the target file lacks measurements to chart ({error!r})") from error
    folder.mkdir(parents=True, exist_ok=True)
    for name, svg in charts.items():
        (folder / f"transfers-{name}.svg").write_text(svg, encoding="utf-8")
