"""The command line."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import runtime
from .._errors import Error
from ..bench._work import BenchError
from ..jit._target import Target, read_target_file
from . import _charts, _check
from ._cases import CASES
from ._measure import Calibration


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gemmc.calibrate",
        description="Measures what each transfer costs on this GPU, for the compiler to plan by.",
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
        if not isinstance(item, list):
            return json.dumps(item)
        return "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in item) + "\n  ]"

    fields = [f'  "{name}": {value(item)}' for name, item in description.items()]
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _calibrate(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise BenchError(f"cannot write {path}: name a file in a folder that exists")
    device = _find_gpu()
    path.write_text(_spell(Calibration(device, "cuda").measure()))
    # A GPU that was busy with other work can give times that make no sense.
    read_target_file(path)
    print(f"Measured {device.name}, and wrote {path}.")


def _sweep() -> bool:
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
    if not (options.output or options.check or options.charts):
        parser.error("give -o, --check or --charts")
    if options.charts and not path:
        parser.error("--charts needs -o or --target-file")
    try:
        if options.output:
            _calibrate(path)
        if options.charts:
            _charts.draw(json.loads(read_target_file(path)), options.charts)
        with Target(file=path):
            return int(options.check and not _sweep())
    except (BenchError, Error, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
