"""Seeded random DSL kernels that start and await their own MMAs, each with a NumPy twin.

A kernel is a random walk over starts, awaits, whole dots, arithmetic, loops and branches. It uses
each MMA exactly once, as the language asks, and knows nothing of ptxas's rules or of registers.
"""

import linecache
import random
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

import gemmc as g

DEPTH = 32
"""Each MMA's K. The operands are twice as deep."""

_NUMPY = SimpleNamespace(
    dot=lambda x, y, acc=0: x @ y + acc,
    dot_start=lambda x, y, acc=0: x @ y + acc,
    dot_await=lambda mma: mma,
    relu=lambda x: np.maximum(x, 0),
    clamp=np.clip,
    steps=range,
    var=lambda x: x,
)


class MmaKernel:
    heading = 3
    """The lines of `text` that come before its statements."""

    def __init__(self, seed):
        self.seed = seed
        self.random = rng = random.Random(seed)
        self.rows, self.columns = rng.choice([64, 64, 128]), rng.choice([16, 32, 32, 64, 64, 128])
        self.schedule = rng.choice([{}] * 6 + [{"unroll": 1}, {"unroll": 2}, {"in_flight": 2}])
        # The same statements in the DSL and in NumPy.
        self.dsl, self.numpy = [], []
        self.depth = self.names = 0
        self.tiles, self.mmas, self.carried = [], [], []
        self.unused = set()
        self.sums = ["total", "other"][: rng.choice([1, 2, 2])]

        self.emit(
            f"x0, x1, y0, y1 = a[m, :{DEPTH}], a[m, {DEPTH}:], b[:, :{DEPTH}], b[:, {DEPTH}:]"
        )
        for name in self.sums:
            zeros = f"np.zeros((len(x0), {self.columns}))"
            self.emit(f"{name} = g.accumulator(m, {self.columns})", f"{name} = {zeros}")
        self.start()
        self.walk(rng.randint(3, 9))
        results = [*self.sums, *self.settle(outer_tiles=[], outer_mmas=[])]
        self.emit(f"out[m, :] = {' + '.join(results)}")

    def chance(self, probability):
        return self.random.random() < probability

    def emit(self, dsl, numpy=None):
        self.dsl.append("    " * self.depth + dsl)
        self.numpy.append("    " * self.depth + (numpy or dsl))

    def define(self, kind, expression):
        self.names += 1
        self.emit(f"{kind}{self.names} = {expression}")
        return f"{kind}{self.names}"

    def define_tile(self, expression):
        self.tiles.append(self.define("t", expression))
        self.unused.add(self.tiles[-1])
        if self.chance(0.4):
            self.update(self.tiles[-1])

    def assign(self, variable, expression):
        self.emit(f"{variable}.set({expression})", f"{variable} = {expression}")

    def tile(self):
        """A tile that is in scope. One of the sums stands for its present value."""
        name = self.random.choice([*self.sums, *self.tiles, *self.tiles])
        self.unused.discard(name)
        return name

    def operands(self, loaded_here=False):
        i, j = self.random.randrange(2), self.random.randrange(2)
        if loaded_here:
            halves = f":{DEPTH}", f"{DEPTH}:"
            return f"a[m, {halves[i]}], b[:, {halves[j]}].T"
        if self.columns == DEPTH and self.chance(0.1):
            computed = self.define("p", f"g.clamp({self.tile()}, -1.0, 1.0)")
            self.emit(f"{computed} = {computed}.to(g.bf16)", "pass")
            return f"{computed}, b[:, :{DEPTH}].T"
        return f"x{i}, y{j}.T"

    def product(self):
        accumulator = f", {self.tile()}" if self.chance(0.35) else ""
        return self.operands(loaded_here=self.chance(0.15)) + accumulator

    def start(self):
        self.mmas.append(self.define("d", f"g.dot_start({self.product()})"))

    def chain(self):
        earlier = self.mmas.pop(self.random.randrange(len(self.mmas)))
        self.mmas.append(self.define("d", f"g.dot_start({self.operands()}, {earlier})"))

    def finish(self):
        self.define_tile(f"g.dot_await({self.mmas.pop(self.random.choice([0, 0, -1]))})")

    def update(self, tile):
        self.unused.discard(tile)
        name = self.random.choice(self.sums)
        self.assign(name, self.random.choice([tile, f"{name} + {tile}", f"{name} - {tile}"]))

    def accumulate(self):
        name, product = self.random.choice(self.sums), f"g.dot({self.product()})"
        self.emit(f"{name} += {product}", f"{name} = {name} + {product}")

    def compute(self):
        form = self.random.choice(
            ["{} + {}", "{} - {}", "{} + {}.max(axis=1, keepdims=True)", "g.relu({}) - {}"]
        )
        self.define_tile(form.format(self.tile(), self.tile()))

    def advance(self):
        """Replaces an MMA that a variable carries, by chaining onto it or by awaiting it."""
        variable = self.carried.pop(self.random.randrange(len(self.carried)))
        if self.chance(0.4):
            self.assign(variable, f"g.dot_start({self.operands()}, {variable})")
        else:
            self.define_tile(f"g.dot_await({variable})")
            self.walk(self.random.choice([0, 0, 1, 2]), may_nest=False)
            self.assign(variable, f"g.dot_start({self.product()})")
        self.carried.append(variable)

    def settle(self, outer_tiles, outer_mmas):
        """Awaits a block's MMAs, and returns its tiles that nothing uses, but for a few."""
        while self.mmas:
            self.finish()
        own = [name for name in self.tiles if name not in outer_tiles and name in self.unused]
        self.tiles, self.mmas = outer_tiles, outer_mmas
        return [name for name in own if self.chance(0.97)]

    @contextmanager
    def region(self, dsl, numpy=None):
        """A loop or branch. MMAs in flight mostly finish before it, or else stay or are carried."""
        while self.mmas and self.chance(0.4):
            self.finish()
        variables = []
        if self.mmas and self.chance(0.5):
            variables.append(self.define("v", f"g.var({self.mmas.pop()})"))
        self.emit(dsl, numpy)
        outer = [*self.tiles], self.mmas
        self.mmas, self.depth = [], self.depth + 1
        self.carried += variables
        self.emit("pass")
        yield
        for name in self.settle(*outer):
            self.update(name)
        self.depth -= 1
        for name in variables:
            self.carried.remove(name)
            self.mmas.append(name)

    def walk(self, steps, may_nest=True):
        rng = self.random
        for _ in range(steps):
            action = rng.choice("sssaaacddpxuvvvLLI" if may_nest else "sssaaacddpxuvvv")
            if action == "s" and len(self.mmas) + len(self.carried) < 3:
                self.start()
            elif action == "a" and self.mmas:
                self.finish()
            elif action == "c" and self.mmas:
                self.chain()
            elif action == "d":
                self.define_tile(f"g.dot({self.product()})")
            elif action == "p":
                self.accumulate()
            elif action == "x":
                self.compute()
            elif action == "u":
                self.update(self.tile())
            elif action == "v" and self.carried:
                self.advance()
            elif action == "L":
                with self.region(f"for _ in g.steps({rng.choice('ppq1235')}):"):
                    self.walk(rng.randint(2, 5), self.depth < 2)
            elif action == "I":
                condition = rng.choice(["p % 2 == 1", "p < q"])
                with self.region(f"with g.when({condition}):", f"if {condition}:"):
                    self.walk(rng.randint(1, 4), self.depth < 2)

    def text(self):
        lines = [
            f"@g.kernel(schedule=g.Schedule(**{self.schedule}))",
            f"def kernel(a: g.bf16[M, {2 * DEPTH}], b: g.bf16[{self.columns}, {2 * DEPTH}], "
            f"out: g.f32[M, {self.columns}], p: g.i32, q: g.i32):",
            f"    for m in g.work(g.blocks(M, {self.rows})):",
            *(f"        {line}" for line in self.dsl),
        ]
        return "\n".join(lines) + "\n"

    def shapes(self):
        """Of `a` and `b`. A second item shows what the first leaves behind."""
        return (self.rows + 8, 2 * DEPTH), (self.columns, 2 * DEPTH)

    def mlir(self):
        name, text = f"<kernel {self.seed}>", self.text()
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        names = {"g": g, "M": g.Size("M", dynamic=True)}
        exec(compile(text, name, "exec", dont_inherit=True), names)
        a, b = self.shapes()
        return names["kernel"].mlir(g.bf16[a], g.bf16[b], g.f32[a[0], b[0]], 1, 2)

    def expected(self, a, b, p, q):
        out = np.empty((len(a), len(b)))
        names = {"g": _NUMPY, "np": np, "m": slice(None), "out": out, "p": p, "q": q}
        exec("\n".join(self.numpy), names | {"a": a.astype(float), "b": b.astype(float)})
        return out
