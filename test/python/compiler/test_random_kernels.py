"""Seeded random tile kernels, run on the emulator and compared exactly with NumPy.

Every value is a small integer, so no order of summation changes a result. campaign.py makes
longer runs.
"""

import math
import re
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
from kernel_writer import DTYPES, MAX_TRIPS, Writer, execute

import gemmc as g
from gemmc import compiler, runtime

# A draw may not fit on an SM, or may ask for a schedule that its kernel cannot have.
FAIR_REFUSALS = re.compile(
    r"error: (this kernel needs|the kernel spills|for lack of registers"
    r"|each consumer thread needs|this tile takes|wgmma cannot cover"
    r"|one wgmma of this MMA needs|`\w+` cannot be (loaded|stored|met)|`(split_k|piece|stages)` )"
)

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FOUR_BITS = {
    "e2m1": [*_E2M1, *(-value for value in _E2M1)],
    "i4": [*range(8), *range(-8, 0)],
    "u4": [*range(16)],
}


class Program(Writer):
    def converted(self, shape, dtype, positions):
        """An operand of up to 16 in magnitude, unpacked from 4 bits or widened from FP8."""
        if self.chance(0.2) and not dtype.startswith("f8"):
            x = self.load(shape, self.pick("f8E4M3FN", "f8E5M2"), tidy=True, positions=positions)
            return self.convert(self.convert(x, "f32"), dtype)
        # E5M2 lacks the odd numbers above 8.
        packing, dim = (
            self.pick("e2m1", "i4", "u4" if dtype != "f8E5M2" else "i4"),
            self.pick(1, 1, 0),
        )
        table = np.array(FOUR_BITS[packing])
        halved = [size // 2 if d == dim else size for d, size in enumerate(shape)]
        held = self.load(halved, "i8", tidy=self.chance(0.85), positions=positions)

        def unpack(held):
            codes = held.astype(int)
            return table[np.stack([codes & 15, codes >> 4 & 15], dim + 1).reshape(shape)]

        text = f"tile.unpack {packing} {held} dim {dim} : {held.type} -> RESULT"
        # Every narrow type holds these values, which `convert` can tell only from a small bound.
        x = self.emit(text, shape, "f32" if packing == "e2m1" else "i32", 8, unpack, held)
        if packing == "u4" and self.chance(0.5):
            x = self.binary("sub", x, 8)
        if packing == "e2m1":
            x = self.binary("mul", x, 2)
        return self.convert(replace(self.convert(x, "f32"), bound=8), dtype)

    def operand(self, shape, dtype, positions, depth):
        if self.chance(0.2):
            return self.converted(shape, dtype, positions)
        if depth and self.chance(0.15):
            return self.convert(self.within(self.tile(shape, depth), 8), dtype)
        if self.chance(0.1):
            x = self.load((shape[0], 2 * shape[1]), dtype, tidy=True, positions=positions)
            return self.rearrange(
                "slice", x, f"dim 1 at {shape[1]}", shape, lambda x: x[:, shape[1] :]
            )
        tidy, gathers = self.chance(0.85), self.chance(0.1)
        return self.load(shape, dtype, tidy=tidy, positions=positions, gathers=gathers)

    def dot(self, acc, step, depth):
        """Adds at most 2^16 to `acc`."""
        same = [(dtype, dtype) for dtype in ("bf16", "f16", "f8E4M3FN", "f8E4M3FN", "i8", "f32")]
        dtypes = self.pick(*same, ("f8E5M2", "f8E4M3FN"))
        k = self.pick(32, 64) if "f32" in dtypes else self.pick(32, 64, 64, 96, 128, 256)
        items = [self.pick(*self.items) for _ in range(2)]
        x, y = (
            self.operand((rows, k), dtype, (item, step), depth)
            for rows, dtype, item in zip(acc.shape, dtypes, items, strict=True)
        )
        result = acc.shape, "f32", acc.bound + (1 << 16)
        # Integers add to an f32 sum only through scales.
        if self.chance(0.5) or "i8" in dtypes:
            sx, sy = (
                self.load(
                    (rows, self.pick(1, k // 32)),
                    "f32",
                    tidy=self.chance(0.5),
                    positions=(item, step),
                )
                for rows, item in zip(acc.shape, items, strict=True)
            )

            def scaled(x, sx, y, sy, acc):
                x, y = (v * np.repeat(s, k // s.shape[1], 1) for v, s in ((x, sx), (y, sy)))
                return acc + x @ y.T

            text = f"tile.scaled_dot {x} by {sx}, {y} by {sy}, {acc} : {x.type} by {sx.type}, "
            text += f"{y.type} by {sy.type} -> RESULT"
            return self.emit(text, *result, scaled, x, sx, y, sy, acc)
        text = f"tile.dot {x}, {y}, {acc} : {x.type}, {y.type} -> RESULT"
        if self.chance(0.15):
            mma = self.fresh()
            self.lines.append(
                f"{mma} = tile.dot_start {x}, {y}, {acc} : {x.type}, {y.type}, {acc.type} "
                f"-> !tile.in_flight<{acc.type}>"
            )
            text = f"tile.dot_await {mma} : RESULT"
        return self.emit(text, *result, lambda x, y, acc: acc + x @ y.T, x, y, acc)

    def product(self, depth):
        def trip(step, sums):
            sums = [self.dot(acc, step, depth) for acc in sums]
            return [self.dot(acc, step, 0) if self.chance(0.1) else acc for acc in sums]

        def nested(_, sums):
            return self.loop(sums, trip, 1 << 17)

        shape = self.dot_shape
        sums = [
            self.within(self.tile(shape, 0), 8)
            if self.chance(0.2)
            else self.constant(0, shape, "f32")
            for _ in range(self.pick(1, 1, 1, 2))
        ]
        if self.chance(0.15):
            sums = trip(self.pick(*self.scalars), sums)
        else:
            sums = self.loop(sums, nested if self.chance(0.1) else trip, MAX_TRIPS << 17)
        self.tiles += sums
        return sums[0] if len(sums) == 1 else self.binary("sub", *sums)

    def tile(self, shape, depth):
        """A random f32 tile, from an expression at most `depth` deep."""
        shape = tuple(shape)
        known = [x for x in self.tiles if x.shape == shape]
        if known and self.chance(0.5 if depth == 0 else 0.2):
            return self.pick(*known)
        self.tiles.append(self.expression(shape, depth - 1) if depth else self.leaf(shape))
        return self.tiles[-1]

    def leaf(self, shape):
        if self.chance(0.8):
            return self.convert(self.load(shape, self.pick("f32", "f32", *DTYPES)), "f32")
        if self.chance(0.5):
            return self.convert(self.iota(self.random.randrange(len(shape)), shape), "f32")
        return self.convert(self.splat(self.load((), "i32"), shape), "f32")

    def expression(self, shape, depth):
        dim = self.random.randrange(len(shape))

        def resized(size):
            return (*shape[:dim], size, *shape[dim + 1 :])

        kind = self.pick(
            *("binary", "binary", "binary", "select", "convert", "branch", "loop"),
            *("reduce", "broadcast", "transpose", "reshape", "slice", "concat"),
        )
        if shape == self.dot_shape and self.chance(0.15):
            return self.product(depth)
        if kind == "convert":
            return self.convert(self.convert(self.tile(shape, depth), self.pick(*DTYPES)), "f32")
        if kind == "branch":
            return self.branch(shape, depth)
        if kind == "loop":

            def add(_, carried):
                self.tiles.append(carried[0])
                return [self.binary("add", carried[0], self.within(self.tile(shape, depth), 64))]

            return self.loop([self.within(self.tile(shape, 0), 64)], add, 64)[0]
        if kind in ("reduce", "broadcast"):
            x = self.tile(shape if kind == "reduce" else resized(1), depth)
            if kind == "reduce":
                how = self.pick("sum", "max", "min")
                x = self.rearrange(
                    "reduce",
                    self.within(x, 1024),
                    f"{how} dim {dim}",
                    resized(1),
                    lambda x: getattr(x, how)(dim, keepdims=True),
                    shape[dim],
                )
            return self.rearrange("broadcast", x, "", shape, lambda x: np.broadcast_to(x, shape))
        if kind == "transpose":
            order = self.random.sample(range(len(shape)), len(shape))
            x = self.tile([shape[order.index(d)] for d in range(len(shape))], depth)
            return self.rearrange("transpose", x, order, shape, lambda x: x.transpose(order))
        if kind == "reshape":
            x = self.tile(self.factors(math.prod(shape)), depth)
            return self.rearrange("reshape", x, "", shape, lambda x: x.reshape(shape))
        if kind == "slice" and math.prod(shape) <= 4096:
            extra = self.pick(shape[dim], shape[dim], 8)
            x, at = self.tile(resized(shape[dim] + extra), depth), self.pick(0, 1, extra, extra)
            taken = range(at, at + shape[dim])
            return self.rearrange(
                "slice", x, f"dim {dim} at {at}", shape, lambda x: x.take(taken, dim)
            )
        if kind == "concat" and shape[dim] % 2 == 0:
            x, y = (self.tile(resized(shape[dim] // 2), depth) for _ in range(2))
            text = f"tile.concat {x}, {y} dim {dim} : {x.type}, {y.type} -> RESULT"
            bound = max(x.bound, y.bound)
            return self.emit(
                text, shape, "f32", bound, lambda *both: np.concatenate(both, dim), x, y
            )
        x, y = (self.within(self.tile(shape, depth), 1024) for _ in range(2))
        if kind == "select":
            less = self.emit(f"arith.cmpf olt, {x}, {y} : {x.type}", shape, "i1", 1, np.less, x, y)
            z = self.within(self.tile(shape, 0), 1024)
            text = f"arith.select {less}, {x}, {z} : {less.type}, RESULT"
            return self.emit(text, shape, "f32", 1024, np.where, less, x, z)
        return self.binary(self.pick("add", "sub", "mul", "max", "min"), x, y)

    def factors(self, elements):
        shape = []
        for _ in range(self.pick(0, 1, 1, 2)):
            shape.append(math.gcd(elements, self.pick(1, 2, 3, 4, 8, 16, 24, 64, 128)))
            elements //= shape[-1]
        return (*shape, elements)

    def result(self):
        """A tile to store: a product or an expression, and perhaps more work on it."""
        if self.dot_shape:
            x = self.product(self.pick(0, 0, 1))
        else:
            sizes = [
                self.pick(1, 2, 3, 4, 8, 12, 16, 32, 64, 96) for _ in range(self.pick(1, 2, 3))
            ]
            x = self.tile(sizes if math.prod(sizes) <= 4096 else sizes[1:], 3)
        if self.chance(0.5):
            x = self.binary("add", x, self.within(self.tile(x.shape, 2), 1024))
        dim, kind = self.random.randrange(len(x.shape)), self.pick(*range(8))
        if kind == 0:
            shape = self.factors(math.prod(x.shape))
            return self.rearrange("reshape", x, "", shape, lambda x: x.reshape(shape))
        if kind == 1:
            shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
            return self.rearrange(
                "reduce", x, f"max dim {dim}", shape, lambda x: x.max(dim, keepdims=True)
            )
        return x

    def schedule(self, axes):
        options = {
            "warpgroups": (1, 2, 2, 3, 4),
            "band": (1, 2, 3),
            "staging": (0, 512, 2048, 8192),
            "dependent_launch": ("false",),
            "cluster": [[self.pick(1, 2, 2, 3) if a < 1 else self.pick(1, 2) for a in range(axes)]],
        }
        if self.dot_shape:
            options |= {"warpgroups": (1, 2), "stages": (2, 3, 5), "in_flight": (1, 2)}
            options |= {"unroll": (1, 2, 3), "overlap_epilogue": ("false",), "piece": (8,)}
            options |= {"swap": ("true",), "ctas_per_sm": (1, 2)}
        often = {"cluster": 0.5, "unroll": 0.6, "piece": 0.05, "swap": 0.1, "ctas_per_sm": 0.1}
        chosen = {
            key: self.pick(*values)
            for key, values in options.items()
            if self.chance(often.get(key, 0.25))
        }
        if math.prod(chosen.get("cluster", [])) > 8:
            del chosen["cluster"]
        if self.dot_shape and math.prod(chosen.get("cluster", [])) <= 2 and self.chance(0.25):
            chosen["split_k"] = self.pick(2, 3, 4)
            chosen["split_tail"] = self.pick("true", "false")
        if "dependent_launch" not in chosen:
            chosen["prefetch"] = self.pick(0, 0, 2)
        if self.transfers:
            pairs = (f'{name} = "{how}"' for name, how in self.transfers.items())
            chosen["transfers"] = "{" + ", ".join(pairs) + "}"
        return ", ".join(f"{key} = {value}" for key, value in chosen.items())

    def draw_dot_shape(self):
        if not self.chance(0.5):
            return None
        shape = self.pick(64, 64, 128, 192), self.pick(8, 16, 24, 32, 48, 64, 64, 112, 128)
        return shape[:: self.pick(1, 1, -1)]

    def draw(self):
        """Returns the kernel's text, and fills in the expected outputs."""
        self.dot_shape = self.draw_dot_shape()
        extents = [self.pick(1, 2, 2, 3) for _ in range(self.pick(1, 2, 2, 3))]
        counts = ", ".join(str(self.count(extent)) for extent in extents)
        if self.dot_shape and self.chance(0.1):
            # A tile that every item may use, made before the work loop.
            self.scalars = self.items = [self.constant(1)]
            self.tiles.append(self.leaf(self.dot_shape) if self.chance(0.5) else self.product(0))
        self.items = [self.fresh(bound=extent - 1) for extent in extents]
        self.lines.append(f"tile.work ({', '.join(map(str, self.items))}) in ({counts}) {{")

        def store_each_trip(position, _):
            self.store(self.result(), [*self.items, position])
            return []

        with self.region() as steps:
            self.scalars += self.items
            if self.chance(0.3):
                self.scalars.append(self.load((), "i32"))
            for _ in range(self.pick(1, 1, 1, 2)):
                if self.chance(0.1):
                    self.loop([], store_each_trip, 0)
                else:
                    self.store(self.result(), self.items)
        env = execute(self.steps, {})
        for item in np.ndindex(*extents):
            execute(steps, env | dict(zip(self.items, item, strict=True)))
        head = "func.func @random(" + ",\n    ".join(self.parameters) + ")"
        attributes = f"attributes {{tile.schedule = #tile.schedule<{self.schedule(len(extents))}>}}"
        return "\n".join([head, attributes + " {", *self.lines, "}", "return", "}"])


def source_of(seed):
    return Program(seed).draw()


def check(seed, kind=Program, cubin=False):
    """Returns "right", or the words of a fair refusal. Raises for anything else."""
    program = kind(seed)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*(the slow way|which is slow|has no effect|only one stage)"
            )
            bundle = compiler.compile_source(program.draw(), cubin=cubin)
    except g.CompileError as error:
        if refusal := FAIR_REFUSALS.search(str(error)):
            return re.sub(r"`t\d+`", "a tensor", refusal[1])
        raise
    with g.emulate(sms=8, seed=seed):
        runtime.load(bundle).launch(runtime.bind(*program.arguments))
    for name, (array, expected) in program.expected.items():
        np.testing.assert_array_equal(array.astype(float), expected, f"seed {seed}, `{name}`")
    return "right"


def test_random_kernels_agree_with_numpy():
    outcomes = Counter(map(check, range(40)))
    assert outcomes["right"] >= 28, outcomes
