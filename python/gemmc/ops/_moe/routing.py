"""Sorts the rows of an expert layer by expert, and brings the results back to their tokens.

A *pair* is a token with one of its experts, numbered row by row. Its *place* is its row once the
pairs are in order of expert and then of number, or -1 if it has no expert here.

A *tile* is up to BM places of one expert, and a *band* is a few neighbouring tiles of one expert.
The table's row 0 starts with the number of tiles. Each later row gives a tile's expert, the first
place and the number of its band's first tile, and the place before which its expert stops.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gemmc as g

from .._grouped.tiling import BAND, walk_bands, write_tiles
from .._quantize.quantize import quantized
from .._weight import interleaved

T = g.Size("T", dynamic=True)
H, E, TOP, ALL = (g.Size(name) for name in ("H", "E", "k", "ids"))
Quantised = tuple[g.View, Any]
"""FP8 values and a scale for each 128 of a row, or 16-bit values and None."""

# Pairs are counted in chunks of this many, and experts in bands of this many.
_CHUNK, _EXPERTS = 128, 512
_COUNTING = g.Schedule(warpgroups=2, ctas_per_sm=3)
_SORTING = g.Schedule(warpgroups=2, ctas_per_sm=4, band=1)
_COMBINING = g.Schedule(warpgroups=1, ctas_per_sm=8)


class Routes(NamedTuple):
    places: g.View
    """[T, k]: each pair's place."""
    sources: g.View
    """[T k]: each place's token."""
    tiles: g.View
    offsets: g.View
    """[E + 1]: each expert's first place. Only `route_many` fills it."""


def experts_of(ids: g.View, expert_map: Any, token: Any, choice: Any) -> g.Tile:
    """The expert of each pair, or E if it has none here."""
    expert = ids[token, choice]
    known = token < T
    if expert_map is not None:
        known = known & (expert >= 0) & (expert < ALL)
        expert = expert_map[expert.to(g.i32)]
    return g.where(known & (expert >= 0) & (expert < E), expert, E).to(g.i32)


def _list_tiles(
    tiles: g.View,
    wanted: Any,
    expert: Any,
    own: Any,
    number: Any,
    start: Any,
    stop: Any,
    height: int,
) -> None:
    """Lists tile `own` of an expert whose places are `start` to `stop`, as tile `number` of all."""
    band = own // BAND * BAND
    write_tiles(tiles, number, wanted, expert, start + band * height, number - own + band, stop)


def walk(tiles: g.View, usual: Any, height: Any, width: Any, block: int) -> Iterator[Any]:
    """The work loop: each tile's number, expert and places, with each block of `width` columns.

    A band's tiles take some columns together, so that those weights are read from memory once.
    The table usually has `usual` tiles.
    """

    def find_band(number: Any) -> Any:
        expert, start, first, stop = (tiles[number + 1, field] for field in range(4))

        def find_tile(place: Any) -> Any:
            # TMA stores only where the compiler knows that no coordinate is negative.
            tile, row = (g.maximum(i, 0) for i in (first + place, start + place * height))
            return tile, expert, g.span(row, height, stop=stop)

        return first, g.minimum(g.cdiv(stop - start, height), BAND), find_tile

    total = g.expect(tiles[0, 0], usual)
    return walk_bands(total, width, block, find_band, stop=width if width % block else None)


def make_rows(dtype: g.DType, shape: tuple[Any, ...], name: str, scales: str) -> Quantised:
    values = g.scratch(dtype[shape], name)
    if dtype is not g.e4m3:
        return values, None
    return values, g.scratch(g.f32[(*shape[:-1], g.cdiv(shape[-1], 128))], scales)


def as_operand(rows: Quantised) -> Any:
    return rows[0] if rows[1] is None else g.scaled(*rows, (1, 128))


def store_rows(
    rows: Quantised,
    index: tuple[Any, ...],
    k: g.Block,
    y: Any,
    rounds: bool,
    order: g.DType | None = None,
) -> None:
    """Stores `y` in the columns `k`, quantised if `rows` have scales."""
    values, scales = rows
    if scales is not None:
        y, scales[(*index, k // 128)] = quantized(y, g.e4m3, 1, 128, rounds)
    values[(*index, k)] = interleaved(y, order)


class Quantiser(NamedTuple):
    """Quantises or copies the tokens `x` into `tokens`, as the spare items of another stage."""

    x: g.View
    tokens: Quantised
    power_of_two: bool
    x_scale: Any = None
    """If `x` is quantised already."""
    order: g.DType | None = None

    def count(self, rows: int) -> Any:
        return g.cdiv(T, rows) * g.cdiv(H, 1024)

    def run(self, item: Any, rows: int) -> None:
        (values, scales), across = self.tokens, g.cdiv(H, 1024)
        t, h = g.span(item // across * rows, rows), g.span(item % across * 1024, 1024)
        if self.x_scale is None:
            store_rows(self.tokens, (t,), h, self.x[t, h], self.power_of_two, self.order)
        else:
            values[t, h] = interleaved(self.x[t, h], self.order)
            scales[t, h // 128] = self.x_scale[t, h // 128]


def make_routes(height: int) -> Routes:
    pairs = T * TOP
    # Each expert has at most one short tile.
    most_tiles = g.minimum(pairs, pairs // height + E)
    return Routes(
        g.scratch(g.i32[T, TOP], "places"),
        g.scratch(g.i32[pairs], "sources"),
        g.scratch(g.i32[most_tiles + 1, 4], "tiles"),
        g.scratch(g.i32[E + 1], "offsets"),
    )


def route_few(
    quantiser: Quantiser, ids: g.View, expert_map: Any, routes: Routes, height: int, most: int
) -> None:
    """Routes up to `most` pairs in one item, by comparing each with each."""
    g.require(most >= T * TOP, f"this kernel routes at most {most} pairs of token and expert")
    places, sources, tiles, _ = routes
    for item in g.work(1 + quantiser.count(2)):
        with g.when(item == 0):
            pair = g.iota(most)
            expert = experts_of(ids, expert_map, pair // TOP, pair % TOP)
            key = expert * most + pair
            others, own = key[:, None], expert[None, :] * most
            earlier = others < key[None, :]
            # Three counts share one sum.
            counts = g.where(others < own, 1 << 8, 0) + g.where(others < own + most, 1 << 16, 0)
            counts = (counts + g.where(earlier, 1, 0)).sum(axis=0)
            place, start, stop = counts & 255, counts >> 8 & 255, counts >> 16
            found = g.where(expert < E, place, -1)
            places[pair // TOP, pair % TOP], sources[found] = found, pair // TOP
            starts = (expert < E) & ((place - start) % height == 0)
            number = (starts[:, None] & earlier).sum(axis=0)
            tile = (place - start) // height
            _list_tiles(tiles, starts, expert, tile, number, start, stop, height)
            tiles[0, 0] = starts.sum()
        with g.when(item > 0):
            quantiser.run(item - 1, 2)


def _count_pairs(
    quantiser: Quantiser, ids: g.View, expert_map: Any, below: g.View, ranks: g.View
) -> None:
    """In each chunk: how many pairs come before each expert, and each pair's rank in its own."""
    bands = g.cdiv(E + 1, _EXPERTS)
    parts = bands + _CHUNK // 64
    counting = below.shape[1] * parts
    for item in g.work(counting + quantiser.count(4), schedule=_COUNTING):
        with g.when(item < counting):
            chunk, part = item // parts, item % parts
            pair = chunk * _CHUNK + g.iota(_CHUNK)
            expert = experts_of(ids, expert_map, pair // TOP, pair % TOP)
            with g.when(part < bands):
                # The first bin has all the earlier experts, and bin i + 1 has the band's i-th.
                e = g.span(part * _EXPERTS, _EXPERTS)
                below[e, chunk] = g.histogram(g.maximum(expert + 1 - e.start, 0), e.size).cumsum()
            with g.when(part >= bands):
                own = chunk * _CHUNK + (part - bands) * 64 + g.iota(64)
                theirs = experts_of(ids, expert_map, own // TOP, own % TOP)
                is_earlier = (expert[None, :] == theirs[:, None]) & (pair[None, :] < own[:, None])
                ranks[own // TOP, own % TOP] = is_earlier.sum(axis=1)
        with g.when(item >= counting):
            quantiser.run(item - counting, 4)


def _sum_chunks(below: g.View, offsets: g.View, firsts: g.View) -> None:
    """The place of each expert's first pair: of all, and of each chunk."""
    for e in g.work(E + 1):
        place = g.var(g.full(1, 0))
        for chunks in g.steps(below.shape[1], 512):
            place += below[e, chunks].sum()
        offsets[e] = place
        for chunks in g.steps(below.shape[1], 512):
            own = below[e + 1, chunks] - below[e, chunks]
            firsts[e, chunks] = place + own.cumsum() - own
            place += own.sum()


def route_many(
    quantiser: Quantiser, ids: g.View, expert_map: Any, routes: Routes, height: int
) -> None:
    """A counting sort, in three stages. An item of the last places a chunk or lists tiles."""
    places, sources, tiles, offsets = routes
    chunks = g.cdiv(T * TOP, _CHUNK)
    below, firsts = (g.scratch(g.i32[E + 1, chunks], name) for name in ("below", "firsts"))
    ranks = g.scratch(g.i32[T, TOP], "ranks")
    _count_pairs(quantiser, ids, expert_map, below, ranks)
    _sum_chunks(below, offsets, firsts)
    for item in g.work(E + chunks):
        with g.when(item >= E):
            pair = (item - E) * _CHUNK + g.iota(_CHUNK)
            token, choice = pair // TOP, pair % TOP
            expert = experts_of(ids, expert_map, token, choice)
            place = g.where(expert < E, firsts[expert, item - E] + ranks[token, choice], -1)
            places[token, choice], sources[place] = place, token
        with g.when(item < E):
            start, stop, before = offsets[item], offsets[item + 1], g.var(g.full(1, 0))
            for e in g.steps(item, 512):
                before += g.cdiv(offsets[e + 1] - offsets[e], height).sum()
            count = g.cdiv(stop - start, height)
            for own in g.steps(count, 128):
                number = before + own.indices
                _list_tiles(tiles, True, item, own.indices, number, start, stop, height)
            with g.when(item == E - 1):
                tiles[0, 0] = before + count


def sort_tokens(tokens: Quantised, routes: Routes, height: int) -> Quantised:
    """Copies each place's token to it, some columns at a time so that L2 holds them."""
    # TMA is slow on rows outside a tensor, so the last tile gets room to run over.
    count = g.cdiv(T * TOP + height, 8) * 8
    values, scales = tokens
    rows, row_scales = make_rows(values.dtype, (count, H), "rows", "row_scales")
    for h, part in g.work(g.blocks(H, 1024), g.cdiv(routes.offsets[E], 16), schedule=_SORTING):
        m = g.span(part * 16, 16)
        source = routes.sources[m]
        if scales is None:
            rows[m, h] = values[source, h]
        else:
            rows[m, h], row_scales[m, h // 128] = values[source, h], scales[source, h // 128]
    return rows, row_scales


def combine(rows: g.View, places: g.View, weights: g.View, out: g.View) -> None:
    """Sums each token's weighted rows, in the order of its choices."""
    for t, h in g.work(g.blocks(T, 1), g.blocks(H, 1024), schedule=_COMBINING):
        total = g.full((t, h), 0.0)
        for choice in range(TOP):
            place = places[t, choice]
            total = g.fma(rows[place, h], g.where(place < 0, 0.0, weights[t, choice]), total)
        out[t, h] = total
