"""Sorts the rows of an expert layer by expert, and brings the results back to their tokens.

A *pair* is a token with one of its experts, numbered row by row. Its *place* is its row once the
pairs are in order of expert and then of number, or -1 if it has no expert here.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any

import gemmc as g

from .grouped import real
from .quantize import quantized
from .tiling import Table, integer, write_tiles

T, P, C, R = (g.Size(name, dynamic=True) for name in "TPCR")
H, E, TOP, ALL = (g.Size(name) for name in ("H", "E", "TOP", "ALL"))


def experts_of(ids: g.View, expert_map: Any, token: Any, choice: Any) -> g.Tile:
    """The expert of each pair, or E if it has none here."""
    expert = ids[token, choice]
    known = token < T
    if expert_map is not None:
        known = known & (expert >= 0) & (expert < ALL)
        expert = expert_map[expert.to(g.i32)]
    return g.where(known & (expert >= 0) & (expert < E), expert, E).to(g.i32)


def send_token(
    x: g.View, token: Any, h: g.Block, places: Any, rows: Any, scales: Any, sources: Any
) -> None:
    """Quantises part of a token, and stores it at each of its places.

    With `sources`, it is stored once, in the token's own row, and its places name that row.
    """
    values, scale = quantized(x[token, h].reshape(-1, 128), g.e4m3, 1, 128)
    for row in places if sources is None else [token]:
        rows[row, h], scales[row, h // 128] = values.to(g.e4m3).reshape(-1), scale.reshape(-1)
    if sources is not None:
        with g.when(h.start == 0):
            for place in places:
                sources[place] = token


@g.kernel
def route_few(
    x: real[T, H],
    ids: integer[T, TOP],
    expert_map: integer[ALL] | None,
    places: g.i32[T, TOP],
    tiles: Table,
    rows: g.e4m3[R, H],
    scales: g.f32[R, g.cdiv(H, 128)],
    sources: g.i32[P] | None,
    *,
    E: int,
    BM: int,
    BH: int,
    PAIRS: int,
) -> None:
    """All the routing of up to PAIRS pairs. An item copies part of a token, or lists the tiles."""
    parts = g.cdiv(H, BH)
    for item in g.work(T * parts + 1):
        pair = g.iota(PAIRS)
        expert = experts_of(ids, expert_map, pair // TOP, pair % TOP)
        key = expert * PAIRS + pair
        with g.when(item > 0):
            token, part, choice = (item - 1) // parts, (item - 1) % parts, g.iota(TOP)
            own = experts_of(ids, expert_map, token, choice)
            own_key = own * PAIRS + token * TOP + choice
            found = g.where(own < E, (key[None, :] < own_key[:, None]).sum(axis=1), -1)
            send_token(x, token, g.span(part * BH, BH, stop=H), [found], rows, scales, sources)
            with g.when(part == 0):
                places[token, :] = found
        with g.when(item == 0):
            earlier = key[None, :] < key[:, None]
            place = earlier.sum(axis=1)
            first = (expert[None, :] < expert[:, None]).sum(axis=1)
            stop = (expert[None, :] <= expert[:, None]).sum(axis=1)
            starts = (expert < E) & ((place - first) % BM == 0)
            write_tiles(tiles, (starts[None, :] & earlier).sum(axis=1), starts, expert, place, stop)
            tiles[0, 0] = starts.sum()


@g.kernel
def count_pairs(
    ids: integer[T, TOP],
    expert_map: integer[ALL] | None,
    below: g.i32[E + 1, C],
    ranks: g.i32[T, TOP],
    *,
    E: int,
    CHUNK: int,
) -> None:
    """In each chunk: how many pairs come before each expert, and each pair's rank in its own."""
    for chunk in g.work(C):
        pair = chunk * CHUNK + g.iota(CHUNK)
        expert = experts_of(ids, expert_map, pair // TOP, pair % TOP)
        same = (expert[None, :] == expert[:, None]) & (pair[None, :] < pair[:, None])
        ranks[pair // TOP, pair % TOP] = same.sum(axis=1)
        for e in g.steps(E + 1, 128):
            below[e, chunk] = (expert[None, :] < e.indices[:, None]).sum(axis=1)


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
def route_many(
    x: real[T, H],
    ids: integer[T, TOP],
    expert_map: integer[ALL] | None,
    firsts: g.i32[E + 1, C],
    ranks: g.i32[T, TOP],
    places: g.i32[T, TOP],
    rows: g.e4m3[R, H],
    scales: g.f32[R, g.cdiv(H, 128)],
    sources: g.i32[P] | None,
    *,
    E: int,
    BH: int,
    CHUNK: int,
) -> None:
    """Copies each token to its places."""
    for token, h in g.work(T, g.blocks(H, BH)):
        found = []
        for choice in range(TOP):
            expert = experts_of(ids, expert_map, token, choice)
            first = firsts[expert, (token * TOP + choice) // CHUNK]
            found.append(g.where(expert < E, first + ranks[token, choice], -1))
        send_token(x, token, h, found, rows, scales, sources)
        with g.when(h.index == 0):
            for choice, place in enumerate(found):
                places[token, choice] = place


@g.kernel
def combine(
    rows: real[P, H], places: g.i32[T, TOP], weights: real[T, TOP], out: real[T, H], *, BH: int
) -> None:
    """Sums each token's weighted rows, in the order of its choices."""
    for token, h in g.work(T, g.blocks(H, BH)):
        total = g.full(h, 0.0)
        for choice in range(TOP):
            place = places[token, choice]
            total = g.fma(rows[place, h], g.where(place < 0, 0.0, weights[token, choice]), total)
        out[token, h] = total
