"""MXFP4 as plain FP8 with one scale for each row, so that a dot need not promote each 32 of K.

A row's *base* is its largest scale, less 6 binades. What is left of each scale is multiplied into
its values, which E4M3 then holds exactly:

    scales      2^-3   2^-5   2^-12        the base is 2^-9
    factors     2^6    2^4    2^-3

A row is *lost* if it has values whose scale is too far below the largest. `scan` finds those rows,
and their products must be made again from 4 bits.
"""

from typing import Any

import gemmc as g

# E2M1's largest value, 6, times 2^6 is just inside E4M3.
_HEADROOM = 6
# E4M3 would hold scales 14 binades apart, but the tensor cores' FP8 sums keep only this range.
_RANGE = 10
_NAN = 255
SCANNING = g.Schedule(warpgroups=1, ctas_per_sm=6)


def _step(scales: g.View) -> int:
    return min(1 << (int(scales.shape[-1]) - 1).bit_length(), 256)


def rows_to_scan(scales: g.View) -> int:
    """How many rows make an item of a useful size."""
    return min(4096 // _step(scales), 512)


def _extremes(scales: g.View, *index: Any) -> tuple[g.Tile, g.Tile]:
    top, bottom = g.var(g.full(index[-1], 0)), g.var(g.full(index[-1], _NAN))
    for k in g.steps(scales.shape[-1], _step(scales)):
        own = scales[(*index, k)].bitcast(g.u8)
        top.set(g.maximum(top, own.max(axis=1)))
        bottom.set(g.minimum(bottom, own.min(axis=1)))
    return top, bottom


def scan(codes: g.View, scales: g.View, bases: g.View, *index: Any) -> g.Tile:
    """Stores the bases of the rows at `index`, which ends with a block. 1 if any is lost, or 0."""
    *stack, n = index
    top, bottom = _extremes(scales, *index)
    bases[index] = g.where(top == _NAN, _NAN, g.maximum(top - _HEADROOM, 0))
    is_lost = g.var(g.full(1, 0))
    # A group of zeros often has the least scale, which does no harm. Only then are values read.
    with g.when(g.where(bottom < top - _RANGE, 1, 0).max() > 0):
        for part in g.steps(n.size, 16):
            rows = *stack, g.span(n.start + part.start, 16)
            least = _extremes(scales, *rows)[0] - _RANGE
            for k in g.steps(scales.shape[-1], 8):
                magnitudes = codes[(*rows, g.span(16 * k.start, 128))].bitcast(g.u8) & 0x77
                is_used = magnitudes.reshape(rows[-1], k, 16).max(axis=2) > 0
                is_low = scales[(*rows, k)].bitcast(g.u8) < least[:, None]
                is_lost.set(g.maximum(is_lost, g.where(is_used & is_low, 1, 0).max()))
    return is_lost


def values(codes: g.View, scales: g.View, bases: g.View, *index: Any) -> g.Tile:
    """The FP8 tile at `index`, which ends with two blocks."""
    *rows, k = index
    least = _HEADROOM - _RANGE
    above = scales[(*rows, k // 32)].bitcast(g.u8) + (-least - bases[tuple(rows)])[:, None]
    factors = g.maximum(g.minimum(above, _RANGE), 0) + (127 + least) << 23
    tile: g.Tile = g.scaled(g.packed(codes, g.e2m1)[index], factors.bitcast(g.f32), (1, 32)).to(
        g.e4m3
    )
    return tile
