"""Chooses the tiles of a quantiser."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ... import runtime
from ...jit._kernel import Kernel
from ...lang._layouts import MAX_ALIGNMENT
from ...lang._schedule import Schedule
from ...runtime import Argument, Device
from .._fitting import Tiling, first_that_fits, restricted


def is_column_major(x: Argument) -> bool:
    return x.strides[-2] == 1 and x.strides[-1] != 1 and min(x.shape[-2:]) > 1


def _tilings(rows: int, columns: int | None, x: Argument) -> Iterator[Tiling]:
    m, k = x.shape[-2:]

    def tiling(bm: int, bk: int, run: int = 1, **schedule: Any) -> Tiling:
        return Tiling({"BM": bm, "BK": bk, "RUN": run}, Schedule(**schedule))

    # Many CTAs keep memory busy, but leave registers only for packed vectors of 16-bit elements.
    is_packed = (
        x.dtype != "f32"
        and x.address % MAX_ALIGNMENT == k % 128 == 0
        and all(stride == 1 or stride % 8 == 0 for stride in x.strides)
        and 1 in x.strides[-2:]
    )
    if is_column_major(x):
        if is_packed and m % 128 == 0 and columns is not None:
            yield tiling(128, 128, 16, warpgroups=1, ctas_per_sm=3)
        yield tiling(max(rows, 64), 128, 8, warpgroups=1 + (rows > 64))
    elif columns is None:
        width = min(max(1 << (k - 1).bit_length(), 256), 4096)
        if is_packed and width == 4096:
            yield tiling(1, width, ctas_per_sm=8)
        yield tiling(4096 // width, width)
    else:
        if is_packed and rows == 128:
            yield tiling(rows, 128, warpgroups=4, ctas_per_sm=2)
        yield tiling(max(rows, 32), 128)


def choose(
    kernel: Kernel,
    arguments: Sequence[Argument],
    constants: Mapping[str, Any],
    device: Device,
    num_sms: int | None,
) -> runtime.Kernel:
    forms = kernel._signature.specialise(arguments, constants)
    tilings = _tilings(constants.get("ROWS", 1), constants.get("COLUMNS"), arguments[0])
    return first_that_fits("quantize", kernel, forms, constants, tilings, *restricted(device))
