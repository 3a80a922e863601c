"""What the runtime asks of the CUDA driver, seen by a stub that the loader finds in its place."""

import contextlib
import ctypes
import json
import struct

import pytest
from runtime_support import STUB_DRIVER, launch, plan, run_python, scale_plan, tensor

pytestmark = pytest.mark.skipif(
    not (STUB_DRIVER / "libcuda.so.1").exists(), reason="the stub driver is not built"
)

TWO_GPUS = "NVIDIA H200:9:0:132,NVIDIA H100 PCIe:9:0:114"
ADDRESS = 1 << 40


class Trace:
    """The calls that some code made into the stub, and the error that ended it."""

    def __init__(self, code, library_path=STUB_DRIVER, **settings):
        environment = {f"STUB_{name.upper()}": value for name, value in settings.items()}
        process = run_python(code, LD_LIBRARY_PATH=str(library_path), **environment)
        output, self.error = process.communicate(timeout=120)
        assert process.returncode == 0 or "\ngemmc." in self.error, self.error
        lines = output.splitlines()
        self.calls = [json.loads(line) for line in lines if line.startswith("{")]
        self.printed = [line for line in lines if not line.startswith("{")]

    def values(self, call, *fields):
        rows = [tuple(c[field] for field in fields) for c in self.calls if c["call"] == call]
        return [row[0] for row in rows] if len(fields) == 1 else rows

    @property
    def names(self):
        return [call["call"] for call in self.calls]


def launch_once(plan, array="GpuArray((300, 64))", cubin="CUBIN", **settings):
    return Trace(f"kernel({plan}, cubin={cubin}).launch(bind({array}))", **settings)


TENSOR_MAP = {
    "kind": "tensor_map",
    "address": ["address", "a"],
    "element_bytes": 4,
    "sizes": [["size", "a", 1], ["size", "a", 0]],
    "strides": [["*", 4, ["stride", "a", 0]]],
    "box": [32, 8],
    "swizzle": 128,
    "l2_promotion": 256,
}
SIMPLE = plan(tensor("a"), launches=[launch()])
WITH_MAP = plan(tensor("a"), launches=[launch(parameters=[TENSOR_MAP])])
WITH_WORKSPACES = plan(
    tensor("a"),
    workspaces=[{"bytes": ["size", "a", 0], "zeroed": False}, {"bytes": 8, "zeroed": True}],
    launches=[launch(parameters=[{"kind": "pointer", "value": ["workspace", 1]}])],
)


def test_a_launch_carries_the_whole_plan():
    parameters = [
        {"kind": "i32", "value": ["size", "a", 0]},
        TENSOR_MAP,
        {"kind": "f32", "argument": "alpha"},
        {"kind": "i64", "value": ["*", ["size", "a", 0], ["size", "a", 1]]},
    ]
    fields = {"threads": 384, "cluster": 2, "shared_memory": 231488, "dependent_launch": True}
    whole = plan(
        tensor("a"),
        {"name": "alpha", "kind": "scalar", "dtype": "f32"},
        launches=[launch(grid=6, parameters=parameters, **fields)],
    )
    trace = launch_once(whole, "GpuArray((524416, 4096), (4100, 1)), 0.5", parameters="4,128,4,8")
    assert trace.names == ["load", "reserve", "occupancy", "encode", "launch"]
    assert trace.values("reserve", "value") == [231488]
    assert trace.values(
        "encode", "address", "sizes", "strides", "box", "type", "swizzle", "promotion"
    ) == [(ADDRESS, [4096, 524416], [16400], [32, 8], 2, 3, 3)]
    assert trace.values("launch", "grid", "threads", "shared_memory", "cluster", "dependent") == [
        (6, 384, 231488, 2, 1)
    ]
    expected = struct.pack("<i128sfq", 524416, b"\x7e" * 128, 0.5, 524416 * 4096)
    assert trace.values("launch", "parameters") == [list(expected)]


@pytest.mark.parametrize(("shared_memory", "carveouts"), [(200_000, [100]), (50_000, [])])
def test_a_small_stage_leaves_shared_memory_to_a_large_one(shared_memory, carveouts):
    large = launch(shared_memory=shared_memory, dependent_launch=True)
    trace = launch_once(plan(tensor("a"), launches=[launch(), large]))
    assert trace.values("carve_out", "value") == carveouts


def test_tensor_maps_of_one_row_and_of_none():
    one_row = launch_once(WITH_MAP, "GpuArray((1, 33))")
    assert one_row.values("encode", "sizes", "strides") == [([33, 1], [144])]
    no_rows = launch_once(WITH_MAP, "GpuArray((0, 33), address=0)")
    assert no_rows.names[-5:] == ["allocate", "fill", "encode", "launch", "free"]
    assert no_rows.values("encode", "address") == no_rows.values("fill", "address")


def test_a_stride_that_tma_cannot_take_is_refused():
    trace = launch_once(WITH_MAP, "GpuArray((2, 33))")
    assert "ArgumentError: TMA cannot take" in trace.error
    assert "`a` has shape (2, 33) and strides (33, 1)" in trace.error
    assert "launch" not in trace.names


@pytest.mark.parametrize(
    ("fields", "clusters", "grids"),
    [
        ({}, "0", [132, 100, 7, 132]),
        ({"ctas_per_sm": 4, "shared_memory": 70000}, "0", [396, 100, 7, 396]),
        ({"cluster": 2}, "66", [132, 100, 6, 132]),
        ({"cluster": 4}, "30", [120, 100, 4, 120]),
        ({"cluster": 4, "ctas_per_sm": 2}, "90", [264, 100, 4, 264]),
    ],
)
def test_resident_clusters_follow_occupancy_and_the_limit(fields, clusters, grids):
    grid = ["*", fields.get("cluster", 1), ["resident_clusters"]]
    code = f"""
        persistent = kernel({plan(tensor("a"), launches=[launch(grid=grid, **fields)])})
        for limit in (None, 100, 7, 500):
            persistent.launch(bind(GpuArray((4, 4))), limit)
    """
    trace = Trace(code, clusters=clusters)
    assert trace.values("launch", "grid") == grids
    assert trace.names.count("occupancy") == trace.names.count("load") == 1


def test_a_limit_below_one_cluster_is_refused():
    pairs = plan(tensor("a"), launches=[launch(cluster=2, grid=["*", 2, ["resident_clusters"]])])
    trace = Trace(f"kernel({pairs}).launch(bind(GpuArray((4, 4))), 1)")
    assert "(`num_sms`) is 1, but `test` runs in clusters of 2" in trace.error


def test_workspaces_live_in_stream_order_for_one_call():
    trace = launch_once(WITH_WORKSPACES, parameters="8")
    assert trace.names[3:] == ["allocate", "allocate", "fill", "launch", "free", "free"]
    assert trace.values("allocate", "bytes") == [300, 8]
    first, second = trace.values("allocate", "address")
    assert trace.values("fill", "address", "bytes", "value") == [(second, 8, 0)]
    assert trace.values("launch", "parameters") == [list(struct.pack("<Q", second))]
    assert trace.values("free", "address") == [first, second]


def test_driver_failures_name_the_device_and_leak_nothing():
    trace = launch_once(WITH_WORKSPACES, fail="launch")
    assert "DeviceError: cannot launch `scale` on cuda:0 (NVIDIA H100 80GB HBM3)" in trace.error
    assert trace.names[-2:] == ["free", "free"]
    assert (
        "cannot allocate a workspace of 300 bytes"
        in launch_once(WITH_WORKSPACES, fail="allocate").error
    )


def test_an_empty_grid_does_no_work():
    trace = launch_once(WITH_WORKSPACES | {"launches": [launch(grid=0, parameters=[TENSOR_MAP])]})
    assert (trace.error, trace.names) == ("", ["load", "reserve", "occupancy"])


def test_threads_use_their_tensors_device_and_their_own_stream():
    code = f"""
        import threading, types

        class Tensor:
            is_cuda, dtype, shape = True, "torch.float32", (4, 4)
            def __init__(self, device): self.get_device = lambda: device
            def data_ptr(self): return 4096
            def stride(self): return (4, 1)
            def is_neg(self): return False

        local = threading.local()
        native = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda d: local.stream + d)
        sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor, _C=native)
        shared = kernel({WITH_WORKSPACES}, cubin=CUBIN)

        def work(stream):
            local.stream = stream
            for device in [0, 1] * 25:
                shared.launch(bind(Tensor(device)))
            context = ctypes.c_void_p(1)
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
            assert context.value is None

        threads = [threading.Thread(target=work, args=(100 * i,)) for i in range(1, 5)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """
    trace = Trace(code, gpus=TWO_GPUS)
    assert trace.error == ""
    assert sorted(trace.values("load", "device")) == [0, 1]
    expected = sorted([(device, 100 * i + device) for i in range(1, 5) for device in (0, 1)] * 25)
    assert sorted(trace.values("launch", "device", "stream")) == expected
    assert sorted(trace.values("fill", "device", "stream")) == expected
    assert sorted(trace.values("free", "device", "stream")) == sorted(expected * 2)


def test_dlpack_producers_are_told_the_stream():
    trace = Trace(f"a = GpuArray((4, 4)); kernel({SIMPLE}).launch(bind(a)); print(a.streams)")
    # DLPack calls the default stream 1.
    assert (trace.printed, trace.values("launch", "stream")) == (["[1]"], [0])


def test_tensors_on_two_gpus_are_refused():
    arrays = "GpuArray((4,)), 1, GpuArray((4,), address=4096, device=1)"
    assert (
        "`y` is on cuda:1, but `x` is on cuda:0"
        in launch_once(scale_plan(), arrays, gpus=TWO_GPUS).error
    )


def test_fork_works_until_cuda_has_started():
    code = f"""
        simple = kernel({SIMPLE})

        def in_child():
            if os.fork() == 0:
                try:
                    simple.launch(bind(GpuArray((4, 4))))
                except DeviceError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        in_child()
        simple.launch(bind(GpuArray((4, 4))))
        in_child()
    """
    trace = Trace(code)
    assert trace.names.count("launch") == 2
    assert len(trace.printed) == 1
    assert "forked after it started" in trace.printed[0]


def test_each_gpu_gets_its_target():
    targets = {
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H100 PCIe": "h100-pcie",
        "NVIDIA H200 NVL": "h200",
        "NVIDIA GH200 480GB": "h200",
        "NVIDIA H800": "h800",
        "NVIDIA H20-3e": "h20",
    }
    code = f"for i in range({len(targets)}): print(*runtime.gpu(i)[1:5])"
    trace = Trace(code, gpus=",".join(f"{name}:9:0:78" for name in targets))
    assert trace.printed == [f"{name} 78 232448 {target}" for name, target in targets.items()]


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ("NVIDIA A100:8:0:108", "cuda:0 (NVIDIA A100) has compute capability 8.0"),
        ("NVIDIA L40S:8:9:142", "cuda:0 (NVIDIA L40S) has compute capability 8.9"),
        ("NVIDIA B200:10:0:148", "cuda:0 (NVIDIA B200) has compute capability 10.0"),
        ("", "no CUDA-capable device is detected"),
    ],
)
def test_a_wrong_gpu_is_named(gpus, message):
    trace = launch_once(SIMPLE, gpus=gpus)
    assert message in trace.error
    assert "DeviceError" in trace.error
    assert "needs a Hopper GPU" in trace.error


def test_no_driver(tmp_path):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("this machine has a driver")
    trace = Trace("print(runtime.has_gpu()); runtime.gpu()", library_path=tmp_path)
    assert trace.printed == ["False"]
    assert "DeviceError: no NVIDIA driver was found" in trace.error


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"entry": "missing"}, "the plan launches `missing`, which its code lacks"),
        ({"shared_memory": 240000}, "needs 240000 bytes of shared memory"),
        ({"cluster": 16, "grid": 16}, "cannot hold one cluster"),
    ],
)
def test_a_kernel_that_the_gpu_cannot_run(fields, message):
    assert (
        message in launch_once(plan(tensor("a"), launches=[launch(**fields)]), clusters="0").error
    )


def test_a_cubin_that_the_driver_cannot_read_falls_back_to_ptx():
    trace = launch_once(SIMPLE, fail="cubin")
    assert (trace.values("load", "format"), trace.names[-1]) == (["cubin", "ptx"], "launch")


def test_the_drivers_compiler_is_held_to_the_same_checks():
    def compiled(log, **settings):
        return launch_once(SIMPLE, cubin="None", jit_log=log, **settings)

    frame = "    {0} bytes stack frame, {0} bytes spill stores, {0} bytes spill loads"
    assert compiled(frame.format(0)).names[-1] == "launch"
    assert "CompileError: error: `test` spills" in compiled(frame.format(40)).error
    serialised = compiled("ptxas info    : (C7514) Potential Performance Loss")
    assert "CompileError" in serialised.error
    assert "(C7514)" in serialised.error
    assert "line 3; syntax error" in compiled("line 3; syntax error", fail="ptx").error


def test_with_no_ptxas_a_spill_falls_back(tmp_path):
    code = f"""
        os.environ.update(GEMMC_PTXAS="driver", GEMMC_CACHE_DIR={str(tmp_path)!r})
        from gemmc import compiler
        from gemmc.jit._driver import compile_checked

        def compile_for(source, device, reports=(), real=compiler.compile_for):
            if len(reports) == 2:
                del os.environ["STUB_JIT_LOG"]
            return real(source, device, reports)

        compiler.compile_for = compile_for
        source = (ROOT / "examples/dense.mlir").read_text()
        print(compile_checked(source, runtime.gpu()).explain)
    """
    trace = Trace(code, jit_log="40 bytes stack frame, 40 bytes spill stores, 40 bytes spill loads")
    assert trace.values("load", "format") == ["ptx"] * 3
    assert sum("otherwise ptxas runs out" in line for line in trace.printed) == 1


def test_the_doctor_reports_each_gpu():
    code = "from gemmc import doctor; doctor.main([])"
    report = "\n".join(Trace(code, gpus="NVIDIA H200:9:0:132,NVIDIA A100:8:0:108").printed)
    assert "ok    GPU 0         NVIDIA H200, 132 SMs" in report
    assert "note  GPU 1         cuda:1 (NVIDIA A100) has compute capability 8.0" in report
