"""Keeps the last tile of rows, or of columns, inside its tensor.

TMA takes several times as long to fill a row outside a tensor as to load one. A tile that is moved
back computes some results a second time. So the kernel must not read its output, and a result must
not depend on its place in the tile.
"""

import math
from typing import Any

import gemmc as g

# Starts stay multiples of this, so that the rows' scales stay aligned.
ROW_STEP = 8


def column_step(width: int) -> int:
    """Tiles that start at multiples of this need no more scales of 128 columns than before."""
    return math.gcd(width, 128)


def _moved_back(block: g.Block, size: Any, step: int) -> g.Block:
    last = g.cdiv(size, step) * step - block.size
    return g.span(g.maximum(g.minimum(block.start, last), 0), block.size)


def inside(m: g.Block, rows: Any) -> g.Block:
    """Block `m`, moved back if it reaches past the end of `rows` rows."""
    return m if m.size < 64 else _moved_back(m, rows, ROW_STEP)


def columns_inside(n: g.Block, columns: int) -> g.Block:
    """As `inside`, for the columns of a result whose weights have a scale for each 128."""
    step = column_step(n.size)
    return n if -columns % n.size < step else _moved_back(n, columns, step)
