"""A chart of each case's ratio against the fastest peer, one panel a suite."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ._results import CaseResult, Results, by_band, by_suite, ratio, summarise
from ._work import LABELS, BenchError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
# Each series' colour, marker, and shift along the logarithmic axis, which keeps them apart.
_STYLES = {
    "gemmc_open": ("#1b7837", "s", 0.88),
    "gemmc": ("#0b62a4", "o", 1.0),
    "gemmc_constant": ("#e08214", "^", 1.13),
}


def check_can_draw(path: Path) -> None:
    if path.suffix not in _SUFFIXES:
        raise BenchError(f"--chart {path}: the name must end in one of {', '.join(_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise BenchError("--chart needs matplotlib: pip install matplotlib")


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    suites = {
        suite: cases
        for suite, cases in by_suite(results["cases"]).items()
        if any(summarise(cases, name) for name in _STYLES)
    }
    if not suites:
        raise BenchError("nothing to chart: no case has times for both gemmc and a peer")
    widths = [1 + len(by_band(cases)) for cases in suites.values()]
    figure = Figure(figsize=(max(6.5, 1.3 * sum(widths)), 4.5), layout="constrained")
    panels = figure.subplots(1, len(suites), sharey=True, squeeze=False, width_ratios=widths)[0]
    for panel, (suite, cases) in zip(panels, suites.items(), strict=True):
        panel.set_title(suite)
        _draw_panel(panel, cases)
    panels[0].set_ylabel("fastest peer's time ÷ gemmc's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"{results['card']}: a dot a case, a line a band's geometric mean")
    figure.savefig(path, dpi=150)


def _draw_panel(panel: Axes, cases: Sequence[CaseResult]) -> None:
    panel.axhline(1, color="0.4", linewidth=1, linestyle="--")
    for name, (colour, marker, shift) in _STYLES.items():
        points = [(case["rows"] * shift, value) for case in cases if (value := ratio(case, name))]
        if points:
            x, y = zip(*points, strict=True)
            panel.scatter(x, y, s=18, color=colour, marker=marker, alpha=0.6, label=LABELS[name])
        for band in by_band(cases).values():
            if summary := summarise(band, name):
                panel.hlines(summary.mean, band[0]["rows"] / 1.3, band[-1]["rows"] * 1.3, colour)
    panel.set_xscale("log", base=4)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.minorticks_off()
    panel.set_xlabel("M")
    panel.grid(axis="y", alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
