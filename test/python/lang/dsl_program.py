"""Draws a whole DSL kernel: its loops, variables, dots and stores, with the outputs to expect."""

import itertools

import numpy as np
import ragged
from dsl_writer import GREATEST, LEAST, Dim, Expression, Writer
from ragged import Output, Run, Tile, Variable, elementwise

import gemmc as g

ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}


def execute(steps, env):
    for step in steps:
        step(env)


class Program(Writer):
    """Some kernels leave their sizes open, and do not depend on them."""

    def __init__(self, seed):
        super().__init__(seed)
        self.outputs, self.transfers = [], {}
        self.extents = {}
        """The shape of each output that `output` made, as the source spells it."""
        self.rows = {}
        """The index tile of each output that is scattered to."""
        self.is_open = self.chance(0.2)
        self.drawn["open sizes"] += self.is_open
        self.has_dot = self.chance(0.25)
        # TMA stores only tiles whose rows are aligned.
        self.is_aligned = self.has_dot and self.chance(0.6)
        self.may_race = not self.is_open and self.chance(0.1)

    def axis(self, stem, size, stop, *, is_open=False):
        """A loop's block, its arguments in the source, and its blocks as they run."""
        name, start, in_loop = self.fresh(stem), self.pick(0, 0, 0, 0, 2, -3), stem == "k"
        if self.is_aligned and not in_loop:
            start, stop = 0, g.cdiv(stop, 8) * 8
            text, extent = str(stop), stop
        else:
            text, extent = self.bound(stop)
        text += f", {'g.auto' if is_open else size}"
        text += f", start={self.scalar(start)}" if start else ""
        runs = [Run(first, size, stop, in_loop) for first in range(start, stop, size)]
        return Dim(name, size, lambda env: env[name], extent, is_open), text, runs

    def repeat(self, name, values, steps):
        def run(env):
            for env[name] in values:
                execute(steps, env)

        self.steps.append(run)

    def counted_loop(self, body):
        name, start, stop = self.fresh("i"), 0, self.pick(0, 1, 2, 2, 3)
        if self.chance(0.1):
            self.drawn["extreme bounds"] += 1
            start, stop = self.pick((5, LEAST), (GREATEST, -2))
        header = f"for {name} in g.steps({self.scalar(stop)}, start={self.scalar(start)}):"
        if is_while := self.chance(0.25):
            self.drawn["loop on a condition"] += 1
            self.write(f"{name} = g.var({self.scalar(start)})")
            tested = self.pick(name, f"g.full(64, {name}).max()")
            header = f"while g.holds({tested} < {self.scalar(stop)}):"
        with self.region(header, loops=True) as steps:
            self.counters.append(name)
            body(name)
            if is_while:
                self.write(f"{name} += 1")
        self.repeat(name, range(start, stop), steps)

    def block_loop(self, size, body, *, is_open=False):
        stop = self.pick(0, 1, size, size + 1, 2 * size + size // 2)
        dim, text, runs = self.axis("k", size, stop, is_open=is_open)
        with self.region(f"for {dim.text} in g.steps({text}):", loops=True) as steps:
            self.blocks.append(dim)
            body(dim)
        self.repeat(dim.text, runs, steps)

    def conditional(self, body):
        counter, flag = self.pick(None, *self.counters), self.pick(0, 1, 1)
        test = f"{counter or 1} == {self.scalar(flag)}"
        with self.region(f"with g.when({test}):", loops=False) as steps:
            body()
        self.steps.append(lambda env: env.get(counter, 1) == flag and execute(steps, env))

    def declare(self):
        dims = self.pick(self.items, self.items[:1], self.items[-1:])
        name, value = self.fresh("v"), self.pick(0, 1, -2)
        # A variable that is made from counts has no padding until it is given some.
        is_bare = not self.is_open and self.chance(0.7)
        shape = [dim.size for dim in dims]

        def run(env):
            tile = self.full(env, dims, value)
            env[name] = Variable(Tile(tile.values) if is_bare else tile)

        self.write(
            f"{name} = g.var(g.full({shape if is_bare else self.spell(dims)}, {value}.0))", run
        )
        self.variables.append((name, dims, is_bare))

    def assign(self, name, x, adds):
        def run(env):
            new = x.run(env)
            env[name].set(elementwise(np.add, env[name].tile, new) if adds else new)

        self.write(f"{name} += {x}" if adds else f"{name}.set({x})", run)

    def update(self):
        name, dims, is_bare = self.pick(*self.variables)
        self.drawn["padding round a loop"] += is_bare and self.in_loop
        self.drawn["padding through when"] += is_bare and self.indent > 2 + self.in_loop
        # A span that is made under `when` counts as the loop's where a variable is updated by it.
        was_in_loop, adds = self.in_loop, self.chance(0.5)
        if self.indent > 2 and not was_in_loop:
            self.in_loop = adds
            x = self.tile(dims, 0) if adds or self.is_open else self.part(dims, 0)
            x = x if x.text[0] != "v" or "[" not in x.text else self.load(dims)
        else:
            x = self.tile(dims, self.pick(0, 1, 1, 2))
        self.in_loop = was_in_loop
        bounded = Expression(
            f"g.clamp({x}, -99, 99)",
            lambda env: elementwise(lambda x: np.clip(x, -99, 99), x.run(env)),
        )
        self.assign(name, bounded, adds)

    def sum_over(self, over):
        """Adds to a variable a sum that is the same however `over` is cut into blocks."""
        name, dims, _ = self.pick(*self.variables)
        if len(dims) == 2:
            return self.update()
        x = self.tile([*dims, over], 0)
        total = Expression(f"{x}.sum(axis={over.text})", lambda env: x.run(env).reduce("sum", 1))
        return self.assign(name, total, adds=True)

    def inner_variable(self, over):
        """A variable of one iteration, which takes that iteration's padding and is then summed."""
        name, x, total = self.fresh("v"), self.load([over]), self.pick(*self.variables)
        self.write(f"{name} = g.var(g.full({over.size}, 1.0))")
        times = self.pick(0, 1, 2)
        self.write(f"for _ in g.steps({self.scalar(times)}):")
        self.write(f"    {name} += {x}")

        def run(env):
            tile = elementwise(lambda x: times * x + 1, x.run(env))
            tile = (tile if times else Tile(tile.values)).reduce("sum", 0)
            return tile.spread([len(total[1]) - 1], [dim.size for dim in total[1]])

        self.assign(total[0], Expression(f"{name}.sum()", run), adds=True)

    def statements(self, depth):
        for _ in range(self.pick(1, 2, 2)):
            kind = self.pick(*"uuccbsvww") if depth else "u"
            if kind == "c":
                self.counted_loop(lambda _: self.statements(depth - 1))
            elif kind == "b":
                self.block_loop(self.pick(1, 4, 16), lambda _: self.statements(depth - 1))
            elif kind == "s" and any(len(dims) == 1 for _, dims, _ in self.variables):
                every, self.variables = self.variables, [v for v in self.variables if len(v[1]) < 2]
                self.block_loop(16, self.sum_over, is_open=self.is_open)
                self.variables = every
            elif kind == "v" and not self.is_open:
                self.block_loop(self.pick(4, 16), self.inner_variable)
            elif kind == "w":
                self.conditional(lambda: self.statements(depth - 1))
            else:
                self.update()

    def product(self):
        """A dot whose operands and scales are NaN beyond a stop along K."""
        is_scaled, stop = self.chance(0.6), self.pick(0, 32, 100, 128, 160, 256, 300)
        depth = "g.auto" if self.is_open else self.pick(64, 128, 256)
        group, texts, arrays = self.pick(32, 128), [], []
        for dim in self.items:
            name, values = self.tensor([dim.extent, 320], "e4m3" if is_scaled else "bf16")
            values[:, stop:], whole = np.nan, values.astype(float)
            if is_scaled:
                scales_name, scales = self.tensor([dim.extent, g.cdiv(320, group)])
                whole *= scales.repeat(group, axis=1)[:, :320]
                scales[:, g.cdiv(stop, group) :] = np.nan
                name = f"g.scaled({name}, {scales_name}, (1, {group}))"
            texts.append(name)
            arrays.append(whole[:, :stop])
        self.drawn["scales beyond a stop"] += is_scaled
        acc, k, (m, n) = self.fresh("v"), self.fresh("k"), self.items
        sums = arrays[0] @ arrays[1].T

        def run(env):
            env[acc] = Variable(ragged.load(sums, [m.run(env), n.run(env)]))

        self.write(f"{acc} = g.accumulator({m.text}, {n.text})", run)
        self.write(f"for {k} in g.steps({self.scalar(stop)}, {depth}):")
        self.write(f"    {acc} += g.dot({texts[0]}[{m.text}, {k}], {texts[1]}[{n.text}, {k}].T)")
        self.variables.append((acc, self.items, False))

    def output(self, extents):
        name, array = self.tensor(extents)
        self.outputs.append(Output(array))
        self.extents[name] = [str(extent) for extent in extents]
        if self.has_dot and len(extents) == 2 and self.chance(0.25):
            self.transfers[name] = self.pick("staged", "direct")
        return name, self.outputs[-1]

    def store(self, name, output, dims, x, *, adds=False):
        shape, dims = [dim.size for dim in dims], [self.rows.get(name, dims[0]), *dims[1:]]

        def run(env):
            runs, tile = [dim.run(env) for dim in dims], x.run(env)
            tile = Tile(np.broadcast_to(tile.values, shape), tile.cuts)
            if adds:
                tile = elementwise(np.add, ragged.load(output.before, runs), tile)
            cuts = [run.cut(d) for d, run in enumerate(runs)]
            output.store(env["item"], [run.coordinates for run in runs], cuts, tile)

        output.is_loaded |= adds
        self.drawn["update in place"] += adds
        index = ", ".join(dim.text for dim in dims)
        self.write(f"{name}[{index}] {'+=' if adds else '='} {x}", run)

    def value(self, dims):
        """Something to store: mostly what the variables hold."""
        if len(dims) < len(self.items) or self.chance(0.3):
            return self.tile(dims, 2)
        name, own, _ = self.pick(*self.variables)
        held = Expression(f"{name}.reshape{self.spell(own)}", lambda env: env[name].tile)
        if any(dim not in dims for dim in own):
            return self.tile(dims, 1)
        return self.combine(dims, self.tile(dims, 1), dims, held, own)

    def overwrite(self, name, output, dims):
        """Stores again over some columns of the item's tile, perhaps in a loop."""
        rows, columns = dims
        width, step = self.pick(1, 1, 2, columns.size), self.pick(0, 1, 2, columns.size // 2)

        skip = self.pick(0, 8) if self.is_aligned else 1

        def store(counter=None):
            def run(env):
                whole = columns.run(env)
                stop = min(whole.stop, whole.start + whole.size)
                return Run(
                    whole.start + skip + step * env.get(counter, 0), width, stop, self.in_loop
                )

            start, end = f"{columns.text}.start", f"{columns.text}.start + {columns.size}"
            stop = f"g.minimum({columns.text}.stop, {end})"
            part = Dim(self.fresh("s"), width, run, columns.extent)
            start += f" + {skip} + {step} * {counter or 0}"
            self.write(f"{part.text} = g.span({start}, {width}, stop={stop})")
            number = Expression(
                f"{counter or 1} + 50.0", lambda env: Tile(env.get(counter, 1) + 50.0)
            )
            x = number if self.chance(0.5) else self.load([rows, part])
            self.store(name, output, [rows, part], x)

        self.drawn["stores that overlap"] += 1
        self.pick(store, store, lambda: self.counted_loop(store), lambda: self.conditional(store))()

    def keep(self, name, output, dims):
        """Loads the tile that is about to be stored over, for use afterwards."""
        old, dims = self.fresh("old"), [self.rows.get(name, dims[0]), *dims[1:]]
        self.write(f"{old} = {name}[{', '.join(dim.text for dim in dims)}]")
        output.is_loaded = True
        return Expression(old, lambda env: ragged.load(output.before, [d.run(env) for d in dims]))

    def stores(self):
        dims = self.items if len(self.items) == 2 else [*self.items, self.fixed_columns()]
        name, output = self.output([dim.extent for dim in dims])
        if name not in self.transfers and self.chance(0.15):
            self.rows[name] = self.permuted(dims[0])
        old = self.keep(name, output, dims) if self.chance(0.15) else None
        self.store(name, output, dims, self.value(dims), adds=self.chance(0.25))
        if old:
            self.store(*self.output([dim.extent for dim in dims]), dims, old)
        for _ in range(self.pick(0, 0, 1, 2)):
            if self.is_open or self.chance(0.2):
                self.drawn["stores that overlap"] += 1
                self.conditional(lambda: self.store(name, output, dims, self.load(dims)))
            else:
                self.overwrite(name, output, dims)

    def atomic(self):
        """Rows meet at three places, within an item and between items."""
        dims, (how, combine) = self.items, self.pick(*ATOMICS.items())
        name, array = self.tensor([3, *(dim.extent for dim in dims[1:])])
        self.outputs.append(output := Output(array))
        x = self.value(dims)

        def run(env):
            runs = [dim.run(env) for dim in dims]
            places = [runs[0].coordinates % 3, *(run.coordinates for run in runs[1:])]
            output.combine(combine, places, [run.cut(d) for d, run in enumerate(runs)], x.run(env))

        self.drawn["atomic"] += 1
        index = ", ".join([f"{dims[0].text}.indices % 3", *(dim.text for dim in dims[1:])])
        self.write(f"g.atomic_{how}({name}, ({index},), {x})", run)

    def fixed_columns(self):
        name, size = self.fresh("s"), self.pick(1, 4, 32)
        self.write(f"{name} = g.span(0, {size}, stop={size})")
        return Dim(name, size, lambda env: Run(0, size, size), size)

    def cross(self):
        """Pairs the elements of the two blocks, as a careless author might."""
        m, n = self.items
        x, y = self.load([m]), self.load([n])
        paired = Expression(
            f"({x} - {y})[:, None]",
            lambda env: elementwise(np.subtract, x.run(env), y.run(env)).spread(
                [0], [m.size, n.size]
            ),
        )
        self.drawn["crossed blocks"] += 1
        self.store(*self.output([m.extent, n.extent]), self.items, paired)

    def collide(self):
        """A store whose index ignores an axis, or moves too slowly along it. It may be harmless."""
        first = self.items[0]
        name, slower = self.fresh("s"), self.pick(1, 2, 999)

        def run(env):
            return Run(first.run(env).start // slower, first.size, None)

        self.write(f"{name} = g.span({first.text}.start // {slower}, {first.size})")
        dims = [Dim(name, first.size, run, 200)]
        last = self.items[-1]
        x = self.pick(
            Expression("7.0", lambda env: Tile(7.0)),
            Expression(f"{last.text}.start + 0.5", lambda env: Tile(last.run(env).start + 0.5)),
        )
        self.drawn["items that may collide"] += 1
        self.store(*self.output([200]), dims, x, adds=self.chance(0.4))

    def through_scratch(self):
        """Stages that copy some outputs to scratch tensors of their names, and afterwards back."""
        before, after = [], []
        for name, extents in self.extents.items():
            if not self.chance(0.15):
                continue
            self.drawn["stages"] += 1
            place = [parameter.partition(":")[0] for parameter in self.parameters].index(name)
            self.parameters[place] = f"real_{self.parameters[place]}"
            shape = f"g.f32[{', '.join(extents)}]"
            if name not in self.transfers and self.chance(0.3):
                shape = f"g.f32[{', '.join(reversed(extents))}].T"
            before.append(f"    {name} = g.scratch({shape}, {name!r})")
            copies = (before, name, f"real_{name}"), (after, f"real_{name}", name)
            for lines, target, source in copies:
                axes = [f"g.blocks({extent}, {self.pick(4, 32)})" for extent in extents]
                lines.append(f"    for index in g.work({', '.join(axes)}):")
                lines.append(f"        {target}[index] = {source}[index]")
        return before, after

    def schedule(self):
        chosen = {"transfers": self.transfers}
        if self.is_open:
            return chosen
        if self.chance(0.25):
            chosen["cluster"] = tuple(self.pick(1, 2) for _ in self.items)
        if self.chance(0.25 if self.has_dot else 0.1):
            chosen |= {"split_k": 2, "split_tail": self.chance(0.5)}
        if not self.has_dot and self.chance(0.3):
            chosen["warpgroups"] = self.pick(1, 2)
        return chosen

    def draw(self):
        """Returns the source of `kernel`, and fills in the expected outputs."""
        sizes = [self.pick(1, 4, 16, 16, 32) for _ in range(self.pick(1, 2, 2))]
        if self.has_dot:
            sizes = [64, self.pick(16, 32, 64)]
        elif len(sizes) == 2 and self.chance(0.5):
            sizes = [max(sizes)] * 2
        if self.is_open:
            sizes = [32] * len(sizes)
        axes = [
            self.axis(
                "m", size, self.pick(1, size, size + 1, 2 * size - size // 3), is_open=self.is_open
            )
            for size in sizes
        ]
        self.items = [dim for dim, _, _ in axes]
        self.blocks = [*self.items]
        names, loops = (
            [dim.text for dim in self.items],
            [f"g.blocks({text})" for _, text, _ in axes],
        )
        if self.has_dot:
            self.product()
        for _ in range(self.pick(1, 2) - self.has_dot):
            self.declare()
        if not self.has_dot or self.chance(0.3):
            self.statements(2 - self.has_dot)
        self.stores()
        if self.chance(0.15):
            self.pick(self.atomic, lambda: self.counted_loop(lambda _: self.atomic()))()
        if sizes[1:] == sizes[:1] != [1] and self.chance(0.1):
            self.cross()
        if self.may_race:
            self.collide()
        for item, runs in enumerate(itertools.product(*(runs for _, _, runs in axes))):
            execute(self.steps, {"item": item, **dict(zip(names, runs, strict=True))})
        symbols = [f"{name} = g.Size({name!r}, dynamic={self.chance(0.5)})" for name in self.sizes]
        loops.append(f"schedule=g.Schedule(**{self.schedule()})")
        before, after = self.through_scratch()
        return "\n".join(
            [
                *symbols,
                "@g.kernel",
                f"def kernel({', '.join(self.parameters)}):",
                *before,
                f"    for {', '.join(names)} in g.work({', '.join(loops)}):",
                *self.lines,
                *after,
                "",
            ]
        )
