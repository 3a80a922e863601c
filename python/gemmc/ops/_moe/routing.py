"""Sorts the rows of an expert layer by expert, and brings the results back to their tokens.

A *pair* is a token with one of its experts, numbered row by row. Its *place* is its row once the
pairs are in order of expert and then of number, or -1 if it has no expert here.

A *tile* is up to BM places of one expert, and a *band* is a few neighbouring tiles of one expert.
The table's row 0 starts with the number of tiles. Each later row gives a tile's expert, the first
place and the number of its band's first tile, and the place before which its expert stops.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from collections.abc import Iterator
from typing import Any

import gemmc as g

from .._grouped.grouped import real
from .._grouped.tiling import BAND, count_peers, integer, write_tiles
from .._quantize.quantize import quantized

T, P, C, R, S = (g.Size(name, dynamic=True) for name in "TPCRS")
H, E, TOP, ALL = (g.Size(name) for name in ("H", "E", "TOP", "ALL"))
Values, Scales = g.e4m3[T, H], g.f32[T, g.cdiv(H, 128)]
Table = g.i32[S, 4]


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
    peers = count_peers(width, block)
    across = g.cdiv(width, block) // peers
    for item, peer in g.work(g.expect(tiles[0, 0], usual) * across, peers):
        expert, start, first, stop = (tiles[item // across + 1, field] for field in range(4))
        count = g.clamp(g.cdiv(stop - start, height), 1, BAND)
        turn = g.maximum(item - first * across, 0)
        own, column = turn % count, turn // count * peers + peer
        # TMA stores only where the compiler knows that no coordinate is negative.
        tile, start, column = (g.maximum(i, 0) for i in (first + own, start + own * height, column))
        columns = g.span(column * block, block, stop=width if width % block else None)
        yield tile, expert, g.span(start, height, stop=stop), columns


def _parts(tile: tuple[int, int]) -> Any:
    """How many such tiles cover the tokens."""
    return g.cdiv(T, tile[0]) * g.cdiv(H, tile[1])


def _quantise(
    x: g.View, values: Any, scales: Any, part: Any, tile: tuple[int, int], power_of_two: bool
) -> None:
    across = g.cdiv(H, tile[1])
    t, h = g.span(part // across * tile[0], tile[0]), g.span(part % across * tile[1], tile[1])
    values[t, h], scales[t, h // 128] = quantized(x[t, h], g.e4m3, 1, 128, power_of_two)


@g.kernel
def quantise_tokens(
    x: real[T, H],
    values: Values,
    scales: Scales,
    *,
    TILE: tuple[int, int],
    POWER_OF_TWO: bool = False,
) -> None:
    for part in g.work(_parts(TILE)):
        _quantise(x, values, scales, part, TILE, POWER_OF_TWO)


@g.kernel
def route_few(
    x: real[T, H],
    values: Values,
    scales: Scales,
    ids: integer[T, TOP],
    expert_map: integer[ALL] | None,
    places: g.i32[T, TOP],
    sources: g.i32[P],
    tiles: Table,
    *,
    E: int,
    BM: int,
    PAIRS: int,
    TILE: tuple[int, int],
    POWER_OF_TWO: bool = False,
) -> None:
    """All the routing of up to PAIRS pairs, by comparing each with each. Other items quantise."""
    for item in g.work(1 + _parts(TILE)):
        with g.when(item == 0):
            pair = g.iota(PAIRS)
            expert = experts_of(ids, expert_map, pair // TOP, pair % TOP)
            key = expert * PAIRS + pair
            others, own = key[:, None], expert[None, :] * PAIRS
            earlier = others < key[None, :]
            # Three counts share one sum.
            counts = g.where(others < own, 1 << 8, 0) + g.where(others < own + PAIRS, 1 << 16, 0)
            counts = (counts + g.where(earlier, 1, 0)).sum(axis=0)
            place, start, stop = counts & 255, counts >> 8 & 255, counts >> 16
            found = g.where(expert < E, place, -1)
            places[pair // TOP, pair % TOP], sources[found] = found, pair // TOP
            starts = (expert < E) & ((place - start) % BM == 0)
            number = (starts[:, None] & earlier).sum(axis=0)
            _list_tiles(tiles, starts, expert, (place - start) // BM, number, start, stop, BM)
            tiles[0, 0] = starts.sum()
        with g.when(item > 0):
            _quantise(x, values, scales, item - 1, TILE, POWER_OF_TWO)


@g.kernel
def count_pairs(
    x: real[T, H],
    values: Values,
    scales: Scales,
    ids: integer[T, TOP],
    expert_map: integer[ALL] | None,
    below: g.i32[E + 1, C],
    ranks: g.i32[T, TOP],
    *,
    E: int,
    CHUNK: int,
    TILE: tuple[int, int],
    POWER_OF_TWO: bool = False,
) -> None:
    """In each chunk: how many pairs come before each expert, and each pair's rank in its own.

    Other items quantise the tokens meanwhile.
    """
    bands = g.cdiv(E + 1, 64)
    shares = bands + CHUNK // 64
    for item in g.work(C * shares + _parts(TILE)):
        with g.when(item < C * shares):
            chunk, share = item // shares, item % shares
            pair = chunk * CHUNK + g.iota(CHUNK)
            expert = experts_of(ids, expert_map, pair // TOP, pair % TOP)
            with g.when(share < bands):
                e = g.span(share * 64, 64)
                below[e, chunk] = (expert[None, :] < e.indices[:, None]).sum(axis=1)
            with g.when(share >= bands):
                own = chunk * CHUNK + (share - bands) * 64 + g.iota(64)
                same = (
                    expert[None, :] == experts_of(ids, expert_map, own // TOP, own % TOP)[:, None]
                )
                ranks[own // TOP, own % TOP] = (same & (pair[None, :] < own[:, None])).sum(axis=1)
        with g.when(item >= C * shares):
            _quantise(x, values, scales, item - C * shares, TILE, POWER_OF_TWO)


@g.kernel
def sum_chunks(
    below: g.i32[E + 1, C], offsets: g.i32[E + 1], firsts: g.i32[E + 1, C], *, E: int
) -> None:
    """The place of each expert's first pair: of all, and of each chunk."""
    for e in g.work(E + 1):
        place = g.var(g.full(1, 0))
        for chunks in g.steps(C, 512):
            place += below[e, chunks].sum()
        offsets[e] = place
        for chunks in g.steps(C, 64):
            own, chunk = below[e + 1, chunks] - below[e, chunks], g.iota(64)
            earlier = g.where(chunk[None, :] < chunk[:, None], own[None, :], 0)
            firsts[e, chunks] = place + earlier.sum(axis=1)
            place += own.sum()


@g.kernel
def place_pairs(
    ids: integer[T, TOP],
    expert_map: integer[ALL] | None,
    offsets: g.i32[E + 1],
    firsts: g.i32[E + 1, C],
    ranks: g.i32[T, TOP],
    places: g.i32[T, TOP],
    sources: g.i32[P],
    tiles: Table,
    *,
    E: int,
    BM: int,
    CHUNK: int,
) -> None:
    """An item places a chunk's pairs, or lists an expert's tiles."""
    for item in g.work(E + C):
        with g.when(item >= E):
            pair = (item - E) * CHUNK + g.iota(CHUNK)
            token, choice = pair // TOP, pair % TOP
            expert = experts_of(ids, expert_map, token, choice)
            place = g.where(expert < E, firsts[expert, item - E] + ranks[token, choice], -1)
            places[token, choice], sources[place] = place, token
        with g.when(item < E):
            start, stop, before = offsets[item], offsets[item + 1], g.var(g.full(1, 0))
            for e in g.steps(item, 512):
                before += g.cdiv(offsets[e + 1] - offsets[e], BM).sum()
            count = g.cdiv(stop - start, BM)
            for own in g.steps(count, 128):
                _list_tiles(tiles, True, item, own.indices, before + own.indices, start, stop, BM)
            with g.when(item == E - 1):
                tiles[0, 0] = before + count


@g.kernel
def sort_tokens(
    values: Values,
    scales: Scales,
    sources: g.i32[P],
    offsets: g.i32[E + 1],
    rows: g.e4m3[R, H],
    row_scales: g.f32[R, g.cdiv(H, 128)],
    *,
    E: int,
    TILE: tuple[int, int],
) -> None:
    """Copies each place's token to it, some columns at a time so that L2 holds them."""
    for h, part in g.work(g.blocks(H, TILE[1]), g.cdiv(offsets[E], TILE[0])):
        m = g.span(part * TILE[0], TILE[0])
        tokens = sources[m]
        rows[m, h], row_scales[m, h // 128] = values[tokens, h], scales[tokens, h // 128]


@g.kernel
def combine(
    rows: real[P, H],
    places: g.i32[T, TOP],
    weights: real[T, TOP],
    out: real[T, H],
    *,
    TILE: tuple[int, int],
) -> None:
    """Sums each token's weighted rows, in the order of its choices."""
    for t, h in g.work(g.blocks(T, TILE[0]), g.blocks(H, TILE[1])):
        total = g.full((t, h), 0.0)
        for choice in range(TOP):
            place = places[t, choice]
            total = g.fma(rows[place, h], g.where(place < 0, 0.0, weights[t, choice]), total)
        out[t, h] = total
