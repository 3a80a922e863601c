"""Seeded random pipe programs, each with the result that it must give if it is accepted.

A program is a random walk over waits, MMAs, releases, loops and branches. The walk mostly keeps the
rules that are easy to keep, knows nothing of ptxas's, and now and then makes a mistake on purpose.
"""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

ROWS, DEPTH, TURNS = 64, 32, 4
SLOT = "!pipe.slot"


@dataclass
class Held:
    """The consumer's values. MMAs are oldest first, each with the slots that it borrows."""

    slots: list
    mmas: list = field(default_factory=list)
    tiles: list = field(default_factory=list)
    total: str = "%zero"

    def copy(self):
        return replace(
            self, slots=[[*s] for s in self.slots], mmas=[*self.mmas], tiles=[*self.tiles]
        )

    def shape(self):
        return [len(slots) for slots in self.slots], len(self.mmas)


class Role:
    """The text of one role, and for a producer the names that count its turns at each ring."""

    def __init__(self, rings):
        self.lines = []
        self.turns = ["%c0"] * rings


class Program:
    heading = 9
    """The lines of `text` that come before its operations."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.columns = rng.choice([16, 32, 64])
        self.ctas = rng.choice([1, 1, 2])
        self.depths = [rng.choice([2, 3, 4, 4]) for _ in range(rng.choice([1, 1, 2]))]
        self.lhs_transfer = rng.choice(["tma", "tma", "cp_async", "staged"])
        self.mistakes = rng.choice([0, 0, 0, 0, 0.03])
        self.names = 0
        self.consumer = Role(0)
        self.producers = [Role(len(self.depths)) for _ in range(1 + (self.lhs_transfer != "tma"))]
        # What the consumer computes, as functions of a dictionary of its values.
        self.steps = []
        self.held = Held([[] for _ in self.depths])

        leads = [rng.choice([0, 0, 1, 2]) for _ in self.depths]
        for ring, lead in enumerate(leads):
            for _ in range(lead):
                self.produce(ring)
        self.walk(rng.randint(4, 10), nesting=0)
        self.reach(([0] * len(self.depths), 0))
        for ring, lead in enumerate(leads):
            for _ in range(lead):
                self.wait(ring, produce=False)
                self.release(ring)
        # The walk kept within the rings' depths, so this may well deadlock.
        if rng.random() < 0.15:
            self.depths = [rng.choice([1, 2]) for _ in self.depths]

    def name(self):
        self.names += 1
        return f"%v{self.names}"

    def errs(self):
        return self.random.random() < self.mistakes

    def emit(self, text, result=None, compute=None):
        self.consumer.lines.append(f"{result} = {text}" if result else text)
        if compute:
            self.steps.append(lambda values: values.update({result: compute(values)}))

    def produce(self, ring):
        for number, role in enumerate(self.producers):
            slot, turn, k, after = (self.name() for _ in range(4))
            role.lines += [
                f"{slot} = pipe.acquire %ring{ring} producer {number}",
                f"{turn} = arith.remui {role.turns[ring]}, %c{TURNS} : i32",
                f"{k} = arith.muli {turn}, %c{DEPTH} : i32",
                f"{after} = arith.addi {role.turns[ring]}, %c1 : i32",
            ]
            role.turns[ring] = after
            if number == len(self.producers) - 1 and not self.errs():
                role.lines += [
                    f"{slot}x = pipe.field %ring{ring}[{slot}] 0 : !x",
                    f"pipe.copy {self.lhs_transfer} %a[%m, {k}] along [0, 1] to {slot}x : !a, !x",
                ]
            if number == 0:
                how, axis = ("multicast", "{axis = 0}") if self.ctas > 1 else ("tma", "")
                role.lines += [
                    f"{slot}w = pipe.field %ring{ring}[{slot}] 1 : !w",
                    f"pipe.copy {how} %b[%c0, {k}] along [0, 1] to {slot}w {axis} : !b, !w",
                ]
            role.lines.append(f"pipe.publish %ring{ring}[{slot}]")

    def wait(self, ring, produce=True):
        if produce and not self.errs():
            self.produce(ring)
        slot = self.name()
        self.emit(f"pipe.wait %ring{ring}", slot, lambda values: next(values[ring]))
        self.held.slots[ring].append(slot)

    def release(self, ring):
        slots = self.held.slots[ring]
        slot = slots.pop(-1 if self.errs() else 0)
        while not self.errs() and (
            users := [i for i, (_, loans) in enumerate(self.held.mmas) if slot in loans]
        ):
            newest_borrows = self.held.mmas[-1][1][-1:] == [slot]
            if newest_borrows or self.random.random() < 0.5:
                self.finish(users[0])
            else:
                self.retire()
        self.emit(f"pipe.release %ring{ring}[{slot}]")

    def retire(self):
        self.emit("pipe.mma.retire")
        mmas = self.held.mmas
        mmas[:] = [(mma, loans[-1:] if mma == mmas[-1][0] else []) for mma, loans in mmas]

    def start(self, chain=False):
        held, rng = self.held, self.random
        ring = rng.choice([r for r, slots in enumerate(held.slots) if slots] or [0])
        if not held.slots[ring]:
            self.wait(ring)
        slot, mma, acc, loans, kind = held.slots[ring][-1], self.name(), None, [], "!t"
        if chain:
            (acc, loans), kind = held.mmas.pop(rng.randrange(len(held.mmas))), "!f"
        elif rng.random() < 0.3:
            acc = rng.choice([held.total, *held.tiles])
            if rng.random() < 0.6:
                held.total = "%zero" if acc == held.total else held.total
                held.tiles = [tile for tile in held.tiles if tile != acc]
        self.emit(f"pipe.field %ring{ring}[{slot}] 0 : !x", f"{mma}x")
        self.emit(f"pipe.field %ring{ring}[{slot}] 1 : !w", f"{mma}w")
        operand, types = (f", {acc}", f", {kind}") if acc else ("", "")
        self.emit(
            f"pipe.mma.start {mma}x[0, 0], {mma}w[0, 0]{operand} depth {DEPTH} "
            f": !x, !w{types} -> !f",
            mma,
            lambda values: values[slot] + values[acc or "%zero"],
        )
        held.mmas.append((mma, [*loans, slot]))

    def finish(self, index):
        mma, _ = self.held.mmas[index] if self.errs() else self.held.mmas.pop(index)
        tile = self.name()
        pending = f" pending {self.random.randrange(3)}" if self.random.random() < 0.03 else ""
        self.emit(f"pipe.mma.await {mma}{pending} : !t", tile, lambda values: values[mma])
        self.held.tiles.append(tile)
        if self.random.random() < 0.7:
            self.promote()

    def promote(self):
        tile, old, total = self.held.tiles.pop(0), self.held.total, self.name()
        self.emit(f"arith.subf {old}, {tile} : !t", total, lambda v: v[old] - v[tile])
        self.held.total = total

    def walk(self, steps, nesting):
        rng = self.random
        for _ in range(steps):
            held, ring = self.held, rng.randrange(len(self.depths))
            action = rng.choice("wwsssscaaaprrtLLI" if nesting < 2 else "wwsssscaaaprrt")
            if action == "w" and (len(held.slots[ring]) < self.depths[ring] - 1 or self.errs()):
                self.wait(ring)
            elif action == "s" and len(held.mmas) < 2:
                self.start()
            elif action == "c" and held.mmas:
                self.start(chain=True)
            elif action == "a" and held.mmas:
                self.finish(rng.choice([0, 0, -1]))
            elif action == "p" and held.tiles:
                self.promote()
            elif action == "r" and held.slots[ring]:
                self.release(ring)
            elif action == "t" and held.mmas:
                self.retire()
            elif action == "L":
                self.loop(nesting + 1)
            elif action == "I":
                self.branch(nesting + 1)

    def reach(self, shape):
        """Ends with so many slots and MMAs, and every tile added to the total."""
        slots, mmas = shape
        while self.held.shape() != shape:
            for ring, wanted in enumerate(slots):
                while len(self.held.slots[ring]) > wanted:
                    self.release(ring)
                while len(self.held.slots[ring]) < wanted:
                    self.wait(ring)
            while len(self.held.mmas) > mmas:
                self.finish(0)
            if len(self.held.mmas) < mmas:
                if not any(slots):
                    # An MMA outlives its slot only behind a newer one.
                    self.start()
                    self.start()
                    self.finish(-1)
                    self.held.mmas = [(mma, []) for mma, _ in self.held.mmas]
                else:
                    self.start()
        while self.held.tiles:
            self.promote()

    def maybe_drain(self):
        if self.random.random() < 0.4:
            while self.held.mmas:
                self.finish(0)

    def carried(self):
        held = self.held
        mmas = [mma for mma, _ in held.mmas]
        if self.random.random() < 0.1:
            mmas.reverse()
        slots = [slot for ring in held.slots for slot in ring]
        return [*slots, *mmas, held.total], [SLOT] * len(slots) + ["!f"] * len(mmas) + ["!t"]

    def rename(self):
        """Gives all that is carried new names, with any MMA borrowing any slot."""
        held = self.held
        held.slots = [[self.name() for _ in ring] for ring in held.slots]
        slots = [slot for ring in held.slots for slot in ring]
        held.mmas = [(self.name(), slots) for _ in held.mmas]
        held.total = self.name()
        return [*slots, *(mma for mma, _ in held.mmas), held.total]

    @contextmanager
    def region(self):
        """Gives the steps of a region, and afterwards the names that it yields."""
        outer, self.steps, yielded = self.steps, [], []
        tiles, self.held.tiles = self.held.tiles, []
        yield self.steps, yielded
        names, types = self.carried()
        yielded += names
        self.emit(f"scf.yield {', '.join(names)} : {', '.join(types)}")
        for role in self.producers:
            role.lines.append(f"scf.yield {', '.join(role.turns)} : {self.counter_types()}")
        self.steps, self.held.tiles = outer, tiles

    def counter_types(self):
        return ", ".join(["i32"] * len(self.depths))

    def close(self, heads):
        """Ends a loop or branch in every role, and names its results where it began."""
        results = self.rename()
        for role, head in zip([self.consumer, *self.producers], heads, strict=True):
            role.turns = [self.name() for _ in role.turns]
            role.lines[head] = f"{', '.join(role.turns or results)} = {role.lines[head]}"
            role.lines.append("}")
        return results

    def loop(self, nesting):
        self.maybe_drain()
        bound, position = self.random.choice(["%p", "%q", "%p", "%c3"]), self.name()
        heads = [len(role.lines) for role in [self.consumer, *self.producers]]

        def head(bound, arguments, initial, types):
            pairs = ", ".join(f"{a} = {i}" for a, i in zip(arguments, initial, strict=True))
            return (
                f"scf.for {position} = %c0 to {bound} step %c1 iter_args({pairs}) "
                f"-> ({types}) : i32 {{"
            )

        initial, types = self.carried()
        shape, arguments = self.held.shape(), self.rename()
        self.emit(head(bound, arguments, initial, ", ".join(types)))
        for role in self.producers:
            turns, role.turns = role.turns, [self.name() for _ in role.turns]
            own = "%q" if self.errs() else bound
            role.lines.append(head(own, role.turns, turns, self.counter_types()))
        with self.region() as (body, yielded):
            self.walk(self.random.randint(2, 8), nesting)
            self.reach(shape)
        results = self.close(heads)

        def run(values):
            carried = [values[name] for name in initial]
            for _ in range(values[bound]):
                values.update(zip(arguments, carried, strict=True))
                for step in body:
                    step(values)
                carried = [values[name] for name in yielded]
            values.update(zip(results, carried, strict=True))

        self.steps.append(run)

    def branch(self, nesting):
        condition = self.random.choice(["%odd", "%less"])
        roles = [self.consumer, *self.producers]
        heads = [len(role.lines) for role in roles]
        before, turns = self.held.copy(), [[*role.turns] for role in roles]
        self.emit("")
        for role in self.producers:
            role.lines.append(f"scf.if {condition} -> ({self.counter_types()}) {{")
        with self.region() as taken:
            self.walk(self.random.randint(1, 5), nesting)
            self.maybe_drain()
            shape = self.held.shape()
            self.reach(shape)
        self.consumer.lines[heads[0]] = f"scf.if {condition} -> ({', '.join(self.carried()[1])}) {{"
        self.held = before
        for role, own in zip(roles, turns, strict=True):
            role.lines.append("} else {")
            role.turns = own
        with self.region() as skipped:
            self.walk(self.random.randint(0, 3), nesting)
            self.reach(shape)
        results = self.close(heads)

        def run(values):
            body, yielded = taken if values[condition] else skipped
            for step in body:
                step(values)
            values.update(zip(results, [values[name] for name in yielded], strict=True))

        self.steps.append(run)

    def expected(self, a, b, p, q):
        def products():
            while True:
                for k in range(0, TURNS * DEPTH, DEPTH):
                    yield a[:, k : k + DEPTH] @ b[:, k : k + DEPTH].T

        values = {ring: products() for ring in range(len(self.depths))}
        values |= {"%p": p, "%q": q, "%c3": 3, "%odd": p % 2, "%less": p < q}
        values["%zero"] = np.zeros((len(a), len(b)), np.float32)
        for step in self.steps:
            step(values)
        return values[self.held.total]

    def shapes(self):
        return (ROWS * self.ctas, TURNS * DEPTH), (self.columns, TURNS * DEPTH)

    def mlir(self):
        return self.text()

    def text(self):
        rows, columns = ROWS * self.ctas, self.columns
        multicast = "multicast" if self.ctas > 1 else ""
        lines = [
            f"!a = memref<{rows}x{TURNS * DEPTH}xbf16>",
            f"!b = memref<{columns}x{TURNS * DEPTH}xbf16>",
            f"!out = memref<{rows}x{columns}xf32>",
            f"!x = !pipe.buffer<{ROWS}x{DEPTH}xbf16, minor 1, swizzle 64>",
            f"!w = !pipe.buffer<{columns}x{DEPTH}xbf16, minor 1, swizzle 64>",
            f"!t = tensor<{ROWS}x{columns}xf32>",
            "!f = !tile.in_flight<!t>",
            "func.func @random(%a: !a, %b: !b, %out: !out, %p: i32, %q: i32) attributes {",
            f"tile.schedule = #tile.schedule<warpgroups = 1, cluster = [{self.ctas}], "
            "dependent_launch = false>} {",
            *(f"%c{n} = arith.constant {n} : i32" for n in (0, 1, 3, TURNS, DEPTH, ROWS)),
            "%rank = pipe.cluster_rank 0",
            f"%m = arith.muli %rank, %c{ROWS} : i32",
            "%odd = arith.trunci %p : i32 to i1",
            "%less = arith.cmpi slt, %p, %q : i32",
            "pipe.grid at_most %c1",
            *(
                f"%ring{ring} = pipe.ring [!x, !w] depth {depth} {multicast}"
                for ring, depth in enumerate(self.depths)
            ),
        ]
        for number, role in enumerate(self.producers):
            lines += [f"pipe.role producer {number} threads {32**number} {{", *role.lines, "}"]
        lines += [
            "pipe.role threads 128 {",
            "%zero = arith.constant dense<0.0> : !t",
            *self.consumer.lines,
            f"tile.store {self.held.total}, %out[%m, %c0] : !t, !out",
            "}",
            "return",
            "}",
        ]
        return "\n".join(lines) + "\n"
