"""The dense product as a model runs it: after another library's kernel, whose time counts too.

A chain of one product flatters dependent launch. The kernel in between does not take part in that.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..jit.autotune._timing import Call
from . import _dense
from ._work import Shape, Workload

if TYPE_CHECKING:
    from ._data import Pool

DIMENSIONS, rows = _dense.DIMENSIONS, _dense.rows
_WEIGHTS = ((2112, 7168), (4096, 7168), (7168, 2048), (24576, 1536))
SUITES = {"baseline": [(m, n, k) for m in (1, 16, 128, 512) for n, k in _WEIGHTS]}


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    work = _dense.workload(shape, names, pool)
    residual = work.output.new_zeros((shape[0], shape[2]))

    def after_another(product: Call, index: int) -> None:
        residual.add_(1)
        product(index)

    contenders = {
        name: replace(
            own, variants={v: functools.partial(after_another, c) for v, c in own.variants.items()}
        )
        for name, own in work.contenders.items()
    }
    return replace(work, contenders=contenders)
