"""Compiles what is to be exported, and writes its files."""

from __future__ import annotations

import bisect
import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .._errors import ArgumentError, CompileError
from ..compiler import Bundle
from ._chain import Chain
from ._header import VERSION, Size, checked_name, header, name_for
from ._kernel import Compiled
from ._selection import Point, Selection


def _write_short_list(
    folder: str | os.PathLike[str], name: str | None, selection: Selection | Chain, point: Point
) -> Path:
    """Builds and writes every kernel of the short list. `point` has the sizes of a typical call."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        if isinstance(selection, Chain):
            points, limits, table = selection.tabulate(point)
            bundles = [bundle for _, bundle in pool.map(selection.build, points)]
        else:
            choices, limits, table, _ = selection.short_list
            bundles = [built.bundle for built in pool.map(selection.build, range(len(choices)))]
    return write_table(folder, name, bundles, limits, table, point)


def write_table(
    folder: str | os.PathLike[str],
    name: str | None,
    bundles: Sequence[Bundle],
    limits: Mapping[str, Sequence[int]],
    table: Sequence[int],
    point: Point,
) -> Path:
    """`limits` and `table` are as a short list's, whose entries the `bundles` are."""
    places = {each["name"]: i for i, each in enumerate(json.loads(bundles[0].plan)["arguments"])}
    sizes = []
    for spelling, ends in limits.items():
        argument, _, dimension = spelling.partition(".")
        sizes.append(Size(places[argument], int(dimension) if dimension else None, ends))
    # Two entries that did not fit may have fallen back on one kernel.
    codes = [bundles[entry]._replace(explain="") for entry in table]
    distinct = list(dict.fromkeys(codes))
    cells = [distinct.index(code) for code in codes]
    typical = [point[spelling] for spelling in limits]
    return write(folder, name, _with_common_guards(distinct), sizes, cells, typical)


def _with_common_guards(bundles: Sequence[Bundle]) -> list[Bundle]:
    """Makes each kernel refuse the layouts that any does.

    The kernels for small sizes assume less, so a program tried only on those would fail later.
    """
    plans = [json.loads(bundle.plan) for bundle in bundles]
    # A guard that names no argument is a limit of its own kernel's tiles.
    guards = [
        {(g["argument"], g["message"]): g for g in plan["guards"] if "argument" in g}
        for plan in plans
    ]
    common = {key: guard for own in guards for key, guard in own.items()}
    for plan, own in zip(plans, guards, strict=True):
        plan["guards"] += [guard for key, guard in common.items() if key not in own]
    return [b._replace(plan=json.dumps(plan)) for b, plan in zip(bundles, plans, strict=True)]


def _choices_by_rows(
    sizes: Sequence[Size], table: Sequence[int], typical: Sequence[int]
) -> list[dict[str, int | None]]:
    """The table along the first argument's rows, with any other size at its typical value."""
    choices: list[dict[str, int | None]] = []
    ends = next((size.limits for size in sizes if size[:2] == (0, 0)), ())
    for rows in [*ends, None]:
        cell = 0
        for size, value in zip(sizes, typical, strict=True):
            if size[:2] == (0, 0):
                value = sys.maxsize if rows is None else rows
            cell = cell * (len(size.limits) + 1) + bisect.bisect_left(size.limits, value)
        if choices and choices[-1]["kernel"] == table[cell]:
            choices.pop()
        choices.append({"max_rows": rows, "kernel": table[cell]})
    return choices


def write(
    folder: str | os.PathLike[str],
    name: str | None,
    bundles: Sequence[Bundle],
    sizes: Sequence[Size] = (),
    table: Sequence[int] = (0,),
    typical: Sequence[int] = (),
) -> Path:
    """Returns the header's path. `sizes` and `table` are as `header` takes them."""
    name = name_for(json.loads(bundles[0].plan)["name"]) if name is None else checked_name(name)
    files: dict[str, bytes] = {}
    kernels = []
    for index, bundle in enumerate(bundles):
        if bundle.cubin is None:
            raise CompileError(
                "an export needs ptxas; `python -m gemmc.doctor` says where it looks"
            )
        parts = {"plan": bundle.plan.encode(), "ptx": bundle.ptx.encode(), "cubin": bundle.cubin}
        names = {kind: f"{name}.{index}.{kind}" + ".json" * (kind == "plan") for kind in parts}
        files |= {names[kind]: content for kind, content in parts.items()}
        kernels.append(names)
    listing = {"format": "gemmc-export", "version": VERSION, "kernels": kernels}
    listing["choices"] = _choices_by_rows(sizes, table, typical)
    if sizes:
        listing |= {"sizes": [size._asdict() for size in sizes], "table": table}
    files[f"{name}.json"] = json.dumps(listing, indent=1).encode() + b"\n"
    files[f"{name}.h"] = header(name, bundles, sizes, table).encode()

    # A full disk must not leave half of an older export replaced.
    partial = {Path(folder, f".{os.urandom(8).hex()}.partial"): file for file in files}
    try:
        os.makedirs(folder, exist_ok=True)
        for path, file in partial.items():
            path.write_bytes(files[file])
        for path, file in partial.items():
            path.replace(path.with_name(file))
    except OSError as error:
        for path in partial:
            with contextlib.suppress(OSError):
                path.unlink()
        raise ArgumentError(f"cannot export to {os.fspath(folder)}: {error.strerror}") from error
    return Path(folder, f"{name}.h")


def kernel(compiled: Compiled, folder: str | os.PathLike[str], *, name: str | None = None) -> Path:
    """Writes what `Kernel.compile` returned, and returns the path of its C header.

    For a kernel with open sizes it writes the kernels that serve every value of the dynamic sizes.
    `name` begins the files' names and the header's identifiers. By default it is the kernel's.
    """
    if not isinstance(compiled, Compiled):
        raise ArgumentError(f"`compiled` must come from a kernel's `compile`, but is {compiled!r}")
    name = None if name is None else checked_name(name)
    if compiled._selection is not None and compiled._point is not None:
        return _write_short_list(folder, name, compiled._selection, compiled._point)
    return write(
        folder, name, [Bundle(compiled.ptx, json.dumps(compiled.plan), "", compiled.cubin)]
    )
