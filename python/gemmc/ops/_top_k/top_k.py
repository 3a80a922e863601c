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
# Three counts share one sum: of ranks in its low bits, of bins from this bit, and a flag in this.
_BINS_BIT, _FLAG_BIT = 15, 30


def _ranks(values: g.Tile) -> g.Tile:
    """Integers that are smaller for larger values. NaN comes first, and the two zeros tie."""
    x = values.to(g.f32)
    bits = (x + 0.0).bitcast(g.i32)
    return g.where(x == x, ~(bits ^ (bits >> 31 & _WORST)), ~_WORST)


def _find_digit(digits: g.Tile, bins: int, wanted: Any) -> tuple[Any, Any, Any]:
    """The `wanted`-th least digit, how many of its kind are wanted, and whether that is all."""
    counts = g.histogram(digits, bins)
    below = counts.cumsum()
    passed = g.where(below < wanted, counts + (1 << _BINS_BIT), 0)
    passed = g.where((below == wanted) & (counts > 0), 1 << _FLAG_BIT, passed).sum()
    digit = passed % (1 << _FLAG_BIT) >> _BINS_BIT
    return digit, wanted - passed % (1 << _BINS_BIT), passed >> _FLAG_BIT


def _take_least(ranks: g.Tile, wanted: Any, widths: tuple[int, ...]) -> tuple[g.Tile, g.Tile]:
    """The ranks, whose digits have those widths, and which are the `wanted` least and earliest."""
    shift = sum(widths[1:])
    lowest = -(1 << (widths[0] - 1))
    digit, ties, takes_all = _find_digit((ranks >> shift) - lowest, 1 << widths[0], wanted)
    # The digits not yet found are all ones, so that the bound takes in the whole of its bin.
    bound = g.var((lowest + digit) << shift | (1 << shift) - 1)
    ties, takes_all = g.var(ties), g.var(takes_all)
    for bits in widths[1:]:
        shift -= bits
        # Unless values repeat, a bin soon holds only what is wanted.
        with g.when(takes_all == 0):
            # A rank whose earlier digits differ from those found falls outside the bins.
            base = (bound >> shift) - ((1 << bits) - 1)
            found = _find_digit((ranks >> shift) - base, 1 << bits, ties)
            bound.set((base + found[0]) << shift | (1 << shift) - 1)
            ties.set(found[1])
            takes_all.set(found[2])
    # Surplus ties move past the bound. The caller keeps this copy alone, which saves registers.
    demoted = g.var(ranks)
    with g.when(takes_all == 0):
        is_tied = ranks == bound
        demoted.set(g.where(is_tied & (is_tied.cumsum() > ties), bound + 1, ranks))
    return demoted, demoted <= bound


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
                ranks, is_taken = _take_least(ranks, g.minimum(count, k), digits)
                places = g.where(is_taken, is_taken.cumsum() + (chunk * k - 1), -1)
                columns = candidates[1][row, source] if candidates else start + source.indices
                if kept:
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
