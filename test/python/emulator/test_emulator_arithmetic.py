"""Instructions on registers, against NumPy, ml_dtypes and Python's integers."""

import math
from fractions import Fraction

import numpy as np
import pytest
from emulator_support import BF16, E4M3, E5M2, run

M32 = 2**32 - 1
EDGES = [0, 1, 2, 5, 31, 32, 33, 64, 0x1234, 0x8F7A_C3E1, 2**31 - 1, 2**31, M32 - 6, M32]
SPECIALS = [0.0, -0.0, 1.0, -2.5, 0.5, 448, 464, 1e-40, 3e38, 57344, 65520, np.inf, -np.inf, np.nan]


def evaluate(body, *operands):
    """Runs `body` on each set of 32-bit operands in %r1, %r2 and %r3, and returns %r0."""
    count = len(operands[0])
    data = np.zeros((-(-count // 32) * 32, 4), np.int32)
    for column, operand in enumerate(operands):
        data[:count, column] = operand.view(np.int32)
    out = np.zeros(len(data), np.int32)
    body = f"""mad.lo.u32 %r9, %c, 32, %t; mad.wide.u32 %d7, %r9, 16, %data;
    ld.global.v2.b32 {{%r1, %r2}}, [%d7]; ld.global.b32 %r3, [%d7+8];
    {body}
    mad.wide.u32 %d7, %r9, 4, %out; st.global.b32 [%d7], %r0;"""
    run(body, {"data": data, "out": out}, grid=len(data) // 32, shared_memory=128)
    return out[:count].view(np.uint32)


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return int(Fraction(a, b)) if b else -1


def permute(a, b, selector):
    source = (a | b << 32).to_bytes(8, "little")
    nibbles = [selector >> shift & 15 for shift in (0, 4, 8, 12)]
    chosen = [255 * (source[n - 8] >> 7) if n & 8 else source[n] for n in nibbles]
    return int.from_bytes(bytes(chosen), "little")


def signed_field(a, position, length):
    position, length = position & 255, length & 255
    return signed(signed(a) >> position, length) if length else 0


def insert(a, b, position):
    mask = 0x1FF << (position & 255)
    return b & ~mask | a << (position & 255) & mask


HIGH = "mov.b64 {_, %r0}, %d0;"
INTEGER = {
    "sub.s32 %r0, %r1, %r2;": lambda a, b, c: a - b,
    "mad.lo.s32 %r0, %r1, %r2, %r3;": lambda a, b, c: a * b + c,
    "mul.hi.u32 %r0, %r1, %r2;": lambda a, b, c: a * b >> 32,
    "mul.hi.s32 %r0, %r1, %r2;": lambda a, b, c: signed(a) * signed(b) >> 32,
    f"mul.wide.s32 %d0, %r1, %r2; {HIGH}": lambda a, b, c: signed(a) * signed(b) >> 32,
    f"mov.b64 %d1, {{%r1, %r2}}; mul.hi.u64 %d0, %d1, %d1; {HIGH}": (
        lambda a, b, c: (a | b << 32) ** 2 >> 96
    ),
    "div.s32 %r0, %r1, %r2;": lambda a, b, c: quotient(signed(a), signed(b)),
    "rem.s32 %r0, %r1, %r2;": lambda a, b, c: a - quotient(signed(a), signed(b)) * b,
    "rem.u32 %r0, %r1, %r2;": lambda a, b, c: a % b if b else a,
    "abs.s32 %r0, %r1;": lambda a, b, c: abs(signed(a)),
    "min.u32 %r0, %r1, %r2;": lambda a, b, c: min(a, b),
    "max.s32 %r0, %r1, %r2;": lambda a, b, c: max(signed(a), signed(b)),
    "min.relu.s32 %r0, %r1, %r2;": lambda a, b, c: max(0, min(signed(a), signed(b))),
    "shl.b32 %r0, %r1, %r2;": lambda a, b, c: a << min(b, 32),
    "shr.s32 %r0, %r1, %r2;": lambda a, b, c: signed(a) >> b,
    "not.b32 %r4, %r1; shr.u32 %r0, %r4, %r2;": lambda a, b, c: (M32 - a) >> b,
    "shf.l.wrap.b32 %r0, %r1, %r2, %r3;": lambda a, b, c: (a | b << 32) << c % 32 >> 32,
    "shf.r.clamp.b32 %r0, %r1, %r2, %r3;": lambda a, b, c: (a | b << 32) >> min(c, 32),
    "lop3.b32 %r0, %r1, %r2, %r3, 0xea;": lambda a, b, c: a & b | c,
    "prmt.b32 %r0, %r1, %r2, %r3;": permute,
    "bfe.u32 %r0, %r1, %r2, %r3;": lambda a, b, c: (a >> (b & 255)) % 2 ** (c & 255),
    "bfe.s32 %r0, %r1, %r2, %r3;": signed_field,
    "bfi.b32 %r0, %r1, %r2, %r3, 9;": insert,
    "bmsk.clamp.b32 %r0, %r1, %r2;": lambda a, b, c: 2 ** min(b, 32) - 1 << min(a, 32),
    "szext.wrap.s32 %r0, %r1, %r2;": lambda a, b, c: signed_field(a, 0, b % 32),
    "add.s16x2 %r0, %r1, %r2;": lambda a, b, c: (a + b) % 2**16 | (a >> 16) + (b >> 16) << 16,
    "max.u16x2 %r0, %r1, %r2;": lambda a, b, c: max(a % 2**16, b % 2**16) | max(a, b) >> 16 << 16,
    "popc.b32 %r0, %r1;": lambda a, b, c: a.bit_count(),
    "clz.b32 %r0, %r1;": lambda a, b, c: 32 - a.bit_length(),
    "bfind.u32 %r0, %r1;": lambda a, b, c: a.bit_length() - 1,
    "brev.b32 %r0, %r1;": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "cvt.s32.s8 %r0, %r1;": lambda a, b, c: signed(a, 8),
    "cvt.sat.u8.s32 %r0, %r1;": lambda a, b, c: min(max(signed(a), 0), 255),
    """setp.lt.u32 %p0, %r1, %r2; setp.ge.and.s32 %p1|%p2, %r2, %r3, !%p0;
    selp.b32 %r0, 3, 4, %p2;""": (lambda a, b, c: 3 if signed(b) < signed(c) and a >= b else 4),
    ".local .b32 spill[2]; st.local.b32 [spill+4], %r1; ld.local.s16 %r0, [spill+6];": (
        lambda a, b, c: signed(a) >> 16
    ),
}


@pytest.mark.parametrize("body", INTEGER)
def test_integer_instructions(body):
    operands = [axis.ravel() for axis in np.meshgrid(*[np.array(EDGES, np.uint32)] * 3)]
    expected = [INTEGER[body](*map(int, values)) & M32 for values in zip(*operands, strict=True)]
    assert evaluate(body, *operands).tolist() == expected


def floats(seed):
    """Special values, values of every exponent, and ties of the narrow formats."""
    random = np.random.default_rng(seed)
    anything = random.integers(0, 2**32, 400, np.uint32).view(np.float32)
    short = random.integers(-4096, 4096, 1200) * 2.0 ** random.integers(-28, 6, 1200)
    specials = np.repeat(SPECIALS, len(SPECIALS)) if seed % 2 else np.tile(SPECIALS, len(SPECIALS))
    return np.concatenate([specials.astype(np.float32), anything, short.astype(np.float32)])


def assert_same(bits, expected):
    actual = bits.view(expected.dtype).astype(np.float64)
    expected = expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(
    ("name", "dtype", "limit"),
    [
        ("f16", np.float16, np.inf),
        ("bf16", BF16, np.inf),
        ("e4m3", E4M3, 448),
        ("e5m2", E5M2, 57344),
    ],
)
def test_packing_conversions_round_to_nearest_even(name, dtype, limit):
    low, high = floats(0), floats(1)
    expected = np.stack([low, high], 1).clip(-limit, limit).astype(dtype).ravel()
    if limit == np.inf:
        assert_same(evaluate(f"cvt.rn.{name}x2.f32 %r0, %r2, %r1;", low, high), expected)
    else:
        body = f"cvt.rn.satfinite.{name}x2.f32 %h0, %r2, %r1; cvt.rn.f16x2.{name}x2 %r0, %h0;"
        assert_same(evaluate(body, low, high), expected.astype(np.float32).astype(np.float16))


def round_exactly(value, mode):
    """A fraction rounded to f32."""
    unit = Fraction(2) ** max(math.frexp(value)[1] - 24, -149)
    rounder = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    return float(rounder(value / unit) * unit)


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
def test_rounding_modes(mode):
    random = np.random.default_rng(0)
    x, y, z = (random.normal(size=(3, 256)) * 2.0 ** random.integers(-50, 50, (3, 256))).astype("f")
    exact = [[Fraction(float(v)) for v in values] for values in zip(x, y, z, strict=True)]
    for instruction, compute in {
        "fma.{}.f32 %r0, %r1, %r2, %r3;": lambda a, b, c: a * b + c,
        "add.{}.f32 %r0, %r1, %r2;": lambda a, b, c: a + b,
        "div.{}.f32 %r0, %r1, %r2;": lambda a, b, c: a / b,
    }.items():
        expected = np.float32([round_exactly(compute(*values), mode) for values in exact])
        assert_same(evaluate(instruction.format(mode), x, y, z), expected)

    wholes = x.view(np.int32)
    expected = np.float32([round_exactly(Fraction(int(v)), mode) for v in wholes])
    assert_same(evaluate(f"cvt.{mode}.f32.s32 %r0, %r1;", wholes), expected)
    rounder = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}[mode]
    expected = np.nan_to_num(rounder(floats(0).astype(np.float64))).clip(-(2**31), 2**31 - 1)
    actual = evaluate(f"cvt.{mode}i.s32.f32 %r0, %r1;", floats(0)).view(np.int32)
    np.testing.assert_array_equal(actual, expected)


def flushed(x):
    return np.where(abs(x) < 2.0**-126, x * 0, x)


FLOATING = {
    "sub.f32 %r0, %r1, %r2;": np.subtract,
    "mul.ftz.f32 %r0, %r1, %r2;": lambda x, y: flushed((flushed(x) * flushed(y)).astype("f")),
    "add.sat.f32 %r0, %r1, %r2;": lambda x, y: np.nan_to_num(x + y).clip(0, 1),
    "max.f32 %r0, %r1, %r2;": np.fmax,
    "min.NaN.f32 %r0, %r1, %r2;": np.minimum,
    "copysign.f32 %r0, %r2, %r1;": np.copysign,
    "ex2.approx.f32 %r0, %r1;": lambda x, y: np.exp2(x),
    "lg2.approx.f32 %r0, %r1;": lambda x, y: np.log2(x),
    "tanh.approx.f32 %r0, %r1;": lambda x, y: np.tanh(x),
    "rsqrt.approx.f32 %r0, %r1;": lambda x, y: 1 / np.sqrt(x),
    "rcp.rn.f32 %r0, %r1;": lambda x, y: 1 / x,
    "testp.infinite.f32 %p0, %r1; selp.f32 %r0, 1.0, 0.0, %p0;": lambda x, y: np.isinf(x),
    "setp.ltu.f32 %p0, %r1, %r2; selp.f32 %r0, 1.0, 0.0, %p0;": lambda x, y: ~(x >= y),
    "setp.ne.f32 %p0, %r1, %r2; selp.f32 %r0, 1.0, 0.0, %p0;": lambda x, y: (x < y) | (x > y),
}


@pytest.mark.parametrize("body", FLOATING)
def test_f32_instructions(body):
    x, y = floats(0), floats(1)
    expected = FLOATING[body](x.astype(np.float64), y.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(evaluate(body, x, y).view(np.float32), expected)


@pytest.mark.parametrize(("name", "dtype"), [("f16x2", np.float16), ("bf16x2", BF16)])
def test_packed_halves_are_computed_apart(name, dtype):
    x, y = floats(0).astype(dtype), floats(1).astype(dtype)
    pairs = x.view(np.uint32), y.view(np.uint32)
    assert_same(evaluate(f"add.rn.{name} %r0, %r1, %r2;", *pairs), x + y)
    assert_same(evaluate(f"mul.rn.{name} %r0, %r1, %r2;", *pairs), x * y)


LANE = np.arange(32, dtype=np.uint32)
VALUES = LANE * 7 % 32 + 100
ACROSS_LANES = {
    "shfl.sync.bfly.b32 %r0, %r1, 5, 31, -1;": VALUES[LANE ^ 5],
    "shfl.sync.up.b32 %r0, %r1, 3, 0, -1;": VALUES[np.where(LANE < 3, LANE, LANE - 3)],
    "shfl.sync.down.b32 %r0, %r1, 3, 0x181f, -1;": VALUES[np.where(LANE % 8 > 4, LANE, LANE + 3)],
    "shfl.sync.idx.b32 %r0, %r1, 2, 0x1c1f, -1;": VALUES[LANE // 4 * 4 + 2],
    "vote.sync.ballot.b32 %r0, !%first, -1;": M32 - 1,
    "vote.sync.any.pred %p0, %first, -1; selp.b32 %r0, 1, 0, %p0;": 1,
    "vote.sync.all.pred %p0, %first, -1; selp.b32 %r0, 1, 0, %p0;": 0,
    "redux.sync.add.u32 %r0, %r1, -1;": VALUES.sum(),
    "shr.u32 %r2, %t, 1; match.any.sync.b32 %r0, %r2, -1;": 3 << LANE // 2 * 2,
    "st.shared.u32 [%s], 5; atom.shared.add.u32 %r0, [%s], 2;": 5 + 2 * LANE,
    "st.shared.u32 [%s], 0; atom.shared.cas.b32 %r0, [%s], 0, %r1;": np.where(LANE, VALUES[0], 0),
    """and.b32 %r2, %t, 1; table: .branchtargets even, odd; brx.idx %r2, table;
    even: mov.u32 %r0, 3; bra met; odd: mov.u32 %r0, 8;
    met: activemask.b32 %r2; and.b32 %r0, %r0, %r2;""": 3 + LANE % 2 * 5,
    # Lanes leave the loop one by one, through a block that lies after the place where they meet.
    """mov.u32 %r2, 0;
    loop: setp.eq.u32 %p0, %r2, %t; @%p0 bra cold; add.u32 %r2, %r2, 1; bra loop;
    met: activemask.b32 %r0; bra done; cold: bra met; done:""": M32,
}


@pytest.mark.parametrize("body", ACROSS_LANES)
def test_instructions_across_lanes(body):
    np.testing.assert_array_equal(evaluate(body, VALUES), ACROSS_LANES[body])
