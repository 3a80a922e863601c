"""Exact problems, and ways to run them on either device."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import gemmc as g

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E8M0, BF16 = ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16
M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")
E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
slow_loads = pytest.mark.filterwarnings("ignore:.*is loaded the slow way")


def on_emulator(function, *arguments, **keywords):
    # With few SMs, small problems go round the persistent loops.
    with g.emulate(sms=8):
        return function(*arguments, **keywords)


def allocation(array):
    """All the bytes of the array that `array` is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return np.ctypeslib.as_array((ctypes.c_uint8 * array.nbytes).from_address(array.ctypes.data))


def on_gpu(function, *arguments, **keywords):
    """Copies whole allocations there and back, so that views keep their strides and neighbours."""
    import torch

    copies = {}

    def upload(value):
        if not isinstance(value, np.ndarray):
            return value
        dtype = getattr(torch, value.dtype.name)
        if not value.size:
            return torch.empty(value.shape, dtype=dtype, device="cuda")
        host = allocation(value)
        if host.ctypes.data not in copies:
            copies[host.ctypes.data] = host, torch.from_numpy(host).cuda()
        strides = [stride // value.itemsize for stride in value.strides]
        offset = (value.ctypes.data - host.ctypes.data) // value.itemsize
        return copies[host.ctypes.data][1].view(dtype).as_strided(value.shape, strides, offset)

    def download(value):
        if isinstance(value, tuple):
            return tuple(map(download, value))
        if not isinstance(value, torch.Tensor):
            return value
        name = str(value.dtype).removeprefix("torch.")
        return value.float().cpu().numpy().astype(getattr(ml_dtypes, name, name))

    result = function(*map(upload, arguments), **{k: upload(v) for k, v in keywords.items()})
    for host, copy in copies.values():
        host[:] = copy.cpu().numpy()
    return download(result)


def small_integers(rng, shape, dtype):
    return rng.integers(-2, 3, shape).astype(dtype)


def powers_of_two(rng, shape, dtype=np.float32):
    return np.exp2(rng.integers(-2, 3, shape)).astype(np.float32).astype(dtype)


def nibbles(packed):
    """The 4-bit codes of an array of bytes, the low one first."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def dequantised(values, scales, block, offset=(0, 0)):
    rows, columns = (
        (np.arange(size) + shift) // step
        for size, shift, step in zip(values.shape, offset, block, strict=True)
    )
    return values.astype(np.float64) * scales.astype(np.float64)[np.ix_(rows, columns)]


@dataclass
class Problem:
    """Operands whose product is exact in FP32, in any order of summation."""

    a: np.ndarray
    a_scale: np.ndarray
    b: np.ndarray
    b_scale: np.ndarray

    @classmethod
    def draw(cls, m, n, k, *, seed=0, dtypes=(E4M3, E4M3), scale_dtype=np.float32):
        rng = np.random.default_rng([seed, m, n, k])
        depth = g.cdiv(k, 128)
        return cls(
            small_integers(rng, (m, k), dtypes[0]),
            np.asfortranarray(powers_of_two(rng, (m, depth), scale_dtype)),
            small_integers(rng, (n, k), dtypes[1]),
            powers_of_two(rng, (g.cdiv(n, 128), depth), scale_dtype),
        )

    def __iter__(self):
        return iter((self.a, self.a_scale, self.b, self.b_scale))

    def product(self):
        x = dequantised(self.a, self.a_scale, (1, 128))
        return x @ dequantised(self.b, self.b_scale, (128, 128)).T


def embedded(array, *, before=0, after=0, step=1, order="C", garbage=np.nan):
    """A copy of a matrix inside a larger one of garbage, which pads each row (or column)."""
    if order == "F":
        return embedded(array.T, before=before, after=after, step=step, garbage=garbage).T
    rows, columns = array.shape
    whole = np.full((rows + 3, before + columns * step + after), garbage, np.float32)
    view = whole.astype(array.dtype)[:rows, before : before + columns * step : step]
    view[...] = array
    return view


def unwritten(shape, dtype=np.float32):
    return np.full(shape, np.nan if np.dtype(dtype).kind != "i" else -99).astype(dtype)


def assert_exact(result, expected):
    """`result` is `expected`, rounded once to the result's dtype."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape
    rounded = expected.astype(result.dtype).astype(np.float64)
    np.testing.assert_array_equal(result.astype(np.float64), rounded)


@contextmanager
def assert_only_writes(view):
    """Checks that the rest of the view's allocation stays as it was."""
    before, old = allocation(view).copy(), view.copy()
    yield
    new = view.copy()
    view[...] = old
    np.testing.assert_array_equal(allocation(view), before)
    view[...] = new


def operand(rng, shape, block, offset=(0, 0)):
    block = [size or 2**30 for size in block]
    values = small_integers(rng, shape, E4M3)
    counts = [g.cdiv(n + shift, size) for n, shift, size in zip(shape, offset, block, strict=True)]
    scales = powers_of_two(rng, counts)
    return values, scales, dequantised(values, scales, block, offset)


def matrices(*shapes, dtype=BF16):
    rng = np.random.default_rng(0)
    values = [small_integers(rng, shape, dtype) for shape in shapes]
    return values, [value.astype(np.float64) for value in values]


def skip_compiling(monkeypatch, sources):
    """Kernels are then only traced, into `sources`, and their launches do nothing."""

    class Unlaunched:
        def launch(self, call, num_sms):
            pass

    monkeypatch.setattr(g.compiler, "compile_for", lambda source, device: sources.append(source))
    monkeypatch.setattr(g.runtime, "load", lambda bundle: Unlaunched())
    monkeypatch.setattr(g.runtime, "written_by", lambda kernel, names: ())
