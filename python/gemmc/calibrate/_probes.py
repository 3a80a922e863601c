"""Kernels that load one tile a trip and do as little with it as they can."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any

import gemmc as g

R, C, CLUSTERS, PEERS = (g.Size(name) for name in ("R", "C", "CLUSTERS", "PEERS"))
H, W, PAGES, PAGE, Q = (g.Size(name) for name in ("H", "W", "PAGES", "PAGE", "Q"))

DEPTH = 128
"""Elements in a row of an MMA's operand."""
KEYS = 64
"""Rows in a tile of paged keys."""


def _tile(x: Any, rows: Any, cluster: Any, trip: Any, height: Any, width: Any) -> Any:
    """The clusters start evenly spread over `x`, and walk along its rows as a product would."""
    across = x.shape[1] // width
    tiles = x.shape[0] // height * across
    number = (cluster * (tiles // CLUSTERS | 1) + trip) & (tiles - 1)
    m = g.span(number // across * height, height)
    return x[m if rows is None else rows[m], g.span(number % across * width, width)]


@g.kernel
def for_mma(
    x: g.e4m3[R, C],
    rows: g.i32[R] | None,
    other: g.e4m3[W, DEPTH],
    first: g.i32,
    trips: g.i32,
    out: g.f32[CLUSTERS, PEERS, W, H],
) -> None:
    """Every CTA of a cluster wants the same H rows."""
    for cluster, peer in g.work(CLUSTERS, PEERS):
        resident, total = other[:, :], g.var(g.full((W, H), 0.0))
        for trip in g.steps(trips):
            total += g.dot(resident, _tile(x, rows, cluster, first + trip, H, DEPTH).T)
        out[cluster, peer, :, :] = total


@g.kernel
def for_registers(
    x: g.f32[R, C],
    rows: g.i32[R] | None,
    first: g.i32,
    trips: g.i32,
    out: g.f32[CLUSTERS, PEERS, H, W],
) -> None:
    for cluster, peer in g.work(CLUSTERS, PEERS):
        total = g.var(g.full((H, W), 0.0))
        for trip in g.steps(trips):
            total += _tile(x, rows, cluster, first + trip, H, W)
        out[cluster, peer, :, :] = total


@g.kernel
def paged(
    x: (g.e4m3 | g.bf16)[PAGES, PAGE, DEPTH],
    table: g.i32[CLUSTERS, W],
    q: (g.e4m3 | g.bf16)[Q, DEPTH],
    trips: g.i32,
    out: g.f32[CLUSTERS, KEYS, Q],
) -> None:
    """Each CTA multiplies the keys of one sequence by the heads of its query tokens."""
    for sequence in g.work(CLUSTERS):
        resident, total = q[:, :], g.var(g.full((KEYS, Q), 0.0))
        for trip in g.steps(trips):
            if PAGE % KEYS == 0:
                tiles = PAGE // KEYS
                keys = x[table[sequence, trip // tiles], g.span(trip % tiles * KEYS, KEYS), :]
            else:
                key = trip * KEYS + g.iota(KEYS)
                keys = x[table[sequence, key // PAGE], key % PAGE]
            total += g.dot(keys, resident.T)
        out[sequence, :, :] = total
