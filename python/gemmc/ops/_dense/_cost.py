"""Estimates the time of the dense kernel from its tiles and the GPU's description.

A CTA's step along K is bound by the tensor cores or by its loads, and the whole kernel by its steps
or by memory. docs/performance.md says how well the model ranks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .edges import ROW_STEP, column_step

STEP = 128
"""Elements of K in one step."""


class Fit(NamedTuple):
    """The model's coefficients, which tools/fit_cost.py fitted to a sweep on an H100."""

    mma_ns: float = 0.352
    operand_row: float = 1.03
    column_scale: float = 2.11
    block_scale: float = 3.09
    tall: float = 1.04
    load_bytes_per_ns: float = 202
    slot_ns: float = 9.58
    power: float = 0.667
    shared_row_ns: float = 2.18
    side_by_side: float = 0.0301
    drifted_row_ns: float = 0.096
    missing_row_ns: float = 3.22
    tile_ns: float = 136
    store_ns: float = 0.0196
    narrow_store_ns: float = 0.0129
    reread: float = 1.18
    result_bytes: float = 1.75
    idle: float = 0.264
    later_wave_ns: float = 41.5
    launch_ns: float = 1560
    constant_ns: float = 630
    last_store_ns: float = 0.0566
    multicast_ns: float = 151
    sum_ns: float = 0.0571
    warpgroup_sum_ns: float = 0.0735


FIT = Fit()


class Gpu(NamedTuple):
    sms: int
    bytes_per_ns: float
    tensor_rate: float
    """Of one SM, relative to the H100's."""


# Memory and tensor rates. Those of the H100 and H200 are measured; the rest are from data sheets.
RATES = {
    "h100": (3150, 1.0),
    "h100-pcie": (1800, 0.89),
    "h200": (4350, 1.0),
    "h800": (3150, 1.0),
    "h20": (3600, 0.25),
}

# A cluster stays inside one group of SMs. These groups explain how many clusters of 3, 4, 6 and 8
# were seen to run at once on 132 SMs; clusters of 1 and 2 reach every SM.
_SM_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)


class Tiles(NamedTuple):
    bm: int
    bn: int
    bk: int
    swap: bool
    warpgroups: int
    cluster: tuple[int, int]
    split_k: int
    ctas_per_sm: int

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.split_k

    @property
    def slot_bytes(self) -> int:
        """For each step that a slot holds."""
        return (self.bm + self.bn) * STEP

    def count_clusters(self, m: int, n: int) -> tuple[int, int]:
        rows, columns = self.bm * self.cluster[0], self.bn * self.cluster[1]
        return math.ceil(m / rows), math.ceil(n / columns)

    def count_ctas(self, m: int, n: int) -> int:
        return math.prod(self.count_clusters(m, n)) * self.cluster_size


def usable_sms(sms: int, cluster_size: int) -> int:
    if cluster_size > 2:
        sms = sms * sum(group - group % cluster_size for group in _SM_GROUPS) // 132
    return sms - sms % cluster_size


def _slower(a: float, b: float, sharpness: float) -> float:
    """The time of two things that overlap, though never perfectly."""
    return math.pow(a**sharpness + b**sharpness, 1 / sharpness)


def _tensor_ns(tiles: Tiles, gpu: Gpu, fit: Fit) -> float:
    """One step's MMAs and promotions, on a GPU that is otherwise idle."""
    rows, columns = (tiles.bn, tiles.bm) if tiles.swap else (tiles.bm, tiles.bn)
    width: float = columns
    sums = rows * columns / (128 * tiles.warpgroups)
    if sums + width / 2 + 26 > (152 if tiles.warpgroups == 3 else 232):
        width /= 2
    # A narrow MMA is bound by reading its operands from shared memory.
    work = max(2 * width / gpu.tensor_rate, fit.operand_row * (64 + width))
    # Each distinct scale along wgmma's columns costs a read and two multiplications.
    if tiles.swap:
        work += fit.column_scale * width
    elif 128 % columns:
        work += fit.block_scale * columns / math.gcd(columns, 128)
    mmas = rows * columns / (64 * width)
    return mmas * work * fit.mma_ns * (fit.tall if tiles.bm == 256 else 1)


def _step_ns(tiles: Tiles, m: int, n: int, gpu: Gpu, waves: int, busy: float, fit: Fit) -> float:
    """The mean time of a step in the CTA that ends last."""
    load = tiles.slot_bytes / fit.load_bytes_per_ns
    step = _slower(_tensor_ns(tiles, gpu, fit), load, 3) + fit.slot_ns * STEP / tiles.bk
    # Busy SMs slow one another, through the power limit and through L2. What counts there is the
    # larger operand, if several clusters read it.
    step *= 1 + fit.power * busy
    (down, across), (rows, columns) = tiles.count_clusters(m, n), tiles.cluster
    shared = m * tiles.bm / columns * (across > 1) + n * tiles.bn / rows * (down > 1)
    step = _slower(step, fit.shared_row_ns * busy * shared / (m + n), 8)
    # After the first wave the CTAs drift apart, and L2 serves each of them alone.
    step += fit.drifted_row_ns * busy * (tiles.bm / columns + tiles.bn / rows) * (1 - 1 / waves)
    # Neighbours share their reads in L2. A pair side by side shares `a` in place of `b`.
    if columns > 1 and tiles.bm <= 128:
        step *= 1 + fit.side_by_side * (n - m) / (n + m)
    # TMA takes several times as long to fill a row outside the tensor as to load one.
    # The last of several tiles is moved back inside.
    missing_rows = -m % (ROW_STEP if 64 <= tiles.bm < m else tiles.bm)
    missing_columns = -n % (column_step(tiles.bn) if tiles.bn < n else tiles.bn)
    delay = 0.0
    for missing, count in ((missing_rows, down), (missing_columns / rows, across)):
        at_edge = _slower(step, load + fit.missing_row_ns * missing, 4) - _slower(step, load, 4)
        delay += at_edge / min(waves, count)
    return step + delay


def _memory_ns(tiles: Tiles, m: int, n: int, k: int, gpu: Gpu, busy: float, fit: Fit) -> float:
    down, across = tiles.count_clusters(m, n)
    operands = k * (m * (fit.reread if across > 1 else 1) + n * (fit.reread if down > 1 else 1))
    return (operands + fit.result_bytes * m * n) / gpu.bytes_per_ns * (1 + fit.idle * (1 - busy))


def estimate_ns(
    tiles: Tiles, m: int, n: int, k: int, gpu: Gpu, constant_weights: bool, fit: Fit = FIT
) -> float:
    ctas = tiles.count_ctas(m, n)
    waves = math.ceil(ctas / usable_sms(gpu.sms, tiles.cluster_size))
    busy, area = ctas / waves / gpu.sms, tiles.bm * tiles.bn

    steps = math.ceil(k / (tiles.bk * tiles.split_k)) * tiles.bk / STEP
    # Rows of the result that are no multiple of 64 bytes are stored in narrow boxes.
    store = area * (fit.store_ns + fit.narrow_store_ns * (tiles.bn % 32 != 0))
    compute = waves * (steps * _step_ns(tiles, m, n, gpu, waves, busy, fit) + store + fit.tile_ns)

    ends = fit.launch_ns - fit.constant_ns * constant_weights + fit.last_store_ns * area
    ends += fit.multicast_ns * (tiles.cluster != (1, 1))
    ends += fit.later_wave_ns * (waves > tiles.ctas_per_sm)
    if tiles.split_k > 1:
        ends += area * (fit.sum_ns + fit.warpgroup_sum_ns / tiles.warpgroups)
    return ends + _slower(compute, _memory_ns(tiles, m, n, k, gpu, busy, fit), 4)
