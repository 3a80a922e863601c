"""Tables of tiles, which let a product spend no work on rows that belong to no group.

A table's row 0 starts with the number of tiles. Each later row is a tile's group, its first row,
and a row before which it stops. No tile holds rows of two groups.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any

import gemmc as g

R, S, W = (g.Size(name, dynamic=True) for name in "RSW")
B = g.Size("B")
integer = g.i32 | g.i64
Table = g.i32[S, 3]


def rows_of(bounds: g.View, group: Any, rows: Any, *, counted: bool) -> tuple[Any, Any]:
    """Where a group starts and stops, by offsets or by counts, kept within `rows` rows."""

    def read(index: Any) -> g.Tile:
        return g.clamp(bounds[index], 0, rows).to(g.i32)

    return (0, read(group)) if counted else (read(group), read(group + 1))


def read_tile(tiles: g.View, number: Any, height: int) -> tuple[g.Tile, g.Block]:
    """A tile's group and its rows."""
    # TMA stores only where the compiler knows that no coordinate is negative.
    group, start, stop = (g.maximum(tiles[number + 1, field], 0) for field in range(3))
    return group, g.span(start, height, stop=stop)


def write_tiles(tiles: g.View, numbers: g.Tile, wanted: Any, *fields: Any) -> None:
    places = g.where(wanted, numbers + 1, -1)
    for field, value in enumerate(fields):
        tiles[places, field] = value


@g.kernel
def tiles_from_bounds(
    bounds: integer[B], rows: g.i32, tiles: Table, *, BM: int, COUNTED: bool
) -> None:
    """`bounds` holds each group's first row and then the end, or if `COUNTED` its count of rows."""
    groups = B if COUNTED else B - 1
    for group in g.work(groups):
        before = g.var(g.full(1, 0))
        for others in g.steps(group, 512):
            first, last = rows_of(bounds, others, rows, counted=COUNTED)
            before += g.cdiv(g.maximum(last - first, 0), BM).sum()
        start, stop = rows_of(bounds, group, rows, counted=COUNTED)
        count = g.cdiv(g.maximum(stop - start, 0), BM)
        for own in g.steps(count, 128):
            write_tiles(tiles, before + own.indices, True, group, start + own.indices * BM, stop)
        with g.when(group == groups - 1):
            # Offsets that do not ascend could ask for more tiles than the table has room for.
            tiles[0, 0] = g.minimum(before + count, S - 1)


def _runs(ids: g.View, window: g.Block, height: int, groups: int) -> tuple[g.Tile, g.Tile]:
    """Which rows differ from the row before or are due a new tile, and which start a tile."""
    own = ids[window]
    breaks = (g.iota(window.size) % height == 0) | (own != ids[window - 1])
    return breaks, breaks & (own >= 0) & (own < groups)


@g.kernel
def count_runs(ids: integer[R], counts: g.i32[W], *, BM: int, WINDOW: int, GROUPS: int) -> None:
    """How many tiles each window of rows needs."""
    for window in g.work(g.blocks(R, WINDOW)):
        counts[window.index] = _runs(ids, window, BM, GROUPS)[1].sum()


@g.kernel
def tiles_from_runs(
    ids: integer[R], counts: g.i32[W], tiles: Table, *, BM: int, WINDOW: int, GROUPS: int
) -> None:
    """A tile for each run of rows with one id, or for each part of one."""
    for window in g.work(g.blocks(R, WINDOW)):
        before = g.var(g.full(1, 0))
        for earlier in g.steps(window.index, 1024):
            before += counts[earlier].sum()
        breaks, starts = _runs(ids, window, BM, GROUPS)
        row = window.indices
        rank = (starts[None, :] & (row[None, :] < row[:, None])).sum(axis=1)
        end = g.minimum(window.start + WINDOW, R)
        stop = g.where(breaks[None, :] & (row[None, :] > row[:, None]), row[None, :], end).min(
            axis=1
        )
        write_tiles(tiles, before + rank, starts, ids[window], row, stop)
        with g.when(end == R):
            tiles[0, 0] = before + counts[window.index]
