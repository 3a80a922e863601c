"""Writes random expressions of a DSL kernel as Python source, and as steps on `ragged` tiles."""

import operator
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import ragged
from dsl_support import BF16, E4M3
from ragged import Run, Tile, elementwise

LEAST, GREATEST = -(2**31), 2**31 - 1
DTYPES = {"f32": np.float32, "bf16": BF16, "e4m3": E4M3, "i32": np.int32}
OPERATORS = {
    "({} + {})": operator.add,
    "({} - {})": operator.sub,
    "g.clamp({} * {}, -9, 9)": lambda x, y: np.clip(x * y, -9, 9),
    "g.maximum({}, {})": np.maximum,
    "g.where({} < {}, 2.0, -1.0)": lambda x, y: np.where(x < y, 2, -1),
}


@dataclass(frozen=True, eq=False)
class Dim:
    """A block as the source names it. `run(env)` gives it as it runs."""

    text: str
    size: int
    run: object
    extent: int | str = 40
    """A size for the tensors that it indexes, or the name of the `g.Size` at which it stops."""
    is_open: bool = False


@dataclass(frozen=True)
class Expression:
    text: str
    run: object

    def __str__(self):
        return self.text


class Writer:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.steps, self.indent, self.names = [], [], 2, 0
        self.parameters, self.arguments, self.sizes = [], [], {}
        self.blocks, self.variables, self.counters = [], [], []
        self.in_loop = self.is_open = False
        self.drawn = Counter()

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def write(self, line, step=None):
        self.lines.append("    " * self.indent + line)
        self.steps += [step] if step else []

    @contextmanager
    def region(self, header, *, loops):
        self.write(header)
        outer = self.steps, self.blocks, self.counters, self.in_loop
        self.steps, self.blocks, self.counters = [], [*self.blocks], [*self.counters]
        self.indent, self.in_loop = self.indent + 1, self.in_loop or loops
        yield self.steps
        self.steps, self.blocks, self.counters, self.in_loop = outer
        self.indent -= 1

    def argument(self, annotation, value):
        name = self.fresh("t")
        self.parameters.append(f"{name}: {annotation}")
        self.arguments.append(value)
        return name

    def tensor(self, extents, dtype="f32"):
        shape = [self.sizes.get(extent, extent) for extent in extents]
        array = self.rng.integers(-2, 3, shape).astype(np.float32).astype(DTYPES[dtype])
        return self.argument(f"g.{dtype}[{', '.join(map(str, extents))}]", array), array

    def scalar(self, number):
        """A number that the compiler, the host or only the device knows."""
        if self.chance(0.3):
            return str(number)
        if self.chance(0.7):
            return self.argument("g.i32", number)
        return self.argument("g.i32[1]", np.int32([number])) + "[0]"

    def bound(self, stop):
        """A loop's stop, and an extent for its tensors: they end there, or hold more."""
        if stop < 1 or self.chance(0.6):
            return self.scalar(stop), max(stop + self.pick(0, 0, 3, 16), 1)
        name = self.fresh("S")
        self.sizes[name] = stop
        self.tensor([name])
        return name, name

    def span(self, size):
        start = self.pick(0, 0, 1, 3, -2)
        stop = start + self.pick(-3, 0, 1, size // 2, size - 1, size, size + 5)
        if self.chance(0.15):
            self.drawn["extreme bounds"] += 1
            start, stop = self.pick(
                (-2, GREATEST), (3, LEAST), (LEAST, 5), (LEAST, GREATEST), (GREATEST - 999, LEAST)
            )
        self.drawn["extent of 1"] += size == 1
        name, in_loop = self.fresh("s"), self.in_loop
        self.write(f"{name} = g.span({self.scalar(start)}, {size}, stop={self.scalar(stop)})")
        return Dim(name, size, lambda env: Run(start, size, stop, in_loop), size + 8)

    def shifted(self, dim):
        by = self.pick(1, -1, 8)

        def run(env):
            block = dim.run(env)
            return replace(block, start=block.start + by, stop=block.stop + by)

        return replace(dim, text=f"({dim.text} + {by})", run=run)

    def permuted(self, dim):
        """An index tile that runs along `dim`, and visits its coordinates in another order."""
        name, table = self.tensor([dim.extent], "i32")
        table[:] = self.rng.permutation(len(table)) + 1
        text = f"({name}[{dim.text}] - 1)"
        return replace(dim, text=text, run=lambda env: replace(dim.run(env), table=table))

    def load(self, dims):
        def may_shift(dim):
            return not dim.text.startswith("s") and self.chance(0.15)

        dims = [self.shifted(dim) if may_shift(dim) else dim for dim in dims]
        if self.chance(0.07):
            dims[0] = self.permuted(dims[0])
        name, array = self.tensor([dim.extent for dim in dims], self.pick("f32", "f32", "bf16"))
        return Expression(
            f"{name}[{', '.join(dim.text for dim in dims)}].to(g.f32)",
            lambda env: ragged.load(array, [dim.run(env) for dim in dims]),
        )

    def constant(self, dims):
        """A constant that is converted, which must come out as a loaded one would."""
        number = self.pick("3e10", "-3e10", "float('inf')", "float('nan')", "2.75", "-2.75")
        whole = np.trunc(np.clip(np.nan_to_num(eval(number)), -3, 3))
        self.drawn["converted constant"] += 1
        return Expression(
            f"g.clamp(g.full({self.spell(dims)}, {number}).to(g.i32), -3, 3).to(g.f32)",
            lambda env: self.full(env, dims, whole),
        )

    @staticmethod
    def spell(dims):
        return f"({', '.join(dim.text for dim in dims)},)"

    @staticmethod
    def full(env, dims, value):
        cuts = tuple(dim.run(env).cut(d) for d, dim in enumerate(dims))
        return Tile(np.full([dim.size for dim in dims], float(value)), cuts)

    def leaf(self, dims):
        sizes = [dim.size for dim in dims]
        fitting = [
            name
            for name, own, is_bare in self.variables
            if own == dims or (is_bare and [dim.size for dim in own] == sizes)
        ]
        if fitting and self.chance(0.6):
            name = self.pick(*fitting)
            return Expression(f"{name}.reshape{self.spell(dims)}", lambda env: env[name].tile)
        return self.constant(dims) if self.chance(0.1) else self.load(dims)

    def combine(self, dims, x, x_dims, y, y_dims):
        form, function = self.pick(*OPERATORS.items())
        shape = [dim.size for dim in dims]

        def run(env):
            spread = (
                part.run(env).spread([dims.index(dim) for dim in own], shape)
                for part, own in ((x, x_dims), (y, y_dims))
            )
            return elementwise(function, *spread)

        return Expression(form.format(x, y), run)

    def other_dim(self, dims):
        """A block that `dims` lack, whose size the author states."""
        known = [dim for dim in self.blocks if dim not in dims and not dim.is_open]
        if known and self.chance(0.7):
            return self.pick(*known)
        return self.span(self.pick(1, 1, 2, 4, 16))

    def reduction(self, dims, depth):
        over, how = self.other_dim(dims), self.pick("sum", "sum", "max", "min")
        at = self.random.randrange(len(dims) + 1)
        x = self.tile([*dims[:at], over, *dims[at:]], depth)

        def run(env):
            return elementwise(lambda x: np.clip(x, -99, 99), x.run(env).reduce(how, at))

        return Expression(f"g.clamp({x}.{how}(axis={self.pick(over.text, at)}), -99, 99)", run)

    def in_groups(self):
        """A tile of one element, from a ragged dimension that is split and reduced in two steps."""
        over, how = self.span(16), self.pick("sum", "max", "min")
        x, first = self.load([over]), self.pick(0, 1)

        text = f"{x}.reshape(4, 4)"
        if self.chance(0.4):
            # It is merged with a second dimension on the way.
            pairs = f"({x}[:, None] + g.full((1, 2), 0.0)).reshape({self.pick('32', '1, 32')})"
            text = f"{pairs}.reshape(4, 4, 2).max(axis=2)"

        def run(env):
            return elementwise(lambda x: np.clip(x, -99, 99), x.run(env).reduce(how, 0))

        return Expression(f"g.clamp({text}.{how}(axis={first}).{how}(), -99, 99)", run)

    def row(self, dims, depth):
        over = self.other_dim(dims)
        x, index = self.tile([over, *dims], depth), self.random.randrange(over.size)
        self.drawn["one row"] += 1
        return Expression(f"{x}[{index}]", lambda env: x.run(env).row(index))

    def part(self, dims, depth):
        size = dims[0].size
        x, at = self.tile([self.span(2 * size), *dims[1:]], depth), self.pick(0, 1, size)
        self.drawn["slice"] += 1
        return Expression(
            f"{x}[{at}:{at + size}].reshape{self.spell(dims)}",
            lambda env: x.run(env).rows(slice(at, at + size)),
        )

    def running_sum(self, dims, depth):
        x, at = self.tile(dims, depth), self.random.randrange(len(dims))

        def run(env):
            return elementwise(lambda x: np.clip(x.cumsum(at), -99, 99), x.run(env))

        self.drawn["cumsum"] += 1
        return Expression(f"g.clamp({x}.cumsum({at}), -99, 99)", run)

    def counts(self, dim, depth):
        x = self.tile([self.other_dim([dim])], depth)

        def run(env):
            tile = x.run(env)
            return Tile((tile.values[tile.real(), None] + 2 == np.arange(dim.size)).sum(0) * 1.0)

        self.drawn["histogram"] += 1
        text = f"g.histogram(({x} + 2).to(g.i32), {dim.size}).reshape({dim.text}).to(g.f32)"
        return Expression(text, run)

    def joined(self, dim):
        first = self.random.randrange(1, dim.size)
        (x, left), (y, right) = self.tensor([first]), self.tensor([dim.size - first])
        self.drawn["unequal concat"] += 1
        return Expression(
            f"g.concat([{x}[:], {y}[:]]).reshape({dim.text})",
            lambda env: Tile(np.r_[left, right].astype(float)),
        )

    def as_scalar(self, x):
        def run(env):
            tile = x.run(env)
            return Tile(np.where(tile.real(), tile.values, 0))

        self.drawn["scalar from a tile"] += 1
        return Expression(f"{x}.item()", run)

    def tile(self, dims, depth):
        """An f32 tile along `dims`, from an expression at most `depth` deep."""
        if depth == 0:
            return self.leaf(dims)
        kind, depth = self.pick(*"aabbrrrwppschj"), depth - 1
        if kind == "c" and not any(dim.is_open for dim in dims):
            return self.running_sum(dims, depth)
        if kind in "hj" and len(dims) == 1 and dims[0].size > 1 and not dims[0].is_open:
            return self.counts(dims[0], depth) if kind == "h" else self.joined(dims[0])
        if kind in "rw" and len(dims) == 1:
            return self.reduction(dims, depth) if kind == "r" else self.row(dims, depth)
        if kind == "s" and not dims[0].is_open and np.prod([dim.size for dim in dims]) <= 1024:
            return self.part(dims, depth)
        if kind in "bw" and len(dims) == 2:
            # An operand of lower rank lines up by its block.
            own = [self.pick(*dims)]
            return self.combine(dims, self.tile(dims, depth), dims, self.tile(own, depth), own)
        if kind in "pr" and len(dims) == 2 and not any(map(self.is_fixed, dims)):
            self.drawn["vector into a free dimension"] += 1
            x, y = self.tile(dims[1:], depth), self.tile(dims[:1], depth)
            return self.combine(dims, replace(x, text=f"{x}[None, :]"), dims[1:], y, dims[:1])
        x = self.tile(dims, depth)
        if kind == "p":
            # A tile of one element, which may be padding.
            y = self.pick(self.reduction, self.row, lambda *_: self.in_groups())([], depth)
            y = self.as_scalar(y) if self.chance(0.3) else y
            shape = [dim.size for dim in dims]
            spread = Expression(y.text, lambda env: y.run(env).spread([len(dims) - 1], shape))
            return self.combine(dims, x, dims, spread, dims)
        return self.combine(dims, x, dims, self.tile(dims, depth), dims)

    @staticmethod
    def is_fixed(dim):
        """Whether no loop moves the block, or its size is 1, so that it crosses no other."""
        return dim.text.startswith("s") or dim.size == 1
