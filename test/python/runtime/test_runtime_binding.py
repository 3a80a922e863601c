"""What `bind` reads from each kind of value, and what reaches the key."""

import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from runtime_support import Exported, GpuArray, aligned, kernel, scale_plan

from gemmc import runtime
from gemmc._errors import ArgumentError
from gemmc._native import bind_matrices, retype
from gemmc.runtime import HOST, _arrays, bind
from gemmc.runtime._emulate import emulate


@pytest.fixture(params=["exchange", "attributes"])
def torch_tensor(request, monkeypatch):
    """Makes tensors that are read through PyTorch's C entry point, or as older versions need."""
    torch = pytest.importorskip("torch")
    if request.param == "attributes":
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    # The way to read a type is chosen once, so each test needs a new one.
    subclass = type("Fresh", (torch.Tensor,), {})
    return lambda tensor: tensor.as_subclass(subclass)


@pytest.mark.parametrize("name", _arrays.LIBRARY_NAMES)
def test_numpy_views(name):
    view = np.zeros((6, 10), runtime.numpy_dtype(name))[1:, 2::2].T
    assert bind(view).arguments == (("tensor", name, (4, 5), (2, 10), view.ctypes.data, HOST),)


def test_memory_may_be_read_as_another_call_reads_its_own():
    words, others = np.zeros((2, 4), "i"), np.zeros((2, 16), "u1")
    (read,) = retype(bind(None, words), bind(others)).arguments
    assert read == ("tensor", "u8", (2, 16), (16, 1), words.ctypes.data, HOST)
    with pytest.raises(ValueError, match="one tensor for each argument"):
        retype(bind(words, words), bind(others, None))


def test_leading_dimensions_merge_only_where_one_stride_reaches_every_row():
    whole = np.zeros((2, 3, 4, 10), "f")
    views = whole[..., ::2], whole[:, :, -1], whole[:1, :1, :1], whole[:, :2], whole[0, 0, 0]
    assert [(each.shape, each.strides) for each in bind_matrices(*views).arguments] == [
        ((24, 5), (10, 2)),
        ((6, 10), (40, 1)),
        ((1, 10), (10, 1)),
        ((2, 2, 4, 10), (120, 40, 10, 1)),
        ((10,), (1,)),
    ]


@pytest.mark.parametrize("name", _arrays.LIBRARY_NAMES)
def test_torch_views(torch_tensor, name):
    import torch

    view = torch_tensor(torch.empty(6, 10, dtype=runtime.torch_dtype(name))[1:, 2::2].T)
    assert bind(view).arguments == (("tensor", name, (4, 5), (2, 10), view.data_ptr(), HOST),)
    assert runtime.dtype_name(view.dtype) == name


def test_torch_tensors_without_plain_memory_are_refused(torch_tensor):
    import torch

    negated = torch.ones(4, dtype=torch.complex64).conj().imag
    for tensor in (
        torch_tensor(torch.empty(4, device="meta")),
        torch_tensor(negated),
        torch.eye(2).to_sparse(),
    ):
        with pytest.raises(
            ArgumentError, match="`x` must be a tensor or a number, but is a <class"
        ):
            runtime.device_of(bind(tensor), ["x"])


def test_torch_parameters_run(torch_tensor):
    import torch

    x = torch.nn.Parameter(torch.arange(70.0))
    y = runtime.empty(x, (70,), "f32")
    with emulate():
        kernel(scale_plan()).launch(bind(x, 2, torch_tensor(y)))
    assert type(y) is torch.Tensor
    assert torch.equal(y, 2 * x)
    assert runtime.empty(x, (3, 5), "bf16", (1, 4)).stride() == (1, 4)


def test_dlpack():
    view = np.zeros((6, 10), np.float16)[1:, 2::2]
    assert bind(Exported(view)).key == bind(view).key
    assert bind(GpuArray((2, 3, 4), address=48, device=1)).arguments == (
        ("tensor", "f32", (2, 3, 4), (12, 4, 1), 48, 1),
    )


def test_numbers_and_none():
    described = bind(1, np.int64(1), True, 1.0, np.float32(1), None).arguments
    assert [a.kind for a in described] == ["int", "int", "int", "float", "float", "none"]


def test_the_key_tells_apart_whatever_a_kernel_depends_on():
    base = aligned(8, 8)
    calls = [
        (base,),
        (base.T,),
        (base[:4],),
        (base[:, :4],),
        (base[:, 1:5],),
        (base.view(np.int32),),
        (base.reshape(8, 8, 1),),
        (GpuArray((8, 8)),),
        (GpuArray((8, 8), device=1),),
        (base, None),
        (None, base),
        (base, 1),
        (base, 1.0),
    ]
    assert len({bind(*call).key for call in calls}) == len(calls)


def test_the_key_ignores_addresses_and_scalar_values():
    assert bind(aligned(8, 8), 1, 2.0).key == bind(aligned(9, 8)[1:], -5, 0.5).key


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ([1.0], "is a <class 'list'>"),
        (2**70, "too (big|large)"),
        (np.zeros(4, "f4,i1")["f0"], r"strides \(5,\) are not whole elements"),
        (GpuArray((4,), device_type=10), "neither the CPU nor a CUDA device"),
    ],
)
def test_unreadable_values_are_refused_by_name(value, reason):
    call = bind(aligned(4), value)
    with pytest.raises(ArgumentError, match=f"`b` must be a tensor or a number.*{reason}"):
        runtime.device_of(call, ["a", "b"])
    with pytest.raises(ArgumentError, match="argument 2 must be a tensor or a number"):
        kernel(scale_plan()).launch(call)


def test_device_of():
    call = bind(None, aligned(4), 1)
    with pytest.raises(ArgumentError, match=r"`b` is on the CPU.*gemmc\.emulate"):
        runtime.device_of(call, "abc")
    with emulate(sms=4):
        assert runtime.device_of(call, "abc").sms == 132
    with pytest.raises(ArgumentError, match="`b` is on the CPU, but `a` is on cuda:1"):
        runtime.device_of(bind(GpuArray((4,), device=1), aligned(4)), "ab")


def test_a_call_keeps_its_arrays_alive_and_no_longer():
    for wrap in (lambda array: array, Exported):
        array = np.zeros(4, np.float32)
        watcher, call = weakref.ref(array), bind(wrap(array))
        del array
        assert watcher() is not None
        del call
        assert watcher() is None


def test_calls_leak_nothing():
    values = (aligned(4), Exported(aligned(4)), 1000, 2.5, None, "text", 2**70)

    def blocks_after(count):
        for _ in range(count):
            assert len(bind(*values).arguments) == len(values)
        return sys.getallocatedblocks()

    before = blocks_after(3000)
    assert blocks_after(3000) - before < 300


def test_empty_numpy():
    out = runtime.empty(aligned(1), (3, 5), "e4m3", (1, 4))
    assert (out.dtype, out.shape, out.strides) == (ml_dtypes.float8_e4m3fn, (3, 5), (1, 4))
    assert out.ctypes.data % 256 == 0
    assert runtime.empty(out, (0, 5), "bf16").shape == (0, 5)
    with pytest.raises(ArgumentError, match="pass `out=`"):
        runtime.empty(GpuArray((1,)), (1,), "f32")


def test_dtype_name():
    spellings = [ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), "bfloat16", "bf16"]
    assert {runtime.dtype_name(dtype) for dtype in spellings} == {"bf16"}
    for wrong in (np.float64, ml_dtypes.float8_e4m3, np.dtype(">f4"), None):
        with pytest.raises(ArgumentError, match="`out_dtype` must be one of"):
            runtime.dtype_name(wrong, "out_dtype")
