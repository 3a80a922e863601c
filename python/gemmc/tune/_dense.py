"""Measures how far the tiles that `scaled_mm` chooses are from the best that it could."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from .. import compiler, runtime
from .._errors import CompileError
from ..jit.autotune._rig import Expected, Rig
from ..jit.autotune._search import Builder, Progress, Search, Trial
from ..jit.autotune._space import Candidate
from ..lang._dtypes import bf16, e4m3, f32
from ..lang._schedule import Schedule
from ..lang._signature import stand_in
from ..lang._sizes import cdiv
from ..ops._dense.matmul import matmul

_RANKED = 16

Shape = tuple[int, ...]
_Jobs = dict[Candidate, "Future[compiler.Bundle]"]


class Outcome(NamedTuple):
    shape: Shape
    default: Trial
    trials: list[Trial]
    """From the best."""

    @property
    def gap(self) -> float | None:
        """How much longer the default takes than the best, as a fraction."""
        ours, best = self.default.microseconds, self.trials[0].microseconds
        return ours / best - 1 if ours and best else None


class _DenseRig(Rig):
    """The benchmark's operands, checked against their FP64 product."""

    def __init__(self, pool: Any, shape: Shape, emulated: bool) -> None:
        from ..bench import _data

        m, n, k = shape
        sets, rotation = (
            (_data.dense_operands(pool, m, n, k, 1), None)
            if emulated
            else _data.dense_sets(pool, m, n, k)
        )
        super().__init__([(*x[:4], None, x.out, None) for x in sets], rotation, None)
        self._out = sets[0].out
        self._expected = Expected(_data.dense_reference(sets[0]), "bf16")

    def check(self, kernel: runtime.Kernel, access: Mapping[str, str]) -> str | None:
        self._out.fill_(float("nan"))
        self.launch(kernel)
        count = self._expected.difference(self._out)
        return count and f"it differs from the FP64 product in {count}"


def _submit(builder: Builder, shape: Shape, device: runtime.Device, constant: bool) -> _Jobs:
    """The compiles for a shape. The first is of the choice that the op makes."""
    m, n, k = shape
    depth, kernel = cdiv(k, 128), matmul(False)
    a_scale = stand_in(f32[m, depth], "")._replace(strides=(1, cdiv(m, 4) * 4))
    tensors = e4m3[m, k], a_scale, e4m3[n, k], f32[cdiv(n, 128), depth], None, bf16[m, n]
    request = kernel._describe(tensors, None, {"CONSTANT_WEIGHTS": constant}, device)
    selection = kernel._selection(request)
    default = selection.choose(request.point)
    return {
        Candidate({}, Schedule(), choice): builder.submit(request.source, choice)
        for choice in (default, *selection.rank(request.point, _RANKED))
    }


def tune_dense(
    shapes: Sequence[Shape], device: runtime.Device, *, constant_weights: bool, progress: bool
) -> Iterator[Outcome]:
    from ..bench._data import Pool

    pool = Pool("cpu" if device.emulated else "cuda")
    with Builder(device) as builder:
        # Later shapes compile while earlier ones are timed.
        submitted = [_submit(builder, shape, device, constant_weights) for shape in shapes]
        for shape, jobs in zip(shapes, submitted, strict=True):
            title = " x ".join(map(str, shape))
            search = Search(_DenseRig(pool, shape, device.emulated), Progress(title, progress))
            search.heat(jobs)
            default = next((c for c in jobs if not jobs[c].exception()), None)
            if default is None:
                raise CompileError(f"`scaled_mm` has no tiles for {title}")
            search.final([default])
            yield Outcome(shape, search.trial_of(default), search.trials())
