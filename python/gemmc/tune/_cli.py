"""The command line of the autotuner."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import importlib
import io
import json
import os
import re
import runpy
import statistics
import sys
from collections.abc import Sequence
from typing import Any, cast

from .. import runtime
from .._errors import ArgumentError, Error
from ..bench._dense import SUITES
from ..jit._kernel import Kernel
from ..jit.autotune._autotuned import Autotuned
from ..jit.autotune._file import TuningFile
from ..jit.autotune._search import Trial
from ..jit.autotune._space import Candidate
from ..lang._dtypes import BY_NAME, Annotation
from ..lang._schedule import Schedule
from ..runtime._emulate import emulate
from ._dense import Outcome, Shape, tune_dense


def _shape(text: str) -> Shape:
    sizes = re.fullmatch(r"(\d+)[,x](\d+)[,x](\d+)", text)
    if not sizes or not all(0 < int(size) < 2**31 for size in sizes.groups()):
        raise argparse.ArgumentTypeError(f"{text!r} is not M,N,K with sizes from 1 to 2^31 - 1")
    return tuple(map(int, sizes.groups()))


def _axis(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    try:
        return name, list(ast.literal_eval(f"[{values}]"))
    except (SyntaxError, ValueError, TypeError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a name with Python literals, such as BM=64,128 or cluster=(1,1),(2,1)"
        ) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gemmc.tune",
        description="Finds the fastest constants and schedule of a kernel, or of scaled_mm.",
    )
    add = parser.add_argument
    add("kernel", nargs="?", metavar="FILE.py:KERNEL", help="or MODULE:KERNEL")
    add("arguments", nargs="*", metavar="ARGUMENT", help="e4m3[64,512], f32[4,64].T, 2.5 or None")
    add("--explain", action="store_true", help="only print the compiler's choices; needs no GPU")
    add("--grid", nargs="+", action="append", type=_axis, metavar="NAME=A,B", help="values to try")
    add("--no-refine", action="store_true", help="search only the grids")
    add("--file", help="the tuning file (default: the kernel's, or the cache's)")
    add("--show", metavar="FILE", help="print the winners in a tuning file")
    add("--dense", nargs="+", type=_shape, default=[], metavar="M,N,K", help="tune scaled_mm")
    add("--suite", nargs="+", choices=SUITES, default=[], help="the benchmark's dense shapes")
    add("--m", nargs="+", type=int, help="keep only the dense shapes with these M")
    add("--constant-weights", action="store_true", help="as scaled_mm's option")
    add("--log", metavar="FILE", help="write each trial as a line of JSON")
    add("--emulate", action="store_true", help="check the candidates on the CPU, with no timing")
    add("--quiet", action="store_true", help="show no progress")
    return parser


def _import_kernel(text: str) -> Kernel:
    source, _, name = text.rpartition(":")
    if not source:
        raise ArgumentError(f"name a kernel as FILE.py:KERNEL or MODULE:KERNEL, not {text!r}")
    try:
        if source.endswith(".py"):
            sys.path.insert(0, os.path.dirname(os.path.abspath(source)))
            names = runpy.run_path(source)
        else:
            names = vars(importlib.import_module(source))
    except ImportError as cause:
        raise ArgumentError(f"cannot import {source}: {cause}") from None
    kernels = {key: value for key, value in names.items() if isinstance(value, Kernel)}
    if name not in kernels:
        raise ArgumentError(
            f"{source} has no kernel `{name}`; it has {', '.join(kernels) or 'none'}"
        )
    return kernels[name]


def _stand_in(text: str) -> Any:
    """A dtype with a shape, a number or None."""
    tensor = re.fullmatch(r"(\w+)\[(\d+(?:,\d+)*)\](\.T)?", text.replace(" ", ""))
    if not tensor or tensor[1] not in BY_NAME:
        with contextlib.suppress(SyntaxError, ValueError, TypeError):
            return ast.literal_eval(text)
        raise ArgumentError(f"{text!r} is not a tensor such as bf16[64,128], a number or None")
    stand_in = BY_NAME[tensor[1]][tuple(map(int, tensor[2].split(",")))]
    return stand_in.T if tensor[3] else stand_in


def _value(text: str, on_gpu: bool) -> Any:
    """A random tensor, a number or None."""
    tensor = _stand_in(text)
    if not isinstance(tensor, Annotation):
        return tensor
    dtype, shape = tensor.dtypes[0], cast("tuple[int, ...]", tensor.shape)
    shape = shape[::-1] if tensor.column_major else shape
    if not dtype._is_float:
        raise ArgumentError(f"random integers in {text} would mean nothing; call `.tune` in Python")
    if on_gpu:
        import torch

        values = torch.randn(shape, device="cuda")
        values = values.abs() if dtype.name == "e8m0" else values
        array = values.to(runtime.torch_dtype(dtype.name))
        return array.permute(*reversed(range(len(shape)))) if tensor.column_major else array
    import numpy

    values = numpy.random.default_rng(0).standard_normal(shape, numpy.float32)
    array = runtime.empty(values, shape, dtype.name)
    array[...] = abs(values) if dtype.name == "e8m0" else values
    return array.T if tensor.column_major else array


def _record(trial: Trial) -> dict[str, Any]:
    outcome = {"microseconds": trial.microseconds, "failure": trial.failure}
    sizes = {"sizes": trial.sizes} if trial.sizes else {}
    return Candidate(trial.constants, trial.schedule).as_json() | sizes | outcome


def _tune_kernel(options: argparse.Namespace) -> list[dict[str, Any]]:
    kernel = _import_kernel(options.kernel)
    grids = [dict(grid) for grid in options.grid or ()]
    tuned = Autotuned(kernel, grids, options.file, None, not options.no_refine, not options.quiet)
    if isinstance(kernel, Autotuned):
        tuned._check, tuned._refine = kernel._check, kernel._refine and tuned._refine
        tuned._space = tuned._space if grids else kernel._space
        tuned._file = tuned._file if options.file else kernel._file
    trials = tuned.tune(*(_value(text, not options.emulate) for text in options.arguments))
    print(*trials, sep="\n")
    return list(map(_record, trials))


def _explain(options: argparse.Namespace) -> str:
    kernel = _import_kernel(options.kernel)
    axes = [axis for grid in options.grid or () for axis in grid]
    if any(len(values) != 1 for _, values in axes):
        raise ArgumentError("with --explain, --grid gives each name one value")
    given = {name: values[0] for name, values in axes}
    fields = {f.name: given.pop(f.name) for f in dataclasses.fields(Schedule) if f.name in given}
    arguments = map(_stand_in, options.arguments)
    schedule = Schedule(**fields) if fields else None
    return kernel.compile(*arguments, schedule=schedule, **given).explanation


def _row(outcome: Outcome) -> str:
    default, best = outcome.default, outcome.trials[0]
    figures = f"{default.failure or 'right':>28}"
    if outcome.gap is not None:
        figures = f"{default.microseconds:10.2f}{best.microseconds:10.2f}{outcome.gap:8.1%}"
    tiles = [str(trial._candidate) for trial in (default, best)]
    sizes = "".join(f"{size:7}" for size in outcome.shape)
    return f"{sizes}{figures}  {' -> '.join(dict.fromkeys(tiles))}"


def _tune_dense(shapes: Sequence[Shape], options: argparse.Namespace, log: Any) -> bool:
    """Whether every result was right."""
    device = runtime.EMULATOR if options.emulate else runtime.gpu()
    print(f"{device.name}\n{'M':>7}{'N':>7}{'K':>7}{'default µs':>11}{'best µs':>9}{'gap':>8}")
    gaps, right = [], True
    for outcome in tune_dense(
        shapes, device, constant_weights=options.constant_weights, progress=not options.quiet
    ):
        print(_row(outcome), flush=True)
        gaps += [] if outcome.gap is None else [outcome.gap]
        for trial in outcome.trials:
            record = {"shape": outcome.shape, "default": trial == outcome.default}
            print(json.dumps(record | _record(trial)), file=log, flush=True)
            if (trial.failure or "").startswith("wrong"):
                print(trial)
                right = False
    if gaps:
        print(f"mean gap {statistics.mean(gaps):.1%}, worst {max(gaps):.1%}, of {len(gaps)} shapes")
    return right


def _show(path: str) -> None:
    os.stat(path)
    for entry in TuningFile(path).read():
        print(f"{entry['kernel']} on {entry['gpu']}")
        for name, value in sorted(entry["arguments"].items()) + sorted(entry["given"].items()):
            print(f"  {name}: {value}")
        chosen = entry.get("chosen", {"constants": {}, "sizes": [], "schedule": {}})
        settings = sorted((chosen["constants"] | entry["constants"]).items())
        settings += [("sizes", chosen["sizes"])] * bool(chosen["sizes"])
        settings += sorted((chosen["schedule"] | entry["schedule"]).items())
        print("  winner:", " ".join(f"{name}={value}" for name, value in settings) or "as written")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = parser.parse_args(arguments)
    shapes = [*options.dense, *(shape for suite in options.suite for shape in SUITES[suite])]
    if sum(map(bool, (options.kernel, shapes, options.show))) != 1:
        parser.error("give one of: a kernel and its arguments, --dense or --suite, --show")
    shapes = [shape for shape in dict.fromkeys(shapes) if not options.m or shape[0] in options.m]
    if options.m and not shapes:
        parser.error("--m leaves no shape")
    if options.explain and not options.kernel:
        parser.error("--explain takes a kernel and its arguments")
    try:
        if options.explain:
            print(_explain(options), end="")
            return 0
        if options.show:
            _show(options.show)
            return 0
        if not options.emulate:
            try:
                runtime.gpu()
            except Error as cause:
                raise Error(f"{cause}. With no GPU, --emulate checks the candidates.") from None
        device = emulate() if options.emulate else contextlib.nullcontext()
        with open(options.log or os.devnull, "w") as log, device:
            if shapes:
                return 0 if _tune_dense(shapes, options, log) else 1
            log.writelines(json.dumps(record) + "\n" for record in _tune_kernel(options))
            return 0
    except (Error, OSError, ImportError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
