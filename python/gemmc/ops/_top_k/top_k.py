"""The columns of each row's K largest values, by radix selection.

An item holds a chunk of a row in registers, and picks that chunk's K best. What the chunks of a row
pick are the *candidates* of the next level, until one chunk holds them all. Every level keeps its
candidates in order of column, so that ties always go to the lower one.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc, attr-defined"

from typing import Any

import gemmc as g

T, S, K = g.Size("T", dynamic=True), g.Size("S", dynamic=True), g.Size("K")
real = g.bf16 | g.f16 | g.f32

_WORST = 2**31 - 1
# Two counts share one sum, in the low and the high half of an integer.
_HALF = 16
_LOW = (1 << _HALF) - 1


def _ranks(values: g.Tile) -> g.Tile:
    """Integers that are smaller for larger values. NaN comes first, and the two zeros tie."""
    x = values.to(g.f32)
    bits = (x + 0.0).bitcast(g.i32)
    return g.where(x == x, ~(bits ^ (bits >> 31 & _WORST)), ~_WORST)


def _threshold(ranks: g.Tile, wanted: Any, digits: tuple[int, ...]) -> tuple[Any, Any]:
    """The `wanted`-th least of ranks that have those digits, and how many such ties are wanted."""
    shift, found = sum(digits), None
    for bits in digits:
        shift -= bits
        base = -(1 << (bits - 1)) if found is None else found << bits
        # A rank whose earlier digits differ from those found falls outside the bins.
        counts = g.histogram((ranks >> shift) - base, 1 << bits)
        passed = g.where(counts.cumsum() < wanted, counts + (1 << _HALF), 0).sum()
        found, wanted = base + (passed >> _HALF), wanted - (passed & _LOW)
    return found, wanted


def _places(ranks: g.Tile, wanted: Any, digits: tuple[int, ...]) -> g.Tile:
    """Numbers the `wanted` least in order of position, and gives the others -1."""
    threshold, ties = _threshold(ranks, wanted, digits)
    flags = g.where(ranks < threshold, 1, g.where(ranks == threshold, 1 << _HALF, 0))
    seen = flags.cumsum()
    better, equal = seen & _LOW, seen >> _HALF
    is_taken = (ranks < threshold) | ((ranks == threshold) & (equal <= ties))
    return g.where(is_taken, better + g.minimum(equal, ties) - 1, -1)


def survivors(count: Any, width: int, k: int) -> Any:
    """How many of `count` candidates a level keeps. Only its last chunk can be short."""
    lesser = min if isinstance(count, int) else g.minimum
    return count // width * k + lesser(count % width, k)


def select(x: g.View, bounds: Any, out: g.View, widths: tuple[int, ...]) -> None:
    """The `work` loops that fill `out`, with chunks of `widths`. `bounds(row)` gives a range."""
    rows, k = x.shape[0], out.shape[1]
    shift, digits = (16, (8, 8)) if x.dtype is g.bf16 else (0, (11, 11, 10))

    def level(number: int, most: Any, candidates: Any, kept: Any) -> None:
        width = widths[number]
        # Later levels have few items, so their time is one item's latency.
        schedule = g.Schedule(warpgroups=min(g.cdiv(width, 1024), 4)) if candidates else None
        for row, chunk in g.work(rows, g.cdiv(most, width) if kept else 1, schedule=schedule):
            start, end = bounds(row)
            count = end - start
            for earlier in widths[:number]:
                count = survivors(count, earlier, k)
            count = g.clamp(count - chunk * width, 0, width)
            source = g.span(chunk * width, width)
            with g.when(count > 0):
                if candidates:
                    ranks = candidates[0][row, source]
                else:
                    ranks = _ranks(x[row, source + start]) >> shift
                ranks = g.where(g.iota(width) < count, ranks, _WORST >> shift)
                places = _places(ranks, g.minimum(count, k), digits)
                columns = candidates[1][row, source] if candidates else start + source.indices
                if kept:
                    places = g.where(places < 0, -1, chunk * k + places)
                    kept[0][row, places], kept[1][row, places] = ranks, columns
                else:
                    out[row, places] = columns
            if not kept:
                with g.when(count < k):
                    out[row, g.span(count, 1 << (k - 1).bit_length())] = -1

    most, candidates = x.shape[1], None
    for number, width in enumerate(widths[:-1]):
        size = g.cdiv(most, width) * k
        kept = g.scratch(g.i32[rows, size]), g.scratch(g.i32[rows, size])
        level(number, most, candidates, kept)
        most, candidates = size, kept
    level(len(widths) - 1, most, candidates, None)


@g.kernel
def top_k(
    x: real[T, S],
    starts: g.i32[T] | None,
    ends: g.i32[T] | None,
    out: g.i32[T, K],
    *,
    WIDTHS: tuple[int, ...],
) -> None:
    def bounds(row: g.Tile) -> tuple[Any, Any]:
        start = 0 if starts is None else g.clamp(starts[row], 0, S)
        return start, x.shape[1] if ends is None else g.clamp(ends[row], start, S)

    select(x, bounds, out, WIDTHS)
