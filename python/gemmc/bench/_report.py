"""Results as Markdown, padded so that it also reads well in a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from ._results import (
    CaseResult,
    HostResult,
    Outcome,
    Results,
    by_band,
    by_suite,
    our_failures,
    ratio,
    shape_text,
    summarise,
)
from ._work import LABELS, OURS


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [f"`{results['command']}` on {results['card']}, {results['date']}.\n{versions}."]
    cases = results["cases"]
    if cases:
        parts += _case_section(cases)
    for name in OURS:
        parts += _summary_section(cases, name)
    if results["host"]:
        parts += _host_section(results["host"])
    if failures := our_failures(cases):
        parts += ["### Failures", "These cases are left out of the means."]
        parts.append("\n".join(_failure_line(case, name) for case, name in failures))
    if not results["complete"]:
        parts.append("**The run stopped early: cases are missing.**")
    return "\n\n".join(parts) + "\n"


def outcome_text(outcome: Outcome | None) -> str:
    if outcome is None:
        return "-"
    return outcome["failure"] if "failure" in outcome else f"{outcome['us']:.1f}"


def _case_section(cases: Sequence[CaseResult]) -> list[str]:
    names = [name for name in LABELS if any(name in case["outcomes"] for case in cases)]
    ours = [name for name in names if name in OURS]
    # The long label would double the table's width.
    short = LABELS | {"gemmc_constant": "gemmc*", "gemmc_open": "gemmc†", "unscaled": "unscaled"}
    header = ["Shape", *(short[name] for name in names)]
    header += [short[name].replace("gemmc", "Ratio") for name in ours]
    rows = [
        [
            shape_text(case["shape"]),
            *(outcome_text(case["outcomes"].get(name)) for name in names),
            *(_ratio_text(ratio(case, name)) for name in ours),
        ]
        for case in cases
    ]
    notes = ["Microseconds a call."]
    if ours:
        notes.append("A ratio is the fastest peer's time ÷ gemmc's: above 1, gemmc wins.")
    if "gemmc_constant" in names:
        notes.append("Columns marked * are with `constant_weights=True`.")
    if "gemmc_open" in names:
        notes.append("Columns marked † are the README's kernel, which also adds a bias.")
    if "unscaled" in names:
        notes.append("Unscaled FP8 (cuBLASLt, one scale a tensor) is an easier job, and no peer.")
    if "bf16" in names:
        notes.append(
            "cuBLAS BF16 multiplies operands that were widened beforehand, and is no peer."
        )
    return ["### Cases", "\n".join(notes), _table(header, rows)]


def _summary_section(cases: Sequence[CaseResult], name: str) -> list[str]:
    rows = []
    for suite, members in by_suite(cases).items():
        bands = by_band(members)
        if len(bands) > 1:
            bands["all"] = members
        for band, banded in bands.items():
            if (fastest := summarise(banded, name)) is None:
                continue
            deepgemm = summarise(banded, name, ["deepgemm"])
            rows.append(
                [
                    suite,
                    band,
                    _count_text(fastest.cases, len(banded)),
                    _ratio_text(fastest.mean),
                    _ratio_text(deepgemm.mean if deepgemm else None),
                    f"{fastest.worst:.3f} at {shape_text(fastest.worst_shape)}",
                ]
            )
    header = ["Suite", "M", "Cases", "Against fastest peer", "Against DeepGEMM", "Worst case"]
    return [f"### Geometric means: {LABELS[name]}", _table(header, rows)] if rows else []


def _host_section(host: Sequence[HostResult]) -> list[str]:
    header = ["Library", "Shape", "Warm call, µs", "First call, s", "Import, s"]
    rows = [
        [
            LABELS[entry["contender"]],
            shape_text(entry["shape"]),
            f"{entry['warm_call_us']:.1f}",
            f"{entry['first_call_s']:.2f}",
            f"{entry['import_s']:.2f}",
        ]
        for entry in host
    ]
    note = "Eager calls in a fresh process with an empty kernel cache, after PyTorch has started."
    return ["### Host time", note, _table(header, rows)]


def _failure_line(case: CaseResult, name: str) -> str:
    outcome = case["outcomes"][name]
    where = f"{LABELS[name]} at {shape_text(case['shape'])}"
    return f"- {where}: {outcome['failure']}: {outcome['reason']}"


def _ratio_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _count_text(counted: int, total: int) -> str:
    return str(total) if counted == total else f"{counted} of {total}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    first, *others = (max(3, *map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in others)]
    lines = (
        " | ".join([cells[0].ljust(first), *map(str.rjust, cells[1:], others)])
        for cells in (header, rule, *rows)
    )
    return "\n".join(f"| {line} |" for line in lines)
