"""The emulator runs what nvcc makes of two kernels that are known to work on an H100."""

import re

import numpy as np
import pytest
from emulator_support import Map, compile_cuda, launch, launch_prefill, scaled_problem


@pytest.fixture(scope="module")
def prefill():
    return compile_cuda("prefill.cu")


@pytest.fixture(scope="module")
def decode():
    return compile_cuda("decode.cu")


@pytest.mark.parametrize(
    ("m", "n", "k", "sms"),
    [(512, 512, 1024, 132), (133, 576, 128, 2), (640, 328, 768, 4), (1, 8, 256, 8)],
)
def test_prefill_is_exact(prefill, m, n, k, sms):
    tensors, expected = scaled_problem(m, n, k)
    launch_prefill(prefill, tensors, sms=sms, seed=m)
    np.testing.assert_array_equal(tensors["out"].astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("m", "tokens", "n", "k", "split", "early"),
    [(1, 8, 192, 1024, 1, 0), (13, 16, 200, 2048, 2, 1), (32, 32, 128, 2304, 8, 1)],
)
def test_decode_is_exact(decode, m, tokens, n, k, split, early):
    tensors, expected = scaled_problem(m, n, k)
    stages = 3
    slot = 8192 + tokens * 128 + max(128, tokens * 4) + 16
    maps = [Map("a", (tokens, 128), 128), Map("b", (64, 128), 128), Map("a_scale", (1, tokens))]
    launch(
        decode,
        tensors | {"a_scale": tensors["a_scale"].T},
        [*maps, "b_scale", "out", m, n, k // 128, split, stages, early],
        entry=re.search(rf"\.entry (\w+decodeILi{tokens}E\w+)", decode)[1],
        grid=-(-n // 64) * split,
        cluster=split,
        threads=160,
        shared_memory=stages * slot + (split - 1) * 256 * tokens + 8,
        dependent_launch=True,
        constant=("b", "b_scale") if early else (),
        seed=m,
    )
    np.testing.assert_array_equal(tensors["out"].astype(np.float32), expected.astype(np.float32))
