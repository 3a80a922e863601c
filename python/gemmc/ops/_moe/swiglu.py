"""An expert's two products: the gate and up projections with SwiGLU, and the down projection.

Between them the hidden values are in FP8, in whole tiles.
"""

from typing import Any, NamedTuple

import gemmc as g

from .._grouped.tiling import usual_tiles
from .._quantize.quantize import quantized
from .routing import E, H, Quantised, walk

F = g.Size("F")


class Projection(NamedTuple):
    """Every expert's weights for one of its products."""

    values: g.View
    scales: g.View
    bias: Any
    offset: int | None
    """Where a shard starts in its first block of scales along F."""

    def gate_and_up(self) -> tuple[Any, Any]:
        """The weights as each half scales them. With an offset, each has its own scales."""
        b, b_scale, _, offset = self
        if offset is None:
            both = g.scaled(b, b_scale, (128, 128))
            return both, both
        gap = 128 * g.cdiv(offset + F, 128) - F
        gate, up = (g.scaled(b, b_scale, (128, 128), offset=(offset + i, 0)) for i in (0, gap))
        return gate, up

    def down(self) -> Any:
        return g.scaled(self.values, self.scales, (128, 128), offset=(0, self.offset or 0))


class Activation(NamedTuple):
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    power_of_two: bool = False
    """Of the scales with which the results are quantised."""

    def apply(self, gate: Any, up: Any, is_real: Any) -> tuple[g.Tile, g.Tile]:
        """The hidden values and their scales, with zeros in the rows that are not real."""
        if self.limit is not None:
            gate, up = g.minimum(gate, self.limit), g.clamp(up, -self.limit, self.limit)
        gated = g.silu(gate) if self.alpha == 1 else gate * g.sigmoid(self.alpha * gate)
        hidden = g.where(is_real, gated * (up + self.beta if self.beta else up), 0.0)
        return quantized(hidden, g.e4m3, 1, 128, self.power_of_two)


def make_hidden(count: Any, height: int) -> Quantised:
    return (
        g.scratch(g.e4m3[count, height, F], "hidden"),
        g.scratch(g.f32[count, height, g.cdiv(F, 128)], "hidden_scales"),
    )


def swiglu(
    tokens: Quantised,
    sources: Any,
    first: Projection,
    activation: Activation,
    tiles: g.View,
    hidden: Quantised,
    usual_pairs: Any,
    height: int,
) -> None:
    """Fills each tile from its rows of `tokens`, or from the rows that `sources` names for them."""
    x, (w1, w3), (out, out_scale) = g.scaled(*tokens, (1, 128)), first.gate_and_up(), hidden
    for tile, expert, m, f in walk(tiles, usual_tiles(usual_pairs, E, height), height, F, 128):
        rows = m if sources is None else g.where(m.indices < m.stop, sources[m], -1)
        gate, up = g.accumulator(m, f), g.accumulator(m, f)
        for k in g.steps(H, g.auto):
            gate += g.dot(x[rows, k], w1[expert, f, k].T)
            up += g.dot(x[rows, k], w3[expert, f + F, k].T)
        if first.bias is not None:
            gate, up = gate + first.bias[expert, f], up + first.bias[expert, f + F]
        values, scales = activation.apply(gate, up, m.indices < m.stop)
        out[tile, :height, f], out_scale[tile, :height, f // 128] = values, scales


def down(
    hidden: Quantised, second: Projection, tiles: g.View, out: g.View, usual_pairs: Any, width: int
) -> None:
    """Projects each tile down, into its rows of `out`, `width` columns at a time."""
    x, w, height = g.scaled(*hidden, (1, 128)), second.down(), hidden[0].shape[1]
    for tile, expert, m, n in walk(tiles, usual_tiles(usual_pairs, E, height), height, H, width):
        acc = g.accumulator(m, n)
        for k in g.steps(F, g.auto):
            acc += g.dot(x[tile, :, k], w[expert, n, k].T)
        out[m, n] = acc if second.bias is None else acc + second.bias[expert, n]
