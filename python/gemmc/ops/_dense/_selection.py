"""Chooses the tiles and schedule of the dense kernel, by the cost model and with no timing.

Each weight shape gets a short list of kernels, the best at a few values of M. Any other M takes the
best of that list, so a server compiles the list once and never again.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...lang._schedule import Schedule
from ...lang._sizes import cdiv
from ._cost import RATES, STEP, Gpu, Tiles, estimate_ns, usable_sms


@dataclass(frozen=True)
class Choice:
    bm: int
    bn: int
    bk: int
    schedule: Schedule


# Rows, columns, swap and warpgroups.
_SHAPES = [
    *((bm, bn, True, bn // 64) for bm in (8, 16, 32) for bn in (64, 128)),
    *((64, bn, False, 1) for bn in range(16, 145, 16)),
    *((128, bn, False, 2) for bn in (*range(32, 193, 16), 224, 256)),
    *((192, bn, False, 3) for bn in (64, 80, 96)),
    *((256, bn, False, 2) for bn in (64, 96, 112, 128)),
]
_SPLITS = (1, 2, 3, 4, 6, 8)
# The usual batch sizes each get their best kernel, unless a larger one's is as good. The rest of
# the list goes to the values of M that lose most without one, such as those just past a whole tile.
_USUAL_MS = (4096, 1024, 512, 256, 128, 64, 16, 8)
_OTHER_MS = (1, 24, 32, 48, 65, 96, 129, 192, 257, 320, 384, 448, 513, 576, 641, 768, 896)
_LARGE_MS = (1025, 1280, 1536, 1792, 2049, 2304, 2560, 3072, 3328, 3584, 4097, 6144, 16384)
_MAX_KERNELS = 12
_LEAST_SLOTS = 4


class _Problem(NamedTuple):
    n: int
    k: int
    gpu: Gpu
    shared_memory: int
    constant_weights: bool
    batch_invariant: bool

    @classmethod
    def of(cls, n: int, k: int, *, sms: int, target: str = "h100", **options: Any) -> _Problem:
        return cls(n, k, Gpu(sms, *RATES[target]), **options)

    def cost(self, tiles: Tiles, m: int) -> float:
        return estimate_ns(tiles, m, self.n, self.k, self.gpu, self.constant_weights)

    def count_waves(self, tiles: Tiles, m: int) -> int:
        resident = usable_sms(self.gpu.sms, tiles.cluster_size) * tiles.ctas_per_sm
        return int(cdiv(tiles.count_ctas(m, self.n), resident))

    def fits(self, tiles: Tiles) -> bool:
        area = tiles.bm * tiles.bn
        other_parts = 4 * area * (tiles.split_k - 1) // min(tiles.split_k, 4 * tiles.warpgroups)
        needed = _LEAST_SLOTS * (tiles.slot_bytes + 4 * tiles.bm + 256) + other_parts + 8192
        return (
            needed <= min(self.shared_memory, 232448 // tiles.ctas_per_sm - 512)
            and usable_sms(self.gpu.sms, tiles.cluster_size) > 0
            and (tiles.ctas_per_sm == 1 or area <= 64 * 128)
        )

    def allows_split(self, tiles: Tiles, m: int) -> bool:
        """A split changes the order of the sum, and pays only where SMs would otherwise be idle."""
        # A thread loads every CTA's part of its sums into registers at once.
        parts = tiles.split_k * tiles.bm * tiles.bn / (128 * tiles.warpgroups)
        return tiles.split_k == 1 or (
            not self.batch_invariant
            and cdiv(self.k, STEP) >= 2 * tiles.split_k
            and tiles.bm * tiles.bn <= 128 * 160
            and parts <= (200 if tiles.warpgroups * tiles.ctas_per_sm == 1 else 160)
            and (tiles.split_k == 2 or tiles.cluster == (1, 1))
            and self.count_waves(tiles, m) == 1
        )

    def deepened(self, tiles: Tiles) -> Tiles:
        """One warpgroup's short step is mostly handshakes, so it takes two at a time."""
        is_short = tiles.bm == 64 and tiles.bn <= 112 and tiles.ctas_per_sm == 1
        is_long = self.k % (2 * STEP) == 0 and self.k >= 8 * STEP * tiles.split_k
        fits = _LEAST_SLOTS * 2 * tiles.slot_bytes + 32768 <= self.shared_memory
        return tiles._replace(bk=2 * STEP) if is_short and is_long and fits else tiles

    def best_first(self, m: int) -> list[Tiles]:
        found = []
        for bm, bn, swap, warpgroups in _SHAPES:
            if (m > 2 * bm if swap else m <= 32) or bm >= 2 * m + 8:
                continue
            pairs = {(1, 1): True, (2, 1): m > bm, (1, 2): self.n > bn and m > bm}
            clusters = [cluster for cluster, has_peer in pairs.items() if has_peer]
            crowds = (1, 2, 3) if swap and warpgroups == 1 else (1, 2)
            count = cdiv(m, bm) * cdiv(self.n, bn)
            splits = [s for s in _SPLITS if s == 1 or count * s <= crowds[-1] * self.gpu.sms]
            for cluster, split_k, ctas in itertools.product(clusters, splits, crowds):
                tiles = self.deepened(Tiles(bm, bn, STEP, swap, warpgroups, cluster, split_k, ctas))
                # With room to spare, some SMs would take two CTAs while others take none.
                is_filled = tiles.count_ctas(m, self.n) > (ctas - 1) * self.gpu.sms
                if is_filled and self.fits(tiles) and self.allows_split(tiles, m):
                    found.append(tiles)
        return sorted(found, key=lambda tiles: self.cost(tiles, m))

    def complete(self, tiles: Tiles, m: int) -> Choice:
        """Fills in the choices that the cost model does not weigh."""
        steps = cdiv(self.k, STEP * tiles.split_k)
        is_crowded = tiles.ctas_per_sm > 1
        # Two warpgroups' narrow MMAs saturate shared memory, and the scales queue behind them.
        is_saturated = (tiles.bm, tiles.bn, tiles.cluster_size) == (128, 64, 1) and steps >= 12
        # A band of `a` stays in L2 while the weights stream past it, unless they stay there too.
        band = (4096 if self.k <= 2048 else 2048) // (max(tiles.bm, 128) * tiles.cluster[0])
        needs_band = self.n * self.k > 10_000_000 and tiles.split_k == 1
        needs_band &= not _reads_weights_once(tiles, m)
        # Weights that leave L2 first would be crowded out by a large result.
        streams = _reads_weights_once(tiles, m) and m * self.n < 2**21
        schedule = Schedule(
            swap=tiles.swap,
            warpgroups=tiles.warpgroups,
            cluster=tiles.cluster,
            split_k=tiles.split_k,
            ctas_per_sm=tiles.ctas_per_sm,
            in_flight=1 if is_saturated or (is_crowded and tiles.bm * tiles.bn > 64 * 80) else None,
            unroll=8 if steps >= 12 and tiles.bm > 64 and tiles.bn >= 64 else None,
            overlap_epilogue=False if self.count_waves(tiles, m) == 1 else None,
            band=band if needs_band else 1,
            # Memory would otherwise be idle between two kernels.
            prefetch=None if self.constant_weights or m > 256 else 2 if m <= 128 else 1,
            eviction={"b": "first"} if streams else None,
        )
        return Choice(tiles.bm, tiles.bn, tiles.bk, schedule)


def _reads_weights_once(tiles: Tiles, m: int) -> bool:
    return m <= tiles.bm * tiles.cluster[0]


class _Entry(NamedTuple):
    tiles: Tiles
    made_for: int
    choice: Choice


def _cost_at(problem: _Problem, entry: _Entry, m: int) -> float:
    """A kernel made for another M may lack the hints that this one wants."""
    cost = problem.cost(entry.tiles, m)
    if _reads_weights_once(entry.tiles, m) != _reads_weights_once(entry.tiles, entry.made_for):
        cost *= 1.25 if m > entry.made_for else 1.02
    # The model is blind to idle rows where memory is the limit, but they delay each step.
    if entry.tiles.bm >= 2 * m:
        cost *= 1 + 0.005 * min(entry.tiles.bm - m, 20)
    if entry.choice.schedule.overlap_epilogue is False and problem.count_waves(entry.tiles, m) > 1:
        cost *= 1.03
    return cost


@functools.lru_cache(maxsize=1024)
def _short_list(problem: _Problem) -> list[_Entry]:
    ms = (*_USUAL_MS, *_OTHER_MS, *_LARGE_MS)
    best = {m: found[:2] for m in ms if (found := problem.best_first(m))}
    pool = [_Entry(tiles, m, problem.complete(tiles, m)) for m in best for tiles in best[m]]
    least = {m: min(_cost_at(problem, e, m) for e in pool if e.made_for == m) for m in best}
    # How many times as long as the best each entry takes, at each M.
    losses = {entry: {m: _cost_at(problem, entry, m) / least[m] for m in best} for entry in pool}
    entries: list[_Entry] = []
    now = dict.fromkeys(best, math.inf)

    def take(entry: _Entry) -> None:
        entries.append(entry)
        now.update({m: min(now[m], losses[entry][m]) for m in best})

    def remaining(entry: _Entry) -> float:
        return sum((min(now[m], losses[entry][m]) - 1) ** 2 for m in best)

    for m in _USUAL_MS:
        if m in best and now[m] > 1.005:
            take(min((e for e in pool if e.made_for == m), key=lambda e: losses[e][e.made_for]))
    while best and len(entries) < _MAX_KERNELS and max(now.values()) > 1.04:
        take(min(pool, key=remaining))
    return entries


def rank(m: int, n: int, k: int, **options: Any) -> Iterator[Choice]:
    """Choices from the best to the smallest. The op takes the first that compiles."""
    problem = _Problem.of(n, k, **options)
    for entry in sorted(_short_list(problem), key=lambda entry: _cost_at(problem, entry, m)):
        yield entry.choice
    # A shallower tile rounds differently, but every M reaches these under the same budgets.
    for bk in (128, 64, 32):
        yield Choice(16, 64, bk, Schedule(swap=True))


def cover(n: int, k: int, **options: Any) -> list[Choice]:
    """Every choice that `rank` can put first."""
    choices = [entry.choice for entry in _short_list(_Problem.of(n, k, **options))]
    return choices or [next(rank(1, n, k, **options))]


def candidates(m: int, n: int, k: int, *, count: int = 16, **options: Any) -> list[Choice]:
    """The choices worth timing at this M, whether or not they are on the shape's list."""
    problem = _Problem.of(n, k, **options)
    return [problem.complete(tiles, m) for tiles in problem.best_first(m)[:count]]
