"""Estimates the time of the dense kernel from its tiles and the GPU's description.

A CTA's step along K is bound by the tensor cores or by its loads, and the whole kernel by its steps
or by memory. The coefficients are least-squares fits to sweeps on an H100 and an H200;
docs/performance.md says how well they rank.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..kernels.edges import ROW_STEP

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
        return math.ceil(m / rows) * math.ceil(n / columns) * self.cluster_size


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
        cycles += 1.19 * width
    elif 128 % columns:
        cycles += 3.09 * columns / math.gcd(columns, 128)
    return mmas * cycles / 2.45 * (1.019 if tiles.bm == 256 else 1)


def _step_ns(tiles: Tiles, m: int, gpu: Gpu, waves: int, busy: float) -> float:
    """The mean time of a step in the CTA that ends last."""
    is_alone = tiles.warpgroups * min(tiles.ctas_per_sm, waves) == 1
    load = tiles.slot_bytes / 204
    step = _bottleneck(_tensor_ns(tiles, gpu) * (1.08 if is_alone else 1), load)
    # Busy SMs slow one another, through L2 and through the power limit.
    from_l2 = (tiles.bm / tiles.cluster[1] + tiles.bn / tiles.cluster[0]) * STEP
    step = (step + 3 * (tiles.cluster != (1, 1))) * (1 + 0.528 * busy) + 0.0013 * busy * from_l2
    # TMA takes several times as long to fill a row outside the tensor as to load one.
    # The last of several tall tiles is moved back inside.
    if missing_rows := -m % (ROW_STEP if 64 <= tiles.bm < m else tiles.bm):
        at_edge = math.pow(step**4 + (load + 3.2 * missing_rows) ** 4, 1 / 4)
        step += (at_edge - step) / min(waves, math.ceil(m / tiles.bm))
    return step


def estimate_ns(tiles: Tiles, m: int, n: int, k: int, gpu: Gpu, constant_weights: bool) -> float:
    ctas = tiles.count_ctas(m, n)
    waves = math.ceil(ctas / usable_sms(gpu.sms, tiles.cluster_size))
    busy, area = ctas / waves / gpu.sms, tiles.bm * tiles.bn

    steps = math.ceil(k / (STEP * tiles.split_k))
    compute = waves * (steps * _step_ns(tiles, m, gpu, waves, busy) + 0.0264 * area + 100)
    # With room for a second CTA, the next kernel's can start early, but may also pair up on an SM.
    starts_early = tiles.ctas_per_sm > 1 and waves == 1
    compute *= 1 + 0.654 * busy * starts_early

    weights = n * k * (1.21 if m > tiles.bm * tiles.cluster[0] else 1)
    memory = (m * k + weights + 1.68 * m * n) / gpu.bytes_per_ns * (0.976 + 0.162 * (1 - busy))

    ends = 1975 + 0.0243 * area + 75 * (tiles.cluster != (1, 1)) + 133 * (tiles.bn % 32 != 0)
    if tiles.split_k > 1:
        ends += 0.0925 * area + 56 * tiles.split_k
    ends -= 216 * starts_early + constant_weights * (219 + 204 * starts_early)
    return ends + _bottleneck(compute, memory)
