"""Tables of tiles, which let a product spend no work on rows that belong to no group.

A table's row 0 starts with the number of tiles. Each later row is a tile's group, its first row,
and a row before which it stops. No tile holds rows of two groups.

A banded table has two more fields: the first tile of the tile's band, and how many the band has. A
band is a few tiles of one group, which are multiplied together so that their weights are read once.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from collections.abc import Callable, Iterator
from typing import Any

import gemmc as g

R, S, W = (g.Size(name, dynamic=True) for name in "RSW")
B, FIELDS = g.Size("B"), g.Size("FIELDS")
integer = g.i32 | g.i64
Table, Banded, AnyTable = g.i32[S, 3], g.i32[S, 5], g.i32[S, FIELDS]
# The most tiles in a band. Their rows stay in L2 while the weights stream past.
BAND = 16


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


def usual_tiles(rows: Any, groups: Any, height: int) -> Any:
    """About how many tiles there are if `groups` share `rows` rows, and not quite equally."""
    shares = ((75, 0), (92, 0), (108, 1), (125, 3))
    counts = (g.cdiv(g.cdiv(rows * part, 100 * groups) + more, height) for part, more in shares)
    return g.minimum(sum(counts) * groups // len(shares), rows)


def _count_peers(width: int, block: int) -> int:
    """How many neighbouring blocks of columns make an axis of the work loop to themselves.

    Items along that axis have the same rows, so the compiler can make them a cluster.
    """
    return 2 if g.cdiv(width, block) % 2 == 0 else 1


def _band_of(first: Any, count: Any, own: Any) -> tuple[Any, Any]:
    """The band of tile `own` of a group whose `count` tiles are numbered from `first`."""
    skipped = own // BAND * BAND
    return first + skipped, g.minimum(count - skipped, BAND)


def walk_bands(
    total: Any,
    width: int,
    block: int,
    find_band: Callable[[Any], tuple[Any, Any, Callable[[Any], tuple[Any, ...]]]],
    stop: int | None = None,
) -> Iterator[Any]:
    """Each tile with each block of columns: a band's tiles for some columns, then for the next.

    `find_band` gives the first tile and the count of the band of a tile's number, and a function
    from a place in that band to what describes its tile, such as its group and rows.
    """
    peers = _count_peers(width, block)
    across = g.cdiv(width, block) // peers
    for item, peer in g.work(total * across, peers):
        first, count, find_tile = find_band(item // across)
        count = g.maximum(count, 1)
        place = g.maximum(item - first * across, 0)
        tile = find_tile(place % count)
        column = g.maximum(place // count * peers + peer, 0)
        yield *tile, g.span(column * block, block, stop=stop)


def banded(tiles: g.View, usual: Any, height: int, width: int, block: int) -> Iterator[Any]:
    """The work loop over a banded table, and over `width` columns in blocks.

    The table usually has `usual` tiles.
    """

    def find_band(number: Any) -> Any:
        first, count = tiles[number + 1, 3], tiles[number + 1, 4]
        return first, count, lambda place: read_tile(tiles, first + place, height)

    return walk_bands(g.expect(tiles[0, 0], usual), width, block, find_band)


def unlisted(
    bounds: Callable[[int], tuple[Any, Any]],
    groups: int,
    usual: Any,
    height: int,
    width: int,
    block: int,
) -> Iterator[Any]:
    """As `banded`, for groups so few that each item can look through all their `bounds`."""

    def count_tiles(start: Any, stop: Any) -> Any:
        return g.cdiv(g.maximum(stop - start, 0), height)

    def find_band(number: Any) -> Any:
        before, found = 0, [0, 0, *bounds(0)]
        for index in range(1, groups):
            before = before + count_tiles(*bounds(index - 1))
            own = index, before, *bounds(index)
            found = [g.where(number >= before, *pair) for pair in zip(own, found, strict=True)]
        group, before, start, stop = found
        first, count = _band_of(before, count_tiles(start, stop), number - before)

        def find_tile(place: Any) -> Any:
            row = g.maximum(start + (first - before + place) * height, 0)
            return g.maximum(group, 0), g.span(row, height, stop=stop)

        return first, count, find_tile

    total = sum(count_tiles(*bounds(group)) for group in range(groups))
    return walk_bands(g.expect(total, usual), width, block, find_band)


def write_tiles(tiles: g.View, numbers: g.Tile, wanted: Any, *fields: Any) -> None:
    places = g.where(wanted, numbers + 1, -1)
    for field, value in enumerate(fields[: tiles.shape[1]]):
        tiles[places, field] = value


@g.kernel
def tiles_from_bounds(
    bounds: integer[B], rows: g.i32, tiles: AnyTable, *, BM: int, COUNTED: bool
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
            fields = group, start + own.indices * BM, stop, *_band_of(before, count, own.indices)
            write_tiles(tiles, before + own.indices, True, *fields)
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


def _chain(ids: g.View, counts: g.View, own: Any, size: int) -> tuple[g.Tile, g.Tile]:
    """How many tiles precede that of window `own` in its band, and how many the band has.

    A band is a chain of windows that have one tile each and start with the same id. Any other tile
    is a band by itself.
    """
    windows = own - BAND + 1 + g.iota(2 * BAND)
    joins = (counts[windows] == 1) & (counts[windows - 1] == 1)
    joins &= ids[windows * size] == ids[(windows - 1) * size]
    first = g.where(~joins & (windows <= own), windows, own - BAND).max()
    end = g.where(~joins & (windows > own), windows, own + BAND + 1).min()
    # Every window of a long chain must cut it at the same places.
    cut, is_long = own // BAND * BAND, end - first > BAND
    first = g.where(is_long, g.maximum(first, cut), first)
    end = g.where(is_long, g.minimum(end, cut + BAND), end)
    return own - first, end - first


@g.kernel
def tiles_from_runs(
    ids: integer[R], counts: g.i32[W], tiles: AnyTable, *, BM: int, WINDOW: int, GROUPS: int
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
        back, length = _chain(ids, counts, window.index, WINDOW)
        numbers = before + rank
        write_tiles(tiles, numbers, starts, ids[window], row, stop, numbers - back, length)
        with g.when(end == R):
            tiles[0, 0] = before + counts[window.index]
