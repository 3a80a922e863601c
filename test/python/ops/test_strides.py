"""Every op takes views that run backwards, and gives the same bits for them."""

import library_calls
import numpy as np
import pytest
from dsl_support import assert_exact, on_emulator, slow_loads

import gemmc as g

CALLS = library_calls.calls()
ROWS, COLUMNS = g.Size("ROWS", dynamic=True), g.Size("COLUMNS", dynamic=True)


def backwards(value):
    """The same elements, with every stride but the last negative. TMA would take the original."""
    if not isinstance(value, np.ndarray):
        return value
    # Each page of the indexer's cache must be contiguous.
    axes = (0,) if value.dtype == np.uint8 else tuple(range(max(value.ndim - 1, 1)))
    return np.flip(np.flip(value, axes).copy(), axes)


@slow_loads
@pytest.mark.parametrize("name", CALLS)
def test_reversed_inputs(name):
    call = CALLS[name]
    results = on_emulator(call.map(backwards))
    for result, expected in zip(results, on_emulator(call), strict=True):
        assert result.tobytes() == expected.tobytes()


@slow_loads
def test_a_kernel_reads_and_writes_backwards_for_any_size():
    @g.kernel
    def double(x: g.f32[ROWS, COLUMNS], out: g.f32[ROWS, COLUMNS]):
        for m, n in g.work(g.blocks(ROWS, 64), g.blocks(COLUMNS, 64)):
            out[m, n] = 2 * x[m, n]

    for shape in (70, 64), (3, 128):
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        out = np.zeros_like(x)
        on_emulator(double, x[::-1], out)
        assert_exact(out, 2 * x[::-1])
        on_emulator(double, x, out[::-1])
        assert_exact(out, 2 * x[::-1])
