"""Green contexts, managed memory, and the descriptions of cards, against the stub driver."""

import pytest
from runtime_support import STUB_DRIVER, launch, plan, scale_plan, tensor
from test_runtime_driver import TWO_GPUS, WITH_WORKSPACES, Trace

pytestmark = pytest.mark.skipif(
    not (STUB_DRIVER / "libcuda.so.1").exists(), reason="the stub driver is not built"
)

PERSISTENT = plan(tensor("a"), launches=[launch(grid=["resident_clusters"])])
# The stub reads a context's SMs and its device from its handle.
PRIMARY, GREEN, OTHER_GREEN, GREEN_OF_SECOND_GPU = 1, 32001, 16001, 32002
MANAGED = 13
CONTEXTS = """
        import contextlib, types
        driver = ctypes.CDLL("libcuda.so.1")

        @contextlib.contextmanager
        def current(context):
            driver.cuCtxPushCurrent_v2(ctypes.c_void_p(context))
            yield
            driver.cuCtxPopCurrent_v2(ctypes.byref(popped := ctypes.c_void_p()))
            assert popped.value == context

        def use_streams(stream_of, device=0):
            stream = lambda device: types.SimpleNamespace(ptr=stream_of(device))
            cuda = types.SimpleNamespace(get_current_stream=stream, get_device_id=lambda: device)
            sys.modules["cupy"] = types.SimpleNamespace(cuda=cuda)
"""


def traced(code, **settings):
    trace = Trace(CONTEXTS + code, gpus=TWO_GPUS, **settings)
    assert trace.error == ""
    return trace


@pytest.mark.parametrize("default_stream", [0, 1, 2])
def test_a_default_stream_is_that_of_the_callers_context(default_stream):
    trace = traced(f"""
        use_streams(lambda _: {default_stream})
        persistent = kernel({PERSISTENT})
        for context in ({GREEN}, {PRIMARY}, {OTHER_GREEN}, {GREEN}, {GREEN_OF_SECOND_GPU}):
            with current(context):
                persistent.launch(bind(GpuArray((4, 4))))
    """)
    expected = [(GREEN, 32), (PRIMARY, 132), (OTHER_GREEN, 16), (GREEN, 32), (PRIMARY, 132)]
    assert trace.values("launch", "context", "grid") == expected
    assert trace.values("load", "context") == [GREEN, PRIMARY, OTHER_GREEN]


def test_any_other_stream_brings_its_own_context():
    trace = traced(f"""
        persistent = kernel({PERSISTENT})
        for context, stream in (({PRIMARY}, {GREEN}), ({GREEN}, 77), ({OTHER_GREEN}, {GREEN})):
            use_streams(lambda _: stream)
            with current(context):
                persistent.launch(bind(GpuArray((4, 4))))
    """)
    assert trace.values("launch", "context", "grid") == [(GREEN, 32), (PRIMARY, 132), (GREEN, 32)]


def test_workspaces_and_scratch_follow_the_context():
    trace = traced(f"""
        with current({GREEN}):
            runtime.scratch(GpuArray((4, 4)), (8,), "f32")
            kernel({WITH_WORKSPACES}).launch(bind(GpuArray((4, 4))))
    """)
    assert trace.names.count("allocate") == trace.names.count("free") == 3
    assert {call["context"] for call in trace.calls} == {GREEN}


@pytest.mark.parametrize(
    ("current", "other", "device"),
    [(0, MANAGED, 0), (1, MANAGED, 1), (0, 2, 1)],
    ids=["alone", "on the current GPU", "beside another GPU's tensor"],
)
def test_managed_memory_is_told_the_stream_of_the_gpu_that_runs(current, other, device):
    trace = traced(f"""
        use_streams(lambda device: 70 + device, {current})
        x = GpuArray((4,), device_type={MANAGED})
        y = GpuArray((4,), address=4096, device={int(other != MANAGED)}, device_type={other})
        kernel({scale_plan()}).launch(bind(x, 1, y))
        print(x.streams[-1], y.streams[-1])
    """)
    assert trace.values("launch", "device", "stream") == [(device, 70 + device)]
    assert trace.printed == [f"{70 + device} {70 + device}"]


@pytest.mark.parametrize(
    ("gpu", "rates", "expected"),
    [
        ("H100 80GB HBM3:9:0:132", "1980000:2619000:5120:52428800", (132, 1980, 3352, 52428800)),
        ("H100 NVL:9:0:132", "1785000:2619000:6016:62914560", (132, 1785, 3938, 62914560)),
        ("H100 MIG 1g.10gb:9:0:16", "1980000:2619000:640:6553600", (16, 1980, 419, 6553600)),
    ],
)
def test_a_card_is_described_by_what_its_driver_reports(gpu, rates, expected):
    trace = Trace("print((runtime.gpu().sms, *runtime.gpu().rates))", gpus=gpu, rates=rates)
    assert trace.printed == [str(expected)]
