"""An expert's two products: the first with its activation, usually SwiGLU, and the down projection.

Between them the hidden values are in whole tiles, in the dtype of the tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import gemmc as g

from .._grouped.tiling import usual_tiles
from .._weight import Format, Matrix, Tensors
from .routing import E, H, Quantised, as_operand, make_rows, store_rows, walk

F = g.Size("F")

FUNCTIONS: dict[str, Callable[[g.Tile], g.Tile]] = {
    "silu": g.silu,
    "gelu": g.gelu,
    "gelu_tanh": functools.partial(g.gelu, approximate="tanh"),
    "relu": g.relu,
    "relu2": lambda x: g.relu(x) ** 2,
}


class Activation(NamedTuple):
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    power_of_two: bool = False
    """Of the scales with which the results are quantised."""
    function: str | Callable[..., Any] = "silu"
    gates: Literal["first", "interleaved"] | None = "first"
    """Where the gate's rows lie among those of the up projection, if there is a gate."""
    order: g.DType | None = None
    """In which the results are stored: see Matrix."""

    def apply(self, gate: Any, *others: Any) -> Any:
        if not isinstance(self.function, str):
            return self.function(gate, *others)
        if self.limit is not None:
            gate = g.minimum(gate, self.limit)
            others = tuple(g.clamp(up, -self.limit, self.limit) for up in others)
        y = (
            FUNCTIONS[self.function](gate)
            if self.alpha == 1
            else gate * g.sigmoid(self.alpha * gate)
        )
        for up in others:
            y = y * (up + self.beta if self.beta else up)
        return y


class Projection(NamedTuple):
    """Every expert's weights for one of its products."""

    values: g.View
    scales: Any
    bias: Any
    offset: int | None
    """Where a shard starts in its first block of scales along F."""
    zeros: Any = None
    late: Any = None
    form: Format = Format()
    order: g.DType | None = None
    bases: Any = None
    step: Any = g.auto
    """Along K."""

    def _matrix(self, offset: Any = None) -> Matrix:
        weight = Tensors(self.values, self.scales, self.zeros, self.late)
        return Matrix(weight, self.form, offset, self.order, self.bases)

    def gate_and_up(self) -> tuple[Any, Any]:
        """The weights as each half scales them. With an offset, each has its own scales."""
        if self.offset is None:
            both = self._matrix()
            return both, both
        gap = 128 * g.cdiv(self.offset + F, 128) - F
        gate, up = (self._matrix((self.offset + i, 0)) for i in (0, gap))
        return gate, up

    def down(self) -> Any:
        return self._matrix((0, self.offset or 0))

    def finish(self, acc: Any, expert: Any, n: g.Block) -> Any:
        """The projection's rows `n`, from the sum of their dots."""
        y = self._matrix().rescaled(acc, expert, n)
        return y if self.bias is None else y + self.bias[expert, n]

    def activate(
        self, activation: Activation, x: Any, rows: Any, m: Any, expert: Any, f: g.Block
    ) -> Any:
        """The hidden values `f` of `x[rows]`. `m` is those rows' block, or their count."""
        blocks = [f, f + F] if activation.gates == "first" else [f]
        if activation.gates == "interleaved":
            blocks = [g.span(2 * f.start, 2 * f.size, stop=None if f.stop is None else 2 * f.stop)]
        parts = [
            (g.accumulator(m, n), w, n) for w, n in zip(self.gate_and_up(), blocks, strict=False)
        ]
        for k in self._matrix().steps(H, self.step):
            for acc, w, n in parts:
                acc += g.dot(x[rows, k], w[expert, n, k].T)
        sums = [self.finish(acc, expert, n) for acc, _, n in parts]
        if activation.gates == "interleaved":
            # The two may lie in different lanes, which a sum joins by a shuffle.
            pairs = sums[0].reshape(m, f, 2)
            sums = [pairs.sum(axis=2, where=g.iota(2) == which) for which in (0, 1)]
        return activation.apply(*sums)


def result_dtype(hidden: Quantised) -> g.DType:
    """In which each pair's result is kept until its token's are summed."""
    return g.f16 if hidden[0].dtype is g.f16 else g.bf16


def make_hidden(dtype: g.DType, count: Any, height: int) -> Quantised:
    return make_rows(dtype, (count, height, F), "hidden", "hidden_scales")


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
    x = as_operand(tokens)
    for tile, expert, m, f in walk(tiles, usual_tiles(usual_pairs, E, height), height, F, 128):
        rows = m if sources is None else g.where(m.indices < m.stop, sources[m], -1)
        y = first.activate(activation, x, rows, m, expert, f)
        y = g.where(m.indices < m.stop, y, 0.0)
        store_rows(hidden, (tile, slice(height)), f, y, activation.power_of_two, activation.order)


def down(
    hidden: Quantised, second: Projection, tiles: g.View, out: g.View, usual_pairs: Any, width: int
) -> None:
    """Projects each tile down, into its rows of `out`, `width` columns at a time."""
    x, w, height = as_operand(hidden), second.down(), hidden[0].shape[1]
    for tile, expert, m, n in walk(tiles, usual_tiles(usual_pairs, E, height), height, H, width):
        acc = g.accumulator(m, n)
        for k in w.steps(F, second.step):
            acc += g.dot(x[tile, :, k], w[expert, n, k].T)
        out[m, n] = second.finish(acc, expert, n)
