"""Random kernels whose loops chain two dots, under random masks, turns and divisions into roles."""

from collections import Counter

import numpy as np
import pytest
from test_random_kernels import Program, check

SWITCHES = (
    *("reassociate", "skip_masks", "balance", "split_rings"),
    *("rotate", "ping_pong", "transpose_in_place"),
)


class Chain(Program):
    def plain_dot(self, x, y, acc):
        text = f"tile.dot {x}, {y}, {acc} : {x.type}, {y.type} -> RESULT"
        bound = acc.bound + (1 << 16)
        return self.emit(text, acc.shape, "f32", bound, lambda x, y, z: z + x @ y.T, x, y, acc)

    def masked(self, x, step):
        """Keeps what lies on one side of a diagonal, which moves with the step."""
        item = self.pick(*self.items)
        rows, columns = (
            self.binary("add", self.iota(dim, x.shape), self.splat(start, x.shape))
            for dim, start in enumerate(map(self.binary, ("mul", "mul"), (item, step), x.shape))
        )
        columns = self.binary("add", columns, self.pick(0, 0, 1, -1, -64))
        name, compare = self.pick(
            ("sle", np.less_equal), ("slt", np.less), ("sge", np.greater_equal), ("sgt", np.greater)
        )
        text = f"arith.cmpi {name}, {columns}, {rows} : {rows.type}"
        mask = self.emit(text, x.shape, "i1", 1, compare, columns, rows)
        sides = self.random.sample([x, self.constant(self.pick(0, -3), x.shape, "f32")], 2)
        text = f"arith.select {mask}, {sides[0]}, {sides[1]} : {mask.type}, RESULT"
        return self.emit(text, x.shape, "f32", x.bound, np.where, mask, *sides)

    def less_rows(self, x, rows):
        spread = self.rearrange("broadcast", rows, "", x.shape, lambda x: x)
        return self.binary("sub", x, spread)

    def weighed(self, x, positions):
        """Adds or subtracts a product of `x`, or its rows' sums: work for FMAs."""
        weights = self.load((1, x.shape[1]), "f32", tidy=True, positions=positions)
        spread = self.rearrange("broadcast", weights, "", x.shape, lambda x: x)
        is_relu = self.chance(0.5)
        product = self.binary("mul", self.binary("max", x, 0) if is_relu else x, spread)
        if self.chance(0.5):
            return self.binary(self.pick("add", "sub"), *self.random.sample([x, product], 2))
        rows, columns = x.shape
        sums = self.rearrange(
            "reduce", product, "sum dim 1", (rows, 1), lambda x: x.sum(1, keepdims=True), columns
        )
        return self.less_rows(x, sums)

    def key(self, shape, dtype, positions):
        """It may be widened from FP8, gathered, and scaled by the row: work for a converter."""
        if dtype.startswith("f8") or self.chance(0.6):
            return self.operand(shape, dtype, positions, 0)
        gathers = self.chance(0.4)
        codes = self.load(shape, "f8E4M3FN", tidy=True, positions=positions, gathers=gathers)
        scales = self.load((shape[0], 1), "f32", tidy=True, positions=positions, gathers=gathers)
        spread = self.rearrange("broadcast", scales, "", shape, lambda x: np.broadcast_to(x, shape))
        return self.convert(self.binary("mul", self.convert(codes, "f32"), spread), dtype)

    def value(self, shape, dtype, item, step):
        """It may be contiguous across K, so that at 8 bits a converter transposes it."""
        if self.chance(0.5):
            return self.operand(shape, dtype, (item, step), 0)
        rows = self.load(shape[::-1], dtype, tidy=True, positions=(step, item))
        return self.rearrange("transpose", rows, [1, 0], shape, np.transpose)

    def product(self, depth):
        (rows, width), keys = self.dot_shape, self.pick(32, 64, 64, 128)
        dtype = self.pick("bf16", "bf16", "f16", "f8E4M3FN")
        item = self.pick(*self.items)
        reads_twice = width % 32 == 0 and self.chance(0.5)
        k = width if reads_twice else self.pick(32, 64, 128)
        q = self.load((rows, k), dtype, tidy=True, positions=(item, self.constant(0)))

        def trip(step, carried):
            acc, top = carried
            zero = self.constant(0, (rows, keys), "f32")
            if reads_twice or self.chance(0.7):
                key = self.key((keys, k), dtype, (step, item))
                s = self.plain_dot(q, key, zero)
            else:
                s = self.dot(zero, step, 0)
            if self.chance(0.3):
                s = self.weighed(s, (item, step))
            for _ in range(self.pick(0, 1, 1, 2)):
                s = self.masked(s, step)
            if self.chance(0.6):
                most = self.rearrange(
                    "reduce", s, "max dim 1", top.shape, lambda x: x.max(1, keepdims=True)
                )
                new = self.binary("max", top, most)
                s = self.less_rows(s, new)
                acc, top = self.less_rows(acc, self.within(self.binary("sub", new, top), 8)), new
            if reads_twice:
                v = self.rearrange("transpose", key, [1, 0], (width, keys), np.transpose)
            else:
                v = self.value((width, keys), dtype, item, step)
            if self.chance(0.05):
                s = self.binary("add", s, self.dot(zero, step, 0))
            return [self.plain_dot(self.convert(s, dtype), v, acc), top]

        initial = [self.constant(0, shape, "f32") for shape in (self.dot_shape, (rows, 1))]
        end = self.loaded_length(item) if self.chance(0.3) else None
        return self.less_rows(*self.loop(initial, trip, 1 << 17, end))

    def draw_dot_shape(self):
        self.is_wide = self.chance(0.3)
        if self.is_wide:
            return 64, self.pick(64, 128, 192, 256)
        return self.pick(64, 128, 128, 128, 192), self.pick(16, 32, 64, 64, 96, 128)

    def schedule(self, axes):
        fields = [super().schedule(axes)] if self.chance(0.4) else []
        # Warpgroups that share out the columns of 64 rows become several consumers.
        if self.is_wide and "warpgroups" not in "".join(fields):
            fields.append(f"warpgroups = {self.pick(2, 2, 2, 4)}")
        fields += [
            f"{name} = {self.pick('true', 'false')}" for name in SWITCHES if self.chance(0.15)
        ]
        if self.chance(0.1):
            fields.append("split_consumers = false")
        if self.chance(0.4):
            fields.append(f"converter_warps = {self.pick(0, 1, 2, 4)}")
        return ", ".join(filter(None, fields))


def source_of(seed):
    return Chain(seed).draw()


def check_chain(seed):
    """Where there is a ptxas, it must neither serialize a wgmma nor add a wait."""
    return check(seed, Chain, cubin=True)


def test_random_chains_agree_with_numpy():
    outcomes = Counter(map(check_chain, [*range(8), 148]))
    assert outcomes["right"] >= 5, outcomes


@pytest.mark.parametrize(
    "seed", [5003, 5455], ids=["a converter unpacks across rows", "sorted items overlap epilogues"]
)
def test_rare_combinations_compile_and_are_right(seed):
    assert check_chain(seed) == "right"
