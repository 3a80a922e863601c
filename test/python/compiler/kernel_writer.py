"""Writes random pieces of a tile kernel as MLIR, and as the NumPy steps that they stand for."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

import gemmc as g

DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "i32": np.int32,
    "i64": np.int64,
}
MAX_TRIPS = 5


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    dtype: str
    bound: int = field(compare=False)
    """No element is larger in magnitude."""

    def __str__(self):
        return self.name

    @property
    def type(self):
        return tensor(self.shape, self.dtype)


def tensor(shape, dtype):
    return f"tensor<{'x'.join(map(str, shape))}x{dtype}>" if shape else dtype


def coordinates(array, indices, along, block, shape):
    """Each element's place in the array, and whether that lies inside."""
    grid = np.indices(shape)
    places = [
        np.broadcast_to((index + (grid[dim] if dim >= 0 else 0)) // size, shape).astype(np.int64)
        for index, dim, size in zip(indices, along, block, strict=True)
    ]
    inside = [(place >= 0) & (place < n) for place, n in zip(places, array.shape, strict=True)]
    return places, np.all(inside, axis=0)


def gather(array, *access):
    places, inside = coordinates(array, *access)
    return np.where(inside, array[tuple(place * inside for place in places)].astype(float), 0)


def execute(steps, env):
    for step in steps:
        step(env)
    return env


class Writer:
    """A subclass gives `tile(shape, depth)`, from which indices and branches are made."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.steps, self.tiles, self.scalars = [], [], [], []
        self.parameters, self.arguments, self.expected, self.transfers = [], [], {}, {}
        self.names = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, shape=(), dtype="i32", bound=0):
        self.names += 1
        return Value(f"%v{self.names}", tuple(shape), dtype, bound)

    def emit(self, text, shape, dtype, bound, function, *operands):
        result = self.fresh(shape, dtype, bound)
        self.lines.append(f"{result} = " + text.replace("RESULT", result.type))
        self.steps.append(lambda env: env.update({result: function(*map(env.get, operands))}))
        return result

    @contextmanager
    def region(self):
        outer = self.steps, self.tiles, self.scalars
        self.steps, self.tiles, self.scalars = [], list(self.tiles), list(self.scalars)
        yield self.steps
        self.steps, self.tiles, self.scalars = outer

    def constant(self, number, shape=(), dtype="i32"):
        text = f"{number}.0" if dtype == "f32" else str(number)
        text = f"arith.constant {f'dense<{text}>' if shape else text} : RESULT"
        return self.emit(text, shape, dtype, abs(number), lambda: np.full(shape, number, float))

    def binary(self, op, x, y):
        function = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "rem": np.fmod}
        function |= {"max": np.maximum, "min": np.minimum}
        y = y if isinstance(y, Value) else self.constant(y, x.shape, x.dtype)
        bound = {"mul": x.bound * y.bound, "rem": y.bound}.get(op, x.bound + y.bound)
        suffixes = ("f", "imumf") if x.dtype == "f32" else ("i", "si")
        text = f"arith.{op}{suffixes[op in ('max', 'min', 'rem')]} {x}, {y} : RESULT"
        return self.emit(text, x.shape, x.dtype, bound, function[op], x, y)

    def convert(self, x, dtype):
        """To or from f32. Narrow types get values that they hold exactly."""
        if x.dtype == dtype:
            return x
        if dtype not in ("f32", "i32", "i64"):
            x = self.within(x, 8)
        op = "extf" if dtype == "f32" else "truncf"
        op = "sitofp" if x.dtype[0] == "i" else "fptosi" if dtype[0] == "i" else op
        text = f"arith.{op} {x} : {x.type} to RESULT"
        return self.emit(text, x.shape, dtype, x.bound, lambda x: x, x)

    def within(self, x, bound):
        if x.bound <= bound:
            return x
        return self.convert(self.binary("rem", self.convert(x, "i32"), 7), "f32")

    def rearrange(self, op, x, words, shape, function, growth=1):
        text = f"tile.{op} {x} {words} : {x.type} -> RESULT"
        return self.emit(text, shape, x.dtype, x.bound * growth, function, x)

    def argument(self, type_, value, attributes=""):
        name = f"t{len(self.arguments)}"
        self.parameters.append(f'%{name}: {type_} {{tile.name = "{name}"{attributes}}}')
        self.arguments.append(value)
        return name

    def count(self, number):
        """A number that the compiler, the host or only the device knows."""
        if self.chance(0.4):
            return self.constant(number)
        if self.chance(0.7):
            value = Value("%" + self.argument("i32", number), (), "i32", number)
            self.steps.append(lambda env: env.update({value: number}))
            return value
        name = self.argument("memref<1xi32>", np.array([number], np.int32), ", tile.align = 4")
        text = f"tile.load %{name}[{self.constant(0)}] : memref<1xi32> -> i32"
        return self.emit(text, (), "i32", number, lambda: number)

    def loaded_length(self, item):
        """A count of iterations for each item, from its length or from the offsets around it."""
        lengths = self.rng.integers(0, MAX_TRIPS + 1, item.bound + 1)
        has_offsets = self.chance(0.5)
        array = (np.cumsum([0, *lengths]) if has_offsets else lengths).astype(np.int32)
        name = self.argument("memref<?xi32>", array, ", tile.align = 4")

        def at(index):
            text = f"tile.load %{name}[{index}] : memref<?xi32> -> i32"
            return self.emit(text, (), "i32", MAX_TRIPS, lambda i: array[int(i)], index)

        if not has_offsets:
            return at(item)
        return self.binary("sub", at(self.binary("add", item, 1)), at(item))

    def view(self, sizes, dtype, minor, *, tidy, reads):
        """A tensor with padding and garbage around it, and its memref type."""
        order = self.random.sample(range(len(sizes)), len(sizes))
        if tidy and minor is not None:
            order.sort(key=lambda dim: dim != minor)
        itemsize = np.dtype(DTYPES[dtype]).itemsize
        align = 16 if tidy else max(self.pick(1, 2, 4, 8, 16), itemsize)
        strides, stride = [0] * len(sizes), 1 if tidy else self.pick(1, 1, 1, 2)
        for dim in order:
            strides[dim] = stride
            stride = g.cdiv(stride * sizes[dim] + self.pick(0, 0, 3), align // itemsize)
            stride *= align // itemsize
        memory = np.zeros(stride * itemsize + 32, np.uint8)
        memory = memory[(align - memory.ctypes.data) % 32 :][: stride * itemsize]
        memory.view(DTYPES[dtype])[:] = self.rng.integers(-2, 3, stride).astype(np.float32)
        array = np.ndarray(sizes, DTYPES[dtype], memory, strides=[s * itemsize for s in strides])
        shape = "x".join(str(self.pick(size, size, "?")) for size in sizes)
        strides = [s if dim == order[0] else self.pick(s, "?") for dim, s in enumerate(strides)]
        type_ = f"memref<{shape}x{dtype}, strided<[{', '.join(map(str, strides))}]>>"
        constant = ", tile.constant" if reads and self.chance(0.3) else ""
        return self.argument(type_, array, f", tile.align = {align}{constant}"), type_, array

    def shifted(self, position, size, tidy):
        shift = 0 if tidy else self.pick(0, 0, 1, -1, 3, -8, 16)
        return self.binary("add", self.binary("mul", position, size), shift)

    def ragged(self, size):
        return max(1, size - self.pick(0, 0, 0, 1, 5, 16))

    @staticmethod
    def spell(indices):
        return ", ".join(f"{i} : {i.type}" if i.shape else str(i) for i in indices)

    def load(self, shape, dtype, *, tidy=False, positions=None, gathers=False):
        along = [dim for dim in range(len(shape)) if tidy or self.chance(0.9)]
        along += [-1] * (not along or self.chance(0.2))
        self.random.shuffle(along)
        indices, sizes, block = [], [], []
        for dim in along:
            size = shape[dim] if dim >= 0 else 1
            position = positions[dim] if positions and dim >= 0 else self.pick(*self.scalars)
            index = self.shifted(position, size, tidy)
            if (gathers and dim <= 0) or (shape and not tidy and self.chance(0.1)):
                small = [shape[0], 1] if gathers else [self.pick(1, each) for each in shape]
                index = self.convert(self.within(self.tile(small, self.pick(0, 1, 2)), 8), "i32")
            block.append(1 if tidy else self.pick(1, 1, 1, 1, 1, 2, 3, 32, 128))
            indices.append(index)
            sizes.append(self.ragged(g.cdiv(size * min(position.bound + 1, 4), block[-1])))
        minor = self.pick(len(shape) - 1, 0 if dtype in ("f32", "f16") else len(shape) - 1)
        minor = along.index(minor) if minor in along else None
        name, type_, array = self.view(
            sizes, dtype, minor, tidy=tidy or self.chance(0.5), reads=True
        )
        if shape and self.chance(0.05):
            self.transfers[name] = self.pick("cp_async", "staged", "staged", "direct")
        elif tidy and shape[1:] == (1,) and not gathers and self.chance(0.2):
            # Unasked, TMA would not take so many short rows.
            self.transfers[name] = "tma"

        def read(*indices):
            return gather(array, indices, along, block, shape)

        text = f"tile.load %{name}[{self.spell(indices)}] along {along} block {block}"
        return self.emit(f"{text} : {type_} -> RESULT", shape, dtype, 2, read, *indices)

    def store(self, x, positions):
        """Each of `positions` picks its own part of a new tensor."""
        dtype = self.pick("f32", "f32", "bf16", "bf16", *DTYPES)
        tidy, positions = self.chance(0.6), self.random.sample(positions, len(positions))
        axes = []
        for dim, size in enumerate(x.shape):
            position = positions.pop() if positions and self.chance(0.7) else self.constant(0)
            index = self.shifted(position, size, tidy)
            axes.append((index, dim, self.ragged(size * (position.bound + 1))))
        if self.chance(0.15):
            # A scatter that reverses the first dimension.
            (index, _, size), shape = axes[0], (x.shape[0],) + (1,) * (len(x.shape) - 1)
            last = self.splat(self.binary("add", index, x.shape[0] - 1), shape)
            axes[0] = self.binary("sub", last, self.iota(0, shape)), -1, size
        axes += [(position, -1, position.bound + 1) for position in positions]
        self.random.shuffle(axes)
        indices, along, sizes = map(list, zip(*axes, strict=True))
        minor = self.random.randrange(len(x.shape))
        minor = along.index(minor) if minor in along else None
        name, type_, array = self.view(sizes, dtype, minor, tidy=tidy, reads=False)
        if self.chance(0.1):
            self.transfers[name] = self.pick("staged", "direct")
        expected = array.astype(float)
        self.expected[name] = array, expected
        place, options = f"%{name}[{self.spell(indices)}] along {along}", ""
        if self.chance(0.2) and not any(index.shape for index in indices):
            before = expected.copy()
            old = self.emit(
                f"tile.load {place} : {type_} -> RESULT",
                *(x.shape, dtype, 2),
                lambda *starts: gather(before, starts, along, [1] * len(along), x.shape),
                *indices,
            )
            x = self.update(x, self.convert(old, "f32"))
        x = self.convert(x, dtype)
        until = when = None
        if self.chance(0.2):
            dim = self.random.randrange(len(sizes))
            until = self.count(self.random.randrange(sizes[dim] + 2))
            options += f" until {until} dim {dim}"
        if self.chance(0.15):
            when = self.condition()
            options += f" when {when}"

        def write(env):
            starts = [env[index] for index in indices]
            places, inside = coordinates(array, starts, along, [1] * len(along), x.shape)
            if until:
                inside &= places[dim] < env[until]
            if not when or env[when]:
                expected[tuple(place[inside] for place in places)] = env[x][inside]

        self.lines.append(f"tile.store {x}, {place}{options} : {x.type}, {type_}")
        self.steps.append(write)

    def update(self, x, old):
        """Adds the old tile to `x`, perhaps after moving its elements between threads."""
        shape = x.shape
        if self.chance(0.5):
            order = list(range(len(shape)))[::-1]
            old = self.rearrange("transpose", old, order, shape[::-1], np.transpose)
            old = self.rearrange("reshape", old, "", shape, lambda x: x.reshape(shape))
        return self.binary("add", x, old)

    def splat(self, x, shape):
        text = f"tile.splat {x} : RESULT"
        return self.emit(text, shape, x.dtype, x.bound, lambda x: np.full(shape, x), x)

    def iota(self, dim, shape):
        text = f"tile.iota {dim} : RESULT"
        return self.emit(text, shape, "i32", shape[dim], lambda: np.indices(shape)[dim])

    def condition(self):
        x, y = self.pick(*self.scalars), self.pick(*self.scalars, self.constant(1))
        return self.emit(f"arith.cmpi sle, {x}, {y} : i32", (), "i1", 1, np.less_equal, x, y)

    def loop(self, initial, body, growth, end=None):
        """`body(position, carried)` gives the next values, at most `growth` larger."""
        end = end or self.count(self.pick(0, 1, 2, 3, 4, MAX_TRIPS))
        if self.chance(0.2):
            end = self.binary("min", end, self.pick(*self.scalars))
        low, step = self.pick(0, 0, 0, 1), self.pick(1, 1, 1, 2)
        position = self.fresh(bound=MAX_TRIPS - 1)
        carried, results = (
            [self.fresh(x.shape, x.dtype, x.bound + MAX_TRIPS * growth) for x in initial]
            for _ in range(2)
        )
        types = ", ".join(x.type for x in initial)
        pairs = ", ".join(f"{a} = {b}" for a, b in zip(carried, initial, strict=True))
        text = f"scf.for {position} = {self.constant(low)} to {end} step {self.constant(step)}"
        if initial:
            text = f"{', '.join(map(str, results))} = {text} iter_args({pairs}) -> ({types})"
        self.lines.append(text + " : i32 {")
        with self.region() as steps:
            self.scalars.append(position)
            yielded = body(position, carried)
        self.lines += [f"scf.yield {', '.join(map(str, yielded))} : {types}"] * bool(initial)
        self.lines.append("}")

        def run(env):
            values = [env[x] for x in initial]
            for number in range(low, int(env[end]), step):
                env[position] = number
                env.update(zip(carried, values, strict=True))
                execute(steps, env)
                values = [env[x] for x in yielded]
            env.update(zip(results, values, strict=True))

        self.steps.append(run)
        return results

    def branch(self, shape, depth):
        condition, result, arms = self.condition(), self.fresh(shape, "f32", 1 << 16), []
        for opening in (f"{result} = scf.if {condition} -> {result.type} {{", "} else {"):
            self.lines.append(opening)
            with self.region() as steps:
                x = self.within(self.tile(shape, depth), result.bound)
            self.lines.append(f"scf.yield {x} : {x.type}")
            arms.append((steps, x))
        self.lines.append("}")

        def run(env):
            steps, x = arms[not env[condition]]
            execute(steps, env)
            env[result] = env[x]

        self.steps.append(run)
        return result
