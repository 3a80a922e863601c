"""The command line of the exporter."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import compiler
from .._errors import ArgumentError, Error
from ..jit import _target
from ..jit._export import write
from ..ops._options import FP8, REAL, SCALE
from ._dense import scaled_mm


def _shape(text: str) -> tuple[int, int]:
    if not (sizes := re.fullmatch(r"(\d+)[,x](\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not N,K")
    return int(sizes[1]), int(sizes[2])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m gemmc.export",
        description="Writes kernels as cubin, plan and C header.",
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("source", nargs="?", metavar="KERNEL.mlir", help="a kernel in tile IR")
    what.add_argument("--dense", type=_shape, metavar="N,K", help="scaled_mm for every M")
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER")
    parser.add_argument("--name", help="begins the files' names and the header's identifiers")
    parser.add_argument("--target", help="h100 (the default), h100-pcie, h200, h800 or h20")
    parser.add_argument("--max-shared-memory", type=int, metavar="BYTES")
    add = parser.add_argument_group("with --dense", argument_default=argparse.SUPPRESS).add_argument
    add("--dtype", choices=FP8)
    add("--scale-dtype", choices=SCALE)
    add("--bias-dtype", choices=REAL)
    add("--out-dtype", choices=REAL)
    add("--row-major-scales", action="store_true")
    add("--constant-weights", action="store_true")
    add("--batch-invariant", action="store_true")
    add("--num-sms", type=int)
    options = vars(parser.parse_args(arguments))
    source, dense, folder, name, *target = (
        options.pop(key)
        for key in ("source", "dense", "output", "name", "target", "max_shared_memory")
    )
    if options and not dense:
        parser.error(f"--{next(iter(options)).replace('_', '-')} needs --dense")
    try:
        with _target.Target(*target):
            if dense:
                print(scaled_mm(dense[0], dense[1], folder, name=name, **options))
            else:
                print(write(folder, name, [_compile(source)]))
    except (Error, OSError) as error:
        text = str(error)
        print(text if "error: " in text else f"{parser.prog}: error: {text}", file=sys.stderr)
        return 1
    return 0


def _compile(path: str) -> compiler.Bundle:
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeError as cause:
        raise ArgumentError(f"{path} is not UTF-8 text: {cause}") from None
    try:
        return compiler.compile_for(source, _target.restricted(_target.OFFLINE))
    except Error as error:
        raise type(error)(str(error).replace("<stdin>", path)) from None
