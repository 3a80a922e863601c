"""Keeps the last tile of rows inside its tensor."""

from typing import Any

import gemmc as g

# Starts stay multiples of this, so that the rows' scales stay aligned.
ROW_STEP = 8


def inside(m: g.Block, rows: Any) -> g.Block:
    """Block `m`, moved back if it reaches past the end of `rows` rows.

    TMA takes several times as long to fill a row outside a tensor as to load one. The moved tile
    computes some rows a second time. So the kernel must not read its output, and a row's result
    must not depend on its place in the tile.
    """
    if m.size < 64:
        return m
    last = g.cdiv(rows, ROW_STEP) * ROW_STEP - m.size
    return g.span(g.maximum(g.minimum(m.start, last), 0), m.size)
