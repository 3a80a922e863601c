"""Compiles what is to be exported, and writes its files."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import _runtime, _timeline
from .._compiler import Bundle
from .._errors import ArgumentError, CompileError
from ..lang import _target
from ..lang._dtypes import bf16, e4m3, f32
from ..lang._kernel import Compiled
from ..lang._layouts import MAX_ALIGNMENT
from ..lang._schedule import count_in
from ..lang._signature import stand_in
from ..lang._sizes import cdiv
from ..ops import _dense
from ..ops._options import FP8, REAL, SCALE, dtype_among
from ._header import VERSION, checked_name, header, name_for

# Where the choice of tiles is looked up. Any M takes that of the next of these.
_ROWS = (*range(1, 64), *range(64, 1024, 16), *range(1024, 16385, 128))


def write(
    folder: str | os.PathLike[str],
    name: str | None,
    bundles: Sequence[Bundle],
    ranges: Sequence[tuple[int, int]] = ((0, 0),),
) -> Path:
    """Returns the header's path. `ranges` is as `header` takes it."""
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
    choices: list[dict[str, int | None]] = [{"max_rows": m, "kernel": i} for m, i in ranges]
    choices[-1]["max_rows"] = None
    index_file = {"format": "gemmc-export", "version": VERSION, "kernels": kernels}
    files[f"{name}.json"] = json.dumps(index_file | {"choices": choices}, indent=1).encode() + b"\n"
    files[f"{name}.h"] = header(name, bundles, ranges).encode()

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

    `name` begins the files' names and the header's identifiers. By default it is the kernel's.
    """
    if not isinstance(compiled, Compiled):
        raise ArgumentError(f"`compiled` must come from a kernel's `compile`, but is {compiled!r}")
    return write(
        folder, name, [Bundle(compiled.ptx, json.dumps(compiled.plan), "", compiled.cubin)]
    )


def scaled_mm(
    n: int,
    k: int,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    dtype: Any = e4m3,
    scale_dtype: Any = f32,
    bias_dtype: Any = None,
    out_dtype: Any = bf16,
    row_major_scales: bool = False,
    constant_weights: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
) -> Path:
    """Writes the kernels that `gemmc.ops.scaled_mm` uses for weights of `[n, k]` and every M.

    They are for an H100, or the enclosing Target. At every M, tensors must be row-major and 16-byte
    aligned, but `a_scale` has such columns unless `row_major_scales`. Returns the header's path.
    """
    n, k = count_in("n", n, 1, 2**31 - 1), count_in("k", k, 1, 2**31 - 1)
    name = checked_name(f"scaled_mm_{n}x{k}" if name is None else name)
    if _timeline.current.get() is not None:
        raise ArgumentError("kernels cannot be exported inside `gemmc.timeline`")
    operand, scale = (
        dtype_among(dtype, FP8, "dtype"),
        dtype_among(scale_dtype, SCALE, "scale_dtype"),
    )
    result, depth = dtype_among(out_dtype, REAL, "out_dtype"), cdiv(k, 128)
    bias = _runtime.bind(None).arguments[0]
    if bias_dtype is not None:
        bias = stand_in(dtype_among(bias_dtype, REAL, "bias_dtype")[n], "bias")

    def arguments(m: int) -> list[_runtime.Argument]:
        # A whole number of TMA's units, so that each layout is the same for every M.
        m = cdiv(m, MAX_ALIGNMENT) * MAX_ALIGNMENT
        a_scale = scale[m, depth] if row_major_scales else scale[depth, m].T
        inputs = operand[m, k], a_scale, operand[n, k], scale[cdiv(n, 128), depth]
        return [*(stand_in(tensor, "") for tensor in inputs), bias, stand_in(result[m, n], "")]

    problem = _dense._Problem(
        arguments(1), _target.OFFLINE, constant_weights, num_sms, batch_invariant
    )

    def variant(m: int) -> tuple[Any, ...]:
        return tuple(_dense._forms(arguments(m))), next(iter(problem.rank(m)))

    variants = {m: variant(m) for m in _ROWS}
    examples = {key: m for m, key in variants.items()}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        built = pool.map(lambda key: problem.build(key[0], problem.rank(examples[key])), examples)
        code = dict(zip(examples, map(_runtime.bundle_of, built), strict=True))
    bundles = list(dict.fromkeys(code.values()))
    runs = itertools.groupby(_ROWS, lambda m: bundles.index(code[variants[m]]))
    ranges = [(max(rows), index) for index, rows in runs]
    return write(folder, name, _with_common_guards(bundles), ranges)


def _with_common_guards(bundles: Sequence[Bundle]) -> list[Bundle]:
    """Makes each kernel refuse the layouts that any does.

    The kernels for few rows assume less, so a program tried only on those would fail at a larger M.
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
