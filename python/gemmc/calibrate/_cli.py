"""The command line."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import runtime
from .._errors import Error
from ..bench._work import BenchError
from ..jit._target import OFFLINE, Target, read_target_file, restricted
from . import _charts, _check, _sweeping, _sweeps
from ._cases import CASES
from ._families import FAMILIES
from ._measure import Calibration


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gemmc.calibrate",
        description="Measures this GPU, and fits the compiler's cost model to it.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="measure, and write a target file"
    )
    source.add_argument("--target-file", type=Path, metavar="FILE", help="check or chart this file")
    parser.add_argument(
        "--check", action="store_true", help="race the planner's choices against forced ones"
    )
    parser.add_argument("--charts", type=Path, metavar="FOLDER", help="draw the measurements")
    model = parser.add_argument_group("the times of whole kernels").add_argument
    model("--sweep", type=Path, metavar="FILE", help="time many choices, and add them to FILE")
    model("--seconds", type=float, default=240, help="the most that a sweep takes (default: 240)")
    model("--families", nargs="+", choices=FAMILIES, metavar="NAME", help="sweep only these")
    model("--fit", nargs="+", type=Path, metavar="FILE", help="fit -o's model to these sweeps")
    model("--regret", nargs="+", type=Path, metavar="FILE", help="judge the model by these sweeps")
    return parser


def _find_gpu() -> runtime.Device:
    try:
        import torch
    except ImportError as error:
        raise BenchError(f"measuring needs a Hopper GPU and PyTorch ({error})") from error
    if not torch.cuda.is_available():
        raise BenchError("measuring needs a Hopper GPU, and PyTorch finds no GPU")
    return runtime.gpu(torch.cuda.current_device())


def _spell(description: Mapping[str, Any]) -> str:
    """JSON with a line for each measurement."""

    def value(item: Any) -> str:
        if isinstance(item, dict):
            return json.dumps(item, indent=4).replace("\n}", "\n  }")
        if not isinstance(item, list):
            return json.dumps(item)
        return "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in item) + "\n  ]"

    fields = [f'  "{name}": {value(item)}' for name, item in description.items()]
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _time_choices(options: argparse.Namespace) -> list[_sweeps.Measured]:
    device = restricted(_find_gpu())
    shapes = [
        [(name, shape) for shape in FAMILIES[name].shapes] for name in options.families or FAMILIES
    ]
    # Every family gets its turn before the time is up, and what the file lacks comes first.
    cases = [case for row in itertools.zip_longest(*shapes) for case in row if case]
    if options.sweep and options.sweep.exists():
        done = {measured.case for measured in _sweeps.read([options.sweep])}
        cases.sort(key=done.__contains__)
    sweep = []
    with open(options.sweep or os.devnull, "a", encoding="utf-8") as file:
        file.write(f"# {device.name} target={device.target}\n")
        for measured in _sweeping.sweep(cases, device, options.seconds, time.time_ns()):
            sweep.append(measured)
            file.write(measured.line())
            file.flush()
    print(f"Timed {len(sweep)} kernels on {device.name}.")
    return sweep


def _calibrate(options: argparse.Namespace) -> None:
    """Measures the transfers, and fits the rest of the model to a sweep."""
    path = options.output
    if path.is_dir() or not path.parent.is_dir():
        raise BenchError(f"cannot write {path}: name a file in a folder that exists")
    sweep = list(_sweeps.read(options.fit or ()))
    if options.fit and path.exists():
        description = json.loads(read_target_file(path))
    else:
        device = _find_gpu()
        description = Calibration(device, "cuda").measure()
        path.write_text(_spell(description))
        print(f"Measured the transfers of {device.name}, and wrote {path}.")
    # A GPU that was busy with other work can give times that make no sense, which this refuses.
    with Target(file=path):
        sweep += _time_choices(options) if options.sweep or not options.fit else []
        contests, fitted = _sweeps.judge(sweep, OFFLINE, fit=True)
    description["model"] = {name: float(f"{value:.4g}") for name, value in sorted(fitted.items())}
    path.write_text(_spell(description))
    print(f"{_sweeps.report(contests)}\n\nFitted the model, and wrote {path}.")


def _check_transfers() -> bool:
    print(f"Microseconds a call, on {_find_gpu().name}.\n\n{_check.heading()}")
    outcomes = []
    for contest in _check.prepare(CASES, "cuda"):
        contest.verify()
        outcomes.append(contest.time())
        print(_check.row(outcomes[-1]), flush=True)
    passed, summary = _check.verdict(outcomes)
    print(f"\n{summary}")
    return passed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    path = options.output or options.target_file
    if not (options.output or options.check or options.charts or options.sweep or options.regret):
        parser.error("give -o, --check or --charts; or --sweep or --regret")
    if options.fit and not options.output:
        parser.error("--fit needs -o")
    if options.charts and not path:
        parser.error("--charts needs -o or --target-file")
    try:
        if options.output:
            _calibrate(options)
        if options.charts:
            _charts.draw(json.loads(read_target_file(path)), options.charts)
        with Target(file=path):
            if options.sweep and not options.output:
                _time_choices(options)
            if options.regret:
                print(_sweeps.report(_sweeps.judge(_sweeps.read(options.regret), OFFLINE)[0]))
            return int(options.check and not _check_transfers())
    except (BenchError, Error, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
