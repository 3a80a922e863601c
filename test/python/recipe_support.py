"""References for quantised results, and a way to run ops that return a pair on either device."""

import ml_dtypes
import numpy as np
from dsl_support import E4M3, assert_exact, on_gpu

import gemmc as g


def reference_quantize(x, block=(1, 128), dtype=E4M3, power_of_two=False):
    x = x.astype(np.float32)
    (m, k), rows = x.shape[-2:], block[0]
    columns = block[1] or k
    top = np.maximum.reduceat(abs(x), range(0, m, rows), axis=-2)
    top = np.maximum.reduceat(top, range(0, k, columns), axis=-1)
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    scales = np.maximum(top / largest, np.float32(2.0**-126))
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    spread = (1 / scales).repeat(rows, -2).repeat(columns, -1)[..., :m, :k]
    return np.clip(x * spread, -largest, largest).astype(dtype), scales


def pair_from(device, function, *arguments, **keywords):
    """What `function` returns, as two NumPy arrays. `out` may be a pair of arrays."""
    if device is not on_gpu:
        return device(function, *arguments, **keywords)

    def call(values, scales, *arguments, **keywords):
        out = {} if values is None else {"out": (values, scales)}
        pair = function(*arguments, **keywords, **out)
        names = [str(tensor.dtype).removeprefix("torch.") for tensor in pair]
        return [
            tensor.float().cpu().numpy().astype(getattr(ml_dtypes, name, name))
            for tensor, name in zip(pair, names, strict=True)
        ]

    return on_gpu(call, *keywords.pop("out", (None, None)), *arguments, **keywords)


def assert_same_pair(result, expected):
    for actual, wanted in zip(result, expected, strict=True):
        assert_exact(actual, wanted.astype(np.float64))


def aligned_columns(scales):
    """A column-major copy whose columns start at multiples of 16 bytes."""
    *batch, rows, columns = scales.shape
    whole = np.ones((*batch, columns, g.cdiv(rows, 16) * 16), scales.dtype)
    view = whole.swapaxes(-1, -2)[..., :rows, :]
    view[...] = scales
    return view
