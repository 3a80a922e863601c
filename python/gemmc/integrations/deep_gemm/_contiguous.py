"""The product of DeepGEMM's contiguous layout, in one launch.

Each group is padded to a multiple of some alignment. The work loop runs over *windows* of rows
whose height divides it, so a window holds one group and that group's padding, and needs no table of
tiles. A window that does hold several groups is multiplied once for each.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc, no-any-return"

import math
from collections.abc import Iterator
from typing import NamedTuple

import gemmc as g

M, G, N, K = g.Size("M", dynamic=True), g.Size("G"), g.Size("N"), g.Size("K")
operand = g.e4m3 | g.e5m2 | g.bf16
scale = g.f32 | g.bf16 | g.e8m0
result = g.bf16 | g.f16 | g.f32
# A search reads this many ids before it looks at any, so that their loads overlap.
_IDS_AT_ONCE = 16


class _Run(NamedTuple):
    """One group's rows within a window, and the padding that follows them."""

    group: g.Tile
    """It is no group's number if all the rows are padding."""
    rows: g.Block
    is_used: g.Tile
    """For each row, whether it is the group's."""
    filler: g.Tile | float = 0.0
    """What the other rows get."""


def _starts_run(ids: g.View, row: g.Tile) -> g.Tile:
    own = ids[row]
    return (own >= 0) & (own != ids[row - 1])


def _end_of_run(ids: g.View, start: g.Tile, stop: g.Tile, known: g.Tile) -> g.Tile:
    """The first row after `start` that starts a run, or else `stop`. With `known` it is `stop`."""
    end = g.var(stop)
    searches = g.where(known, 0, g.cdiv(stop - start, _IDS_AT_ONCE))
    for search in g.steps(g.expect(searches, 0)):
        for offset in range(_IDS_AT_ONCE):
            row = start + search * _IDS_AT_ONCE + offset + 1
            end.set(g.minimum(end, g.where(_starts_run(ids, row), row, stop)))
    return g.maximum(end, 0)


def _runs_by_ids(ids: g.View, window: g.Block) -> Iterator[_Run]:
    first, stop = ids[window.start], g.minimum(window.start + window.size, M)
    last = ids[stop - 1]
    # A group's rows are neighbours, so a window that ends as it starts holds no other group. Nor,
    # as groups come in order, does one whose padding leads to the very next group or to the end.
    is_followed = (ids[stop] == first + 1) | (first == G - 1)
    needs_no_search = (first >= 0) & ((last == first) | ((last < 0) & is_followed))
    is_one_run = _end_of_run(ids, window.start, stop, needs_no_search) == stop
    for offset in g.steps(g.expect(g.where(is_one_run, 1, stop - window.start), 1)):
        start = window.start + offset
        with g.when((offset == 0) | _starts_run(ids, start)):
            rows = g.span(start, window.size, stop=_end_of_run(ids, start, stop, is_one_run))
            # A row that lies amid another group's breaks the layout, and must not pass for right.
            yield _Run(
                ids[start],
                rows,
                ids[rows] == ids[start],
                g.where(ids[rows] < 0, 0.0, math.nan),
            )


def _runs_by_ends(ends: g.View, window: g.Block, alignment: int, pads: bool) -> Iterator[_Run]:
    """Without `pads`, the runs leave the padding out."""

    def padded_end(group: g.Tile) -> g.Tile:
        return g.cdiv(g.clamp(ends[group], 0, M), alignment) * alignment

    def group_of(row: g.Tile) -> g.Tile:
        """By bisection. It is G past the last group's padding."""
        passed = row * 0
        for bit in reversed(range(int(G).bit_length())):
            more = passed + 2**bit
            passed = g.where((more <= G) & (padded_end(more - 1) <= row), more, passed)
        return passed

    stop = g.minimum(window.start + window.size, M)
    first = group_of(window.start)
    last = first if alignment % window.size == 0 else group_of(stop - 1)
    for number in g.steps(g.expect(g.minimum(last + 1, G) - first, 1)):
        group = first + number
        start = g.maximum(window.start, padded_end(group - 1))
        used = g.clamp(ends[group], 0, stop)
        end = g.minimum(padded_end(group), stop) if pads else used
        with g.when(start < end):
            rows = g.span(start, window.size, stop=end)
            yield _Run(g.where(start < used, group, -1), rows, rows.indices < used)


@g.kernel
def contiguous(
    a: operand[M, K],
    a_scale: scale[M, g.cdiv(K, 128)] | None,
    b: operand[G, N, K],
    b_scale: scale[G, g.cdiv(N, 128), g.cdiv(K, 128)] | None,
    d: result[M, N],
    ids: g.i32[M] | None,
    ends: g.i32[G] | None,
    *,
    ALIGNMENT: int,
    PADS: bool,
) -> None:
    """`ids` has each row's group or -1, or else `ends` has each group's end. Padding gets zeros."""
    x = a if a_scale is None else g.scaled(a, a_scale, (1, 128))
    w = b if b_scale is None else g.scaled(b, b_scale, (128, 128))
    heights = [height for height in range(32, 257, 16) if ALIGNMENT % height == 0] or [64]
    for window, n in g.work(g.blocks(M, g.auto(*heights)), g.blocks(N)):
        if ends is not None:
            runs = _runs_by_ends(ends, window, ALIGNMENT, PADS)
        else:
            assert ids is not None
            runs = _runs_by_ids(ids, window)
        for group, m, is_used, filler in runs:
            acc = g.accumulator(m, n)
            with g.when((group >= 0) & (group < G)):
                for k in g.steps(K, g.auto):
                    acc += g.dot(x[m, k], w[g.maximum(group, 0), n, k].T)
            d[m, n] = g.where(is_used, acc, filler)
