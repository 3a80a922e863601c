"""Reads experts in MXFP4 as FP8, and does their products again where that would lose values."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import gemmc as g

from .. import _rebased
from .routing import E
from .swiglu import Projection

Turn = tuple[Projection, Projection, g.View]
"""Both products' weights, and the table of the tiles to multiply by them."""


def rebase(first: Projection, second: Projection, tiles: g.View, tile_rows: int) -> list[Turn]:
    """The fast turn and then the exact one, whose table counts no tiles unless a row is lost."""
    again = g.scratch(g.i32[tiles.shape], "tiles_again")
    for rows in g.work(g.blocks(tiles.shape[0], 128)):
        again[rows, :] = g.where(rows.indices[:, None] == 0, 0, tiles[rows, :])

    both = [
        each._replace(bases=g.scratch(g.u8[each.values.shape[:2]], name))
        for each, name in ((first, "w13_bases"), (second, "w2_bases"))
    ]
    heights = [_rebased.rows_to_scan(each.scales) for each in both]
    counts = [g.cdiv(w.values.shape[1], height) for w, height in zip(both, heights, strict=True)]
    for expert, item in g.work(E, sum(counts), schedule=_rebased.SCANNING):
        for w, height, own in zip(both, heights, (item, item - counts[0]), strict=True):
            with g.when((own >= 0) & (own * height < w.values.shape[1])):
                rows = g.span(g.maximum(own, 0) * height, height)
                with g.when(_rebased.scan(w.values, w.scales, w.bases, expert, rows) > 0):
                    g.atomic_max(again, (0, 0), tiles[0, 0])
    # A longer step leaves a tall tile room for only one stage.
    first_turn = [own._replace(step=g.auto(128, 256)) if tile_rows > 64 else own for own in both]
    # The second turn is rare, so its step is one that compiles quickly.
    return [
        (first_turn[0], first_turn[1], tiles),
        (first._replace(step=128), second._replace(step=128), again),
    ]
