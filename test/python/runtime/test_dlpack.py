"""The ops on arrays that speak only DLPack, and on stand-ins for the array API and CuPy."""

import ctypes
import gc
import sys
import types

import library_calls
import numpy as np
import pytest
from dsl_support import BF16, E4M3, E8M0, assert_exact, on_emulator
from library_calls import Call, Out
from runtime_support import STUB_DRIVER, Exported, GpuArray
from test_examples import run_page
from test_runtime_driver import Trace

import gemmc as g
from gemmc import ops, runtime

pytestmark = pytest.mark.filterwarnings("ignore:.*is loaded the slow way")
needs_stub = pytest.mark.skipif(
    not (STUB_DRIVER / "libcuda.so.1").exists(), reason="the stub driver is not built"
)

CALLS = library_calls.calls()
CALLS["quantize to e8m0"] = Call(ops.quantize, CALLS["quantize"].arguments[0], scale_dtype=g.e8m0)
OPS = [name for name, call in CALLS.items() if call.function in vars(ops).values()]
# Where a capsule of DLPack 1 holds the type's code, and the codes that NumPy cannot export.
CODE_AT, CODES = 52, {BF16: 4, E4M3: 10, E8M0: 14}


class Bare:
    """A NumPy array of any dtype, with nothing but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        if (code := CODES.get(self._array.dtype.type)) is None:
            return self._array.__dlpack__(**options)
        capsule = self._array.view(f"u{self._array.itemsize}").__dlpack__(**options)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        start = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor_versioned"
        )
        ctypes.c_uint8.from_address(start + CODE_AT).value = code
        return capsule


class Standard(Bare):
    """An array of a framework that follows the array API, and has no BF16."""

    device = "cpu"
    shape = property(lambda self: self._array.shape)

    def __array_namespace__(self):
        def empty(shape, *, dtype, device):
            return Standard(np.empty(shape, dtype, device=device))

        return types.SimpleNamespace(empty=empty, float32=np.float32)


def hidden(value, kind=Bare):
    if isinstance(value, tuple):
        return tuple(hidden(part, kind) for part in value)
    if isinstance(value, np.ndarray):
        return kind(value)
    return Exported(value) if hasattr(value, "new_empty") else value


def through_dlpack(function, kind=Bare):
    def call(*arguments, **keywords):
        keywords = {name: hidden(value, kind) for name, value in keywords.items()}
        result = function(*hidden(arguments, kind), **keywords)
        assert "out" not in keywords or result is keywords["out"]
        return result

    return call


@pytest.mark.parametrize("name", OPS)
def test_every_op_writes_what_it_does_for_tensors(device, name):
    call = CALLS[name]
    inputs = {key: value for key, value in call.keywords.items() if not isinstance(value, Out)}
    results = on_emulator(call)
    outs = [[np.zeros_like(result, order="C") for result in results] for _ in range(2)]
    for function, written in zip((call.function, through_dlpack(call.function)), outs, strict=True):

        def run(*arguments, function=function, **keywords):
            out = arguments[-len(results) :]
            function(*arguments[: -len(results)], out=out if out[1:] else out[0], **keywords)

        device(run, *call.arguments, *written, **inputs)
    for expected, found in zip(*outs, strict=True):
        assert expected.view(np.uint8).any()
        np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("name", OPS)
def test_a_result_needs_an_allocator(name):
    call = CALLS[name]
    inputs = {key: value for key, value in call.keywords.items() if key != "out"}
    with pytest.raises(g.ArgumentError, match="like a Bare, as DLPack has no allocator; pass `out"):
        on_emulator(through_dlpack(call.function), *call.arguments, **inputs)


@pytest.mark.parametrize("name", ["scaled_mm", "weight_gradient in groups", "moe"])
def test_a_result_is_of_the_first_arguments_kind(name):
    call = CALLS[name]
    keywords = {key: hidden(value) for key, value in call.keywords.items()}
    found = on_emulator(call.function, call.arguments[0], *hidden(call.arguments[1:]), **keywords)
    assert_exact(found, on_emulator(call)[0].astype(np.float64))


def test_shares_serve_a_later_call(device):
    call = CALLS["paged_indexer_logits"]
    (expected,) = on_emulator(call)
    out = np.zeros_like(expected)

    def run(q, cache, weights, lens, table, out):
        shares = ops.paged_indexer_shares(lens, heads=4)
        gc.collect()
        ops.paged_indexer_logits(q, cache, weights, lens, table, shares=shares, out=out)

    device(through_dlpack(run), *call.arguments, out)
    assert_exact(out, expected)


def test_a_read_only_array_is_not_written_through_a_view():
    x, values = CALLS["quantize"].arguments[0], np.zeros((5, 272), E4M3)
    scales = np.ones((5, 3), E8M0)
    scales.flags.writeable = False
    with pytest.raises(g.ArgumentError, match="read-only"):
        on_emulator(through_dlpack(ops.quantize), x, out=(values, scales))


@pytest.mark.parametrize("name", OPS)
def test_a_failed_export_is_named(name):
    class Refusing(Bare):
        def __dlpack__(self, **options):
            raise BufferError("no such dtype")

    call = CALLS[name]
    inputs = {key: value for key, value in call.keywords.items() if key != "out"}
    with pytest.raises(g.ArgumentError, match=r"`[akqx]` must be a tensor.*no such dtype"):
        on_emulator(through_dlpack(call.function, Refusing), *call.arguments, **inputs)


def test_the_array_api_allocates_results_on_the_cpu():
    call, product = CALLS["scaled_mm"], through_dlpack(ops.scaled_mm, Standard)
    out = on_emulator(product, *call.arguments, out_dtype=g.f32)
    assert_exact(np.from_dlpack(out), on_emulator(ops.scaled_mm, *call.arguments, out_dtype=g.f32))
    with pytest.raises(g.ArgumentError, match="its framework has no bfloat16"):
        on_emulator(product, *call.arguments)

    like = GpuArray((4,))
    like.__array_namespace__ = lambda: np
    with pytest.raises(g.ArgumentError, match="would not wait for the kernel"):
        runtime.empty(like, (4,), "f32")


def test_jax_arrays_give_jax_arrays_on_the_emulator():
    jax = pytest.importorskip("jax")
    call, cpu = CALLS["scaled_mm"], jax.devices("cpu")[0]
    out = on_emulator(ops.scaled_mm, *(jax.device_put(x, cpu) for x in call.arguments))
    assert isinstance(out, jax.Array)
    assert_exact(np.asarray(out), on_emulator(ops.scaled_mm, *call.arguments))


def test_cupy_allocates_results_on_its_own_stream(monkeypatch):
    events = []

    class Device:
        def __enter__(self):
            events.append("enter")

        def __exit__(self, *_):
            events.append("leave")

    cupy = types.SimpleNamespace(
        ndarray=GpuArray,
        float32=np.float32,
        empty=lambda shape, dtype: events.append((shape, dtype)),
        cuda=types.SimpleNamespace(get_current_stream=lambda _: types.SimpleNamespace(ptr=77)),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    like = GpuArray((4,))
    like.device = Device()
    runtime.empty(like, (2, 3), "f32")
    assert (events, like.streams) == (["enter", ((2, 3), np.float32), "leave"], [77])

    other = types.SimpleNamespace(cuda_stream=5)
    cuda = types.SimpleNamespace(is_initialized=lambda: True, current_stream=lambda _: other)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
        with pytest.raises(g.ArgumentError, match="PyTorch's current stream, which is not CuPy's"):
            runtime.empty(like, (2, 3), "f32")


@needs_stub
def test_scratch_is_freed_on_its_stream_after_its_last_use():
    code = """
        import sys, types
        from gemmc import ops

        class Stream:
            ptr = 77

        def array(shape, dtype=(2, 32, 1, 0), addresses=iter(range(1 << 40, 1 << 50, 1 << 40))):
            result = GpuArray(shape, address=next(addresses))
            result._tensor.dtype[:] = dtype
            return result

        cuda = types.SimpleNamespace(get_current_stream=lambda device: Stream())
        sys.modules["cupy"] = types.SimpleNamespace(cuda=cuda)
        e4m3, i32 = (10, 8, 1, 0), (0, 32, 1, 0)
        a, b = array((133, 128), e4m3), array((3, 64, 128), e4m3)
        ids, out = array((133,), i32), array((133, 64))
        ops.grouped_scaled_mm(a, array((133, 1)), b, array((3, 1, 1)), group_ids=ids, out=out)
    """
    trace = Trace(code)
    assert trace.error == ""
    steps = [call for call in trace.calls if call["call"] in ("allocate", "launch", "free")]
    order = "allocate allocate launch launch free launch free"
    assert [call["call"] for call in steps] == order.split()
    assert {call["stream"] for call in steps} == {77}
    assert trace.values("free", "address") == trace.values("allocate", "address")


@needs_stub
def test_scratch_that_cannot_be_had_is_an_error():
    trace = Trace("runtime.scratch(GpuArray((4,)), (3, 5), 'f32')", fail="allocate")
    assert "DeviceError: cannot allocate 60 bytes of scratch memory on cuda:0" in trace.error


@pytest.mark.gpu
def test_scratch_follows_pytorchs_stream_into_a_graph():
    import torch

    call = CALLS["moe of many tokens"].to("cuda")
    (expected,) = call()
    out, graph = torch.zeros_like(expected), torch.cuda.CUDAGraph()
    # Views hold their producers' exports, so that no export happens during the capture.
    views = [runtime.view_of(Exported(tensor)) for tensor in call.arguments]
    ops.moe(*views, out=out, **call.keywords)
    with torch.cuda.graph(graph):
        ops.moe(*views, out=out, **call.keywords)
    for _ in range(2):
        out.zero_()
        graph.replay()
        assert torch.equal(out, expected)


def test_the_manual():
    run_page("dlpack.md", "python")
