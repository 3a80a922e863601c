"""Seeded random products of unlike operands, run on the emulator and compared exactly with NumPy.

They draw 4-bit tensors on either side and along either axis, zero points, scales of every type and
block, INT8 and TF32, operands that are not contiguous along K, `interleave`, and ragged sizes.
campaign.py makes longer runs.
"""

import random
import warnings
from collections import Counter
from unittest import mock

import numpy as np
from dsl_support import E2M1_VALUES, nibbles, small_integers, unwritten

import gemmc as g
from gemmc.compiler import _tools
from gemmc.runtime import numpy_dtype

CODES = {"e2m1": E2M1_VALUES, "i4": (np.arange(16) ^ 8) - 8.0, "u4": np.arange(16.0)}
BYTES = ("e4m3", "e5m2", "i8", "u8")
# For each type that the tensor cores multiply in: one operand's dtype, and the other's choices.
PAIRS = {
    "i8": ("i8", ("i8", "i4", "u4")),
    "e4m3": ("e4m3", ("e4m3", "e5m2", "e2m1", *CODES)),
    "bf16": ("bf16", (*BYTES, *CODES, *CODES)),
    "f16": ("f16", (*BYTES, *CODES, *CODES)),
    "f32": ("f32", ("f32", "bf16", "f16", "e4m3", "e2m1")),
}


class Product:
    """`out = a @ b.T`. Every sum is a small multiple of 1/32, so any order gives the same bits."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.parameters, self.arguments, self.setup, self.drawn = [], [], [], Counter()
        self.common = self.pick(*PAIRS)
        dtypes = [self.common, self.pick(*PAIRS[self.common][1])]
        self.unit = 32 // numpy_dtype(self.common).itemsize
        self.step = self.pick(32, 64, 128, 128, 256, 512) // (2 if self.common == "f32" else 1)
        self.is_interleaved = self.common != "f32" and self.chance(0.35)
        self.k = self.pick(32, 160, 256, 544) + (0 if self.is_interleaved else self.pick(0, 0, 6))
        tiles = [self.pick(8, 16, 24, 32, 64, 128), self.pick(64, 64, 128)]
        rows = [self.pick(1, tile, tile + 6) for tile in tiles]
        if self.chance(0.3):
            dtypes, tiles, rows = dtypes[::-1], tiles[::-1], rows[::-1]
        self.is_scaled = False
        (x, a), (y, b) = map(self.operand, "ab", dtypes, rows, "mn")
        self.expected = a @ b.T
        total = "i32" if self.common == "i8" and not self.is_scaled else "f32"
        self.out = unwritten(self.expected.shape, numpy_dtype(total))
        self.argument("out", total, self.out)
        self.drawn.update([f"in {self.common}", *dtypes, *["interleave"] * self.is_interleaved])
        choices = {"warpgroups": (1, 2, 4), "in_flight": (1, 2), "unroll": (1, 2), "split_k": (2,)}
        schedule = {name: self.pick(*own) for name, own in choices.items() if self.chance(0.25)}
        sizes = ["g.auto" if self.chance(0.05) else size for size in (*tiles, self.step)]
        self.source = "\n    ".join(
            [
                f"@g.kernel(schedule=g.Schedule(**{schedule}))\n"
                f"def kernel({', '.join(self.parameters)}):",
                *self.setup,
                f"for m, n in g.work(g.blocks({rows[0]}, {sizes[0]}), g.blocks({rows[1]}, {sizes[1]})):",  # noqa: E501
                f"    acc = g.accumulator(m, n, dtype=g.{total})",
                f"    for k in g.steps({self.k}, {sizes[2]}):",
                f"        acc += g.dot({x}, {y}.T, tf32=True)",
                "    out[m, n] = acc",
            ]
        )

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def argument(self, name, dtype, array):
        self.parameters.append(f"{name}: g.{dtype}{list(array.shape)}")
        self.arguments.append(array)
        return name

    def stored(self, name, dtype, shape):
        """A view of that shape, and its values. Its rows are often aligned for TMA."""
        is_packed, (rows, columns) = dtype in CODES, shape
        width = g.cdiv(columns, 2) if is_packed else columns
        room = rows, g.cdiv(width, 16) * 16 if self.chance(0.85) else width
        if is_packed:
            array = self.rng.integers(0, 256, room, np.uint8)[:, :width]
            view = f"g.packed({self.argument(name, 'u8', array)}, g.{dtype})"
            return view, CODES[dtype][nibbles(array)]
        array = small_integers(self.rng, room, np.float32)
        array = (abs(array) if dtype == "u8" else array).astype(numpy_dtype(dtype))[:, :width]
        return self.argument(name, dtype, array), array.astype(float)

    def with_scales(self, name, dtype, view, values, is_transposed):
        scale = self.pick("f32", "bf16", "e8m0", "e8m0", "e4m3")
        is_folded = dtype in CODES and self.common == "bf16" and scale in ("e8m0", "e4m3")
        least = 16 if is_folded else 32 if self.is_interleaved else self.unit
        block = [self.pick(1, 1, 1, 64), max(self.pick(16, 32, 32, 64, 128), least)]
        block = block[::-1] if is_transposed else block
        shape = [g.cdiv(size, each) for size, each in zip(values.shape, block, strict=True)]

        def spread(each):
            wide = each.repeat(block[0], 0).repeat(block[1], 1)
            return wide[: values.shape[0], : values.shape[1]]

        zeros = None
        if dtype == "u4" and self.chance(0.7):
            zeros = self.pick(8, 3, "tensor")
            self.drawn["zero points"] += 1
            if zeros == "tensor":
                zeros, points = self.stored(f"{name}_zeros", "u4", shape)
            values = values - (zeros if isinstance(zeros, int) else spread(points))
        scales = np.exp2(self.rng.integers(-2, 2, shape))
        self.argument(f"{name}_scale", scale, scales.astype(numpy_dtype(scale)))
        self.is_scaled = True
        self.drawn[f"scales of {scale}"] += 1
        view = f"g.scaled({view}, {name}_scale, {tuple(block)}, zeros={zeros})"
        return view, values * spread(scales)

    def operand(self, name, dtype, rows, block):
        """The source of a tile of rows by K, and the whole matrix."""
        is_transposed = self.chance(0.25)
        view, values = self.stored(name, dtype, (self.k, rows) if is_transposed else (rows, self.k))
        if self.chance(0.6 if dtype in CODES else 0.3):
            view, values = self.with_scales(name, dtype, view, values, is_transposed)
        self.setup.append(f"{name} = {view}")
        self.drawn[f"{dtype} across K"] += is_transposed
        tile = f"{name}[k, {block}].T" if is_transposed else f"{name}[{block}, k]"
        tile = f"g.interleave({tile}, g.{self.common})" if self.is_interleaved else tile
        return tile, (values.T if is_transposed else values)[:rows]


def source_of(seed):
    return Product(seed).source


def check(seed):
    """Returns "right", or why the kernel was fairly refused. Raises for anything else."""
    product, names = Product(seed), {"g": g}
    # ptxas would take most of the time, and the emulator runs the PTX.
    with warnings.catch_warnings(), mock.patch.object(_tools, "find_ptxas", lambda: None):
        warnings.simplefilter("ignore")
        exec(compile(product.source, f"<seed {seed}>", "exec"), names)
        try:
            with g.emulate(sms=4, seed=seed):
                names["kernel"](*product.arguments)
        except g.CompileError as error:
            if error._refusal is None:
                raise
            return f"refused: {error._refusal.field or error._refusal.kind}"
    np.testing.assert_array_equal(product.out, product.expected)
    return "right"


def test_random_products_agree_with_numpy():
    outcomes = Counter(map(check, range(24)))
    assert outcomes["right"] >= 16, outcomes


def test_every_feature_is_drawn():
    drawn = sum((Product(seed).drawn for seed in range(200)), Counter())
    wanted = [*CODES, *(f"in {common}" for common in PAIRS), "interleave", "zero points"]
    wanted += [f"{dtype} across K" for dtype in ("e4m3", "i8", "f32", "e2m1")]
    wanted += [f"scales of {dtype}" for dtype in ("f32", "bf16", "e8m0", "e4m3")]
    assert not set(wanted) - set(drawn)
