"""Times the probes, and makes a target description of the results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..bench._work import BenchError
from ..jit.autotune._timing import Call, race
from ..lang._schedule import Schedule
from ..runtime import Device, torch_dtype
from . import _probes
from ._probes import DEPTH, KEYS
from ._trials import Trial, aligned_to, build

FORMAT, VERSION = "gemmc-target", 1

_BY_THREADS = ("cp_async", "staged", "direct")
# Many CTAs read each operand of an MMA, so those come from 16 MB, which L2 holds.
_ROWS, _ROW_BYTES = 8192, 2048
# A trip's time is the difference between a long run and a short one, so the launch cancels.
_SHORT, _LONG = 32, 160
_CALLS = 4
# TMA cuts the rows of this tile into boxes of 128 bytes.
_WIDE, _BOXES = (4, 256), 8
# Pages, and tiles for registers, are usually read once, so those come from memory.
_CACHE_BYTES = 256 << 20
_PAGES, _TOKENS, _HEADS = (1, 4, 16, 64, 256), (1, 2, 8), 32


class Curve(NamedTuple):
    """One way of loading, to be timed at several sizes of tile."""

    consumer: str
    transfer: str
    vector: int = 16
    """The longest aligned run of bytes."""
    ctas: int = 1
    """CTAs of a cluster that all want the tile."""
    gathered: bool = False

    def shapes(self) -> list[tuple[int, int]]:
        if self.consumer == "mma":
            heights = (8, 32, 64, 128, 256) if self.vector >= 4 else (8, 32, 128)
            # Each CTA's part of a shared tile is at least 8 rows.
            return [(height, DEPTH) for height in heights if height >= 8 * self.ctas]
        if self.vector == 4:
            return [(height, 1) for height in (8, 128, 512)]
        return [(height, 32) for height in (1, 16, 64, 256) if height >= self.ctas]


def _curves() -> Iterator[Curve]:
    for consumer, vectors, clusters in (
        ("mma", (16, 8, 4, 2, 1), (2, 4, 8)),
        ("registers", (16, 4), (2,)),
    ):
        yield Curve(consumer, "tma")
        for transfer, ctas in itertools.product(("tma", "multicast", "dsm"), clusters):
            yield Curve(consumer, transfer, ctas=ctas)
        for transfer, vector in itertools.product(_BY_THREADS, vectors):
            if transfer != "cp_async" or vector >= 4:
                yield Curve(consumer, transfer, vector)
        for transfer in _BY_THREADS:
            yield Curve(consumer, transfer, vectors[0 if consumer == "mma" else 1], gathered=True)


def _integers(shape: Sequence[int], dtype: str, where: str) -> Any:
    """Values so small that the probes' sums are exact."""
    import torch

    return torch.randint(-1, 2, shape, dtype=torch.int8, device=where).to(torch_dtype(dtype))


class _Probes:
    """Makes the probes' calls. Those of tiles end with `first`, `trips` and `out`."""

    def __init__(self, sms: int, where: str) -> None:
        import torch

        self.sms = sms
        self.shuffled = functools.cache(
            lambda count: torch.randperm(count, dtype=torch.int32, device=where)
        )
        self.matrix = _integers((_ROWS, _ROW_BYTES), "e4m3", where)
        self.floats = _integers((_CACHE_BYTES // _ROW_BYTES, _ROW_BYTES // 4), "f32", where)
        self.aligned = functools.cache(functools.partial(aligned_to, self.matrix))
        self.resident = functools.cache(lambda rows, dtype: _integers((rows, DEPTH), dtype, where))
        self.cache = functools.cache(
            lambda dtype, size: _integers((_CACHE_BYTES // size,), dtype, where)
        )

    def tile(self, curve: Curve, shape: tuple[int, int], *, alone: bool) -> Trial:
        """One cluster with one slot shows the latency, and all with many the throughput."""
        # A cluster stays inside one group of SMs, so those of 4 and 8 reach only 120 in 132.
        reached = self.sms if curve.ctas <= 2 else self.sms * 120 // 132
        clusters = 1 if alone else reached // curve.ctas
        schedule = Schedule(
            warpgroups=2,
            cluster=(1, curve.ctas),
            ctas_per_sm=1,
            stages=1 if alone else None,
            unroll=1 if alone else None,
            in_flight=1 if alone and curve.consumer == "mma" else None,
            dependent_launch=False,
            transfers={"x": curve.transfer, "out": "direct"},
        )
        height = _ROWS if curve.consumer == "mma" else len(self.floats)
        rows = self.shuffled(height) if curve.gathered else None
        if curve.consumer == "registers":
            out = self.floats.new_empty((clusters, curve.ctas, *shape))
            return Trial(_probes.for_registers, (self.floats, rows, 0, _LONG, out), schedule)
        # The two warpgroups split the tile if they can, which halves the MMAs' time.
        other = 64 if shape[0] >= 16 else 128
        out = self.floats.new_empty((clusters, curve.ctas, other, shape[0]))
        operands = self.aligned(curve.vector), rows, self.resident(other, "e4m3")
        return Trial(_probes.for_mma, (*operands, 0, _LONG, out), schedule)

    def pages(self, dtype: str, page: int, tokens: int, transfer: str) -> Trial:
        size, sequences = 2 if dtype == "bf16" else 1, 2 * self.sms
        cache = self.cache(dtype, size).view(-1, page, DEPTH)
        order = self.shuffled(len(cache))
        table = order[: len(order) // sequences * sequences].view(sequences, -1)
        out = self.floats.new_empty((sequences, KEYS, tokens * _HEADS))
        schedule = Schedule(
            warpgroups=2 if tokens * _HEADS > 128 else 1,
            ctas_per_sm=1 if tokens * _HEADS > 128 else 2,
            unroll=1,
            dependent_launch=False,
            transfers={"x": transfer, "out": "direct"},
        )
        trips = table.shape[1] * page // KEYS
        operands = cache, table, self.resident(tokens * _HEADS, dtype)
        return Trial(_probes.paged, (*operands, trips, out), schedule)


def _nanoseconds_a_trip(trial: Trial) -> float:
    *operands, _, _, out = trial.arguments

    def caller(trips: int) -> Call:
        return lambda index: trial.run((*operands, index * _LONG, trips, out))

    calls = {trips: caller(trips) for trips in (_SHORT, _LONG)}
    times = race(calls, _CALLS, 0, evict=trial.kernel is _probes.for_registers)
    return round((times[_LONG] - times[_SHORT]) * 1e3 / (_LONG - _SHORT), 1)


def _gigabytes_a_second(trial: Trial) -> int:
    cache, table, _, trips, _ = trial.arguments
    moved = len(table) * trips * KEYS * DEPTH * cache.element_size()
    return round(moved / race({0: lambda _: trial.run()}, _CALLS, 0.002)[0] / 1e3)  # type: ignore[no-any-return]


def _check(trial: Trial, results: dict[Any, Any], key: Any) -> None:
    """Probes that differ only in how they load must agree."""
    out = trial.arguments[-1].fill_(float("nan"))
    trial.run()
    if not out.equal(results.setdefault(key, out.clone())):
        raise BenchError(f"a probe gave a wrong result with {trial.schedule}")


class Calibration:
    """All the probes, compiled. `where` is the PyTorch device of their tensors."""

    def __init__(self, device: Device, where: str) -> None:
        self.device, probes = device, _Probes(device.sms, where)
        self.tiles = {
            (curve, shape, alone): probes.tile(curve, shape, alone=alone)
            for curve in _curves()
            for shape in curve.shapes()
            for alone in (True, False)
        }
        self.pages = {
            (dtype, page, tokens, transfer): probes.pages(dtype, page, tokens, transfer)
            for dtype, page, tokens in itertools.product(("e4m3", "bf16"), _PAGES, _TOKENS)
            for transfer in ("tma", "cp_async")[page % KEYS != 0 :]
        }
        self.boxes = probes.tile(Curve("registers", "tma"), _WIDE, alone=False)
        trials = [self.boxes, *self.tiles.values(), *self.pages.values()]
        for trial, built in zip(trials, build(trials), strict=True):
            if built.refusal:
                raise BenchError(f"a probe does not compile with {trial.schedule}: {built.refusal}")

    def measure(self) -> dict[str, Any]:
        curves, results = [], dict[Any, Any]()
        for curve in _curves():
            times: dict[bool, list[float]] = {True: [], False: []}
            for shape, alone in itertools.product(curve.shapes(), times):
                trial = self.tiles[curve, shape, alone]
                _check(trial, results, (curve._replace(transfer="", vector=0), shape, alone))
                times[alone].append(_nanoseconds_a_trip(trial))
            element = 1 if curve.consumer == "mma" else 4
            sizes = [rows * columns * element for rows, columns in curve.shapes()]
            points = {"bytes": sizes, "latency_ns": times[True], "interval_ns": times[False]}
            curves.append(curve._asdict() | points)
        pages = []
        for key, trial in self.pages.items():
            trial.run()
            row = dict(zip(("dtype", "page", "tokens", "transfer"), key, strict=True))
            pages.append(row | {"gb_per_s": _gigabytes_a_second(trial)})
        self.boxes.run()
        return {
            "format": FORMAT,
            "version": VERSION,
            "target": self.device.target,
            "card": self.device.name,
            "tma_box_ns": round(_nanoseconds_a_trip(self.boxes) / _BOXES, 1),
            "curves": curves,
            "pages": pages,
        }
