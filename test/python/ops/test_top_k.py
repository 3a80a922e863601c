"""`top_k`, against a stable sort."""

import numpy as np
import pytest
from dsl_support import (
    BF16,
    E4M3,
    assert_only_writes,
    embedded,
    on_emulator,
    powers_of_two,
    small_integers,
)

import gemmc as g
from gemmc.ops import _top_k, indexer_top_k, top_k
from gemmc.ops._indexer import _selecting


def expected(x, k, starts=None, ends=None):
    result = np.full((len(x), k), -1, np.int32)
    for t, row in enumerate(x.astype(np.float64)):
        start = 0 if starts is None else max(starts[t], 0)
        row = row[start : None if ends is None else max(ends[t], 0)]
        best = np.lexsort((-np.nan_to_num(row, nan=0, posinf=1e300), ~np.isnan(row)))[:k]
        result[t, : len(best)] = start + np.sort(best)
    return result


def rows(columns, dtype=np.float32):
    """Distinct values, many ties, one value, neighbouring floats, and special values."""
    rng = np.random.default_rng(columns)
    x = rng.standard_normal((5, columns)).astype(np.float32)
    x[1], x[2] = x[1].round(), -3.0
    x[3] = (0x3F800000 + rng.integers(-9, 9, columns, dtype=np.int32)).view(np.float32)
    x[4] = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -np.inf, 0.0, -0.0, 1e-42], columns)
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("columns", "k", "dtype"),
    [(1, 1, np.float32), (300, 200, BF16), (700, 500, np.float16), (3001, 2048, np.float32)],
)
def test_short_rows(device, columns, k, dtype):
    x = rows(columns, dtype)
    np.testing.assert_array_equal(device(top_k, x, k), expected(x, k))


def test_long_rows_with_ranges(device):
    x = rows(33000)
    starts, ends = np.int32([0, 7, -5, 16000, 1]), np.int32([33000, 16400, 2**31 - 1, 16900, 32990])
    out = embedded(np.zeros((5, 2048), np.int32), before=3, after=2, garbage=77)
    with assert_only_writes(out):
        device(top_k, x, 2048, starts=starts, ends=ends, out=out)
    np.testing.assert_array_equal(out, expected(x, 2048, starts, ends))


def test_three_levels_and_empty_ranges(device, monkeypatch):
    monkeypatch.setattr(_top_k, "_WIDEST", 512)
    assert len(_top_k._widths(4000, 100)) == 3
    x, ends = rows(4000), np.int32([4000, 3999, 0, -4, 2600])
    np.testing.assert_array_equal(device(top_k, x, 100, ends=ends), expected(x, 100, ends=ends))


@pytest.mark.parametrize(("dtype", "widths"), [(g.f32, (16384, 16384, 4096)), (g.bf16, (16384,))])
def test_the_widest_chunks_fit_in_registers(dtype, widths):
    """Only ptxas knows, and the emulator does not ask it."""
    tensors = dtype[8, 10**6], g.i32[8], g.i32[8], g.i32[8, 2048]
    assert _top_k.kernels.top_k.compile(*tensors, WIDTHS=widths).cubin


@pytest.mark.parametrize("tokens", [0, 37])
def test_the_indexer_selects_band_by_band(device, monkeypatch, tokens):
    monkeypatch.setattr(_selecting, "_MOST_LOGIT_BYTES", 1)
    rng = np.random.default_rng(0)
    q, k = small_integers(rng, (tokens, 4, 32), E4M3), small_integers(rng, (133, 32), E4M3)
    scales, weights = powers_of_two(rng, 133), powers_of_two(rng, (tokens, 4))
    starts, ends = (rng.integers(*span, tokens, dtype=np.int32) for span in [(-3, 40), (30, 140)])
    logits = np.einsum("thj,th->tj", np.maximum(q.astype(float) @ k.astype(float).T, 0), weights)
    best = device(indexer_top_k, q, k, scales, weights, starts, ends, 20)
    np.testing.assert_array_equal(best, expected(logits * scales, 20, starts, ends))
    with pytest.raises(g.ArgumentError, match=f"`ends` must be a tensor of {tokens} rows"):
        device(indexer_top_k, q, k, scales, weights, starts, np.zeros(99, np.int32), 20)


@pytest.mark.parametrize("shape", [(0, 9), (2, 0), (2, 3)])
def test_too_few(shape):
    x = np.ones(shape, np.float32)
    np.testing.assert_array_equal(on_emulator(top_k, x, 5), expected(x, 5))


@pytest.mark.parametrize(
    ("x", "k", "keywords", "message"),
    [
        (rows(9), 0, {}, "`k` must be an integer from 1 to 2048"),
        (rows(9), 2049, {}, "`k` must be an integer from 1 to 2048"),
        (rows(9)[0], 2, {}, r"`x` must be a tensor of shape \[T, S\]"),
        ([1.0], 2, {}, "`x` must be a tensor"),
        (np.ones((2, 9), np.int32), 2, {}, "`x` must have dtype"),
        (rows(9), 2, {"ends": np.ones(4, np.int32)}, "`ends` must have shape"),
        (rows(9), 2, {"out": np.ones((5, 3), np.int32)}, r"`out` must have shape \[5, 2\]"),
    ],
)
def test_refusals(x, k, keywords, message):
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(top_k, x, k, **keywords)
