"""The runtime against a real driver, with a kernel that needs no gemm-opt."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from runtime_support import (
    INPUTS,
    WORKSPACE,
    Exported,
    X,
    Y,
    kernel,
    run_python,
    scale_launch,
    scale_plan,
)

from gemmc import runtime
from gemmc.compiler import _tools
from gemmc.runtime import bind

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not runtime.has_gpu(), reason="needs a Hopper GPU")

SIZE = 1024
THROUGH_WORKSPACE = scale_plan() | {
    "workspaces": [{"bytes": 4 * SIZE, "zeroed": True}],
    # Only the first half of the workspace is written, so the second shows whether it was zeroed.
    "launches": [scale_launch(X, WORKSPACE, SIZE // 2), scale_launch(WORKSPACE, Y, SIZE)],
}


def operands(size=SIZE):
    return torch.arange(float(size), device="cuda"), torch.full((size,), -1.0, device="cuda")


def through_workspace(x, alpha):
    return torch.cat([x[: SIZE // 2] * alpha**2, torch.zeros_like(x[SIZE // 2 :])])


def test_the_device_is_described_as_pytorch_sees_it():
    properties = torch.cuda.get_device_properties(0)
    assert runtime.gpu()[1:3] == (properties.name, properties.multi_processor_count)
    rates = runtime.gpu().rates
    assert rates.l2_bytes == properties.L2_cache_size
    assert 1000 < rates.clock_mhz < 2500 and 100 < rates.memory_gbps < 6000


@pytest.mark.parametrize("cluster", [1, 2, 4])
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Exported], ids=["torch", "dlpack"])
def test_ptx_runs_through_the_drivers_compiler(cluster, wrap):
    plan = scale_plan()
    plan["launches"][0] |= {"cluster": cluster, "grid": ["*", cluster, ["resident_clusters"]]}
    x, y = operands(100_000)
    kernel(plan).launch(bind(wrap(x), 2, wrap(y)))
    assert torch.equal(y, 2 * x)


def test_a_cubin_runs(tmp_path):
    ptxas = _tools.find_ptxas() or pytest.skip("needs ptxas")
    cubin = tmp_path / "scale.cubin"
    subprocess.run([ptxas.path, "-arch=sm_90a", INPUTS / "scale.ptx", "-o", cubin], check=True)
    x, y = operands()
    kernel(scale_plan(), ptx="", cubin=cubin.read_bytes()).launch(bind(x, 2, y))
    assert torch.equal(y, 2 * x)


def test_a_first_call_with_a_workspace_can_be_captured():
    x, y = operands()
    fresh, graph = kernel(THROUGH_WORKSPACE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fresh.launch(bind(x, 3, y))
    for _ in range(3):
        x += 1
        graph.replay()
        assert torch.equal(y, through_workspace(x, 3))


def test_threads_and_streams_do_not_share_workspaces():
    shared = kernel(THROUGH_WORKSPACE)

    def work(alpha):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, _ = operands()
            results = torch.empty(200, SIZE, device="cuda")
            for y in results:
                shared.launch(bind(x, alpha, y))
            return bool((results == through_workspace(x, alpha)).all())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(2, 6))) == [True] * 4


@pytest.mark.parametrize("way", ["current", "stream"])
def test_a_launch_keeps_its_place_in_a_green_context(way):
    """In a process of its own, as a failure could leave the green context current."""
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    if way == "stream" and not hasattr(contexts.GreenContext, "Stream"):
        pytest.skip("this PyTorch has no streams of green contexts")
    code = f"""
        import torch
        from gemmc import ops
        from torch.cuda.green_contexts import GreenContext

        a = torch.ones(2048, 2048, device="cuda").to(torch.float8_e4m3fn)
        a_scale, b_scale = torch.ones(2048, 16, device="cuda"), torch.ones(16, 16, device="cuda")
        ops.scaled_mm(a, a_scale, a, b_scale), torch.cuda.synchronize()
        green = GreenContext.create(num_sms=32, device_id=0)
        green.set_context() if {way == "current"} else torch.cuda.set_stream(green.Stream())
        # The first pass loads every kernel, which may wait for the GPU.
        for cycles in (1, 200_000_000):
            for rows in (2048, 16):
                a_scale.zero_(), torch.cuda.synchronize()
                torch.cuda._sleep(cycles)
                a_scale.fill_(1.0)
                print((ops.scaled_mm(a[:rows], a_scale[:rows], a, b_scale) == 2048).all().item())
    """
    output, errors = run_python(code).communicate()
    assert output.split() == ["True"] * 4, errors
