"""Estimates the time of the dense kernel from its tiles and the GPU's description.

A CTA's step along K is bound by the tensor cores or by its loads, and the whole kernel by its steps
or by memory. The coefficients are least-squares fits to sweeps on an H200; docs/performance.md says
how well they rank.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..lang._sizes import cdiv

STEP = 128
"""Elements of K in one step."""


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
        return (self.bm + self.bn) * STEP

    def count_ctas(self, m: int, n: int) -> int:
        rows, columns = self.bm * self.cluster[0], self.bn * self.cluster[1]
        return int(cdiv(m, rows) * cdiv(n, columns)) * self.cluster_size


def usable_sms(sms: int, cluster_size: int) -> int:
    if cluster_size > 2:
        sms = sms * sum(group - group % cluster_size for group in _SM_GROUPS) // 132
    return sms - sms % cluster_size


def _bottleneck(a: float, b: float) -> float:
    """The time of two things that overlap, though never perfectly."""
    return math.pow(a**3 + b**3, 1 / 3)


def _tensor_ns(tiles: Tiles, gpu: Gpu) -> float:
    """One step's MMAs and promotions, on a GPU that is otherwise idle."""
    rows, columns = (tiles.bn, tiles.bm) if tiles.swap else (tiles.bm, tiles.bn)
    width = columns / max(tiles.warpgroups * 64 / rows, 1)
    sums = rows * columns / (128 * tiles.warpgroups)
    if sums + width / 2 + 26 > (152 if tiles.warpgroups == 3 else 232):
        width /= 2
    mmas = rows * columns / (64 * width)
    # A narrow MMA is bound by reading its operands from shared memory.
    cycles = max(2 * width / gpu.tensor_rate, 1.2 * (64 + width))
    # Each distinct scale along wgmma's columns costs a read and two multiplications.
    if tiles.swap:
        cycles += 1.09 * width
    elif 128 % columns:
        cycles += 2.75 * columns / math.gcd(columns, 128)
    return mmas * cycles / 2.56 * (1.016 if tiles.bm == 256 else 1)


def estimate_ns(tiles: Tiles, m: int, n: int, k: int, gpu: Gpu, constant_weights: bool) -> float:
    ctas, usable = tiles.count_ctas(m, n), usable_sms(gpu.sms, tiles.cluster_size)
    waves = cdiv(ctas, usable)
    busy = ctas / waves / gpu.sms
    multicasts = tiles.cluster != (1, 1)
    rows, area = min(tiles.bm, m), tiles.bm * tiles.bn

    is_alone = tiles.warpgroups * min(tiles.ctas_per_sm, waves) == 1
    tensor = _tensor_ns(tiles, gpu) * (1.08 if is_alone else 1)
    step = _bottleneck(tensor, (rows + tiles.bn) * STEP / 236) + 1.9 * multicasts
    # Busy SMs slow one another, through L2 and through the power limit.
    from_l2 = (rows / tiles.cluster[1] + tiles.bn / tiles.cluster[0]) * STEP
    step = step * (1 + 0.726 * busy) + 0.0007 * busy * from_l2
    compute = waves * (cdiv(cdiv(k, STEP), tiles.split_k) * step + 0.028 * area + 10)
    # With room for a second CTA, the next kernel's can start early, but may also pair up on an SM.
    starts_early = tiles.ctas_per_sm > 1 and waves == 1
    compute *= 1 + 0.546 * busy * starts_early

    weights = n * k * (1.28 if m > tiles.bm * tiles.cluster[0] else 1)
    memory = (m * k + weights + m * n) / gpu.bytes_per_ns * (1 + 0.21 * (1 - busy))

    ends = 1830 + 0.0273 * area + 80 * multicasts + 138 * (tiles.bn % 32 != 0) - 157 * starts_early
    if tiles.split_k > 1:
        ends += 0.0755 * area + 42 * tiles.split_k
    if constant_weights:
        ends -= 420 + 166 * starts_early
    return ends + _bottleneck(compute, memory)
