"""`scaled_mm` at sizes, and among other work, that only a GPU can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import gemmc as g
from gemmc.bench._dense import SUITES
from gemmc.ops import scaled_mm

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(passes over|slow way)")]

WEIGHTS = list(dict.fromkeys((n, k) for _, n, k in SUITES["baseline"]))
BATCHES = sorted({m for m, _, _ in SUITES["baseline"]})


@pytest.fixture(autouse=True)
def _import_torch():
    global torch
    import torch

    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def operand(rows, depth, block_rows, exact, spread=2):
    blocks = (g.cdiv(depth, 128), g.cdiv(rows, block_rows))
    if exact:
        values = torch.randint(-2, 3, (rows, depth), device="cuda", dtype=torch.int8).half()
        scales = torch.randint(-spread, spread + 1, blocks, device="cuda").float().exp2()
    else:
        values = torch.randn(rows, depth, device="cuda")
        scales = torch.rand(blocks, device="cuda") + 0.5
    return values.to(torch.float8_e4m3fn), scales.T if block_rows == 1 else scales.T.contiguous()


def problem(m, n, k, exact=True, spread=2):
    return *operand(m, k, 1, exact, spread), *operand(n, k, 128, exact, spread)


def reference(a, a_scale, b, b_scale):
    def dequantised(values, scales, block_rows):
        rows, depth = values.shape
        spread = scales.repeat_interleave(block_rows, 0).repeat_interleave(128, 1)
        return values.double().mul_(spread[:rows, :depth])

    return dequantised(a, a_scale, 1) @ dequantised(b, b_scale, 128).T


def assert_exact(result, operands):
    wrong = result != reference(*operands).to(result.dtype)
    assert not wrong.any(), f"{int(wrong.sum())} wrong, first at {wrong.nonzero()[0].tolist()}"


@pytest.mark.parametrize("m", BATCHES)
@pytest.mark.parametrize(("n", "k"), WEIGHTS)
def test_benchmark_cases(m, n, k):
    operands = problem(m, n, k)
    assert_exact(scaled_mm(*operands), operands)
    operands = problem(m, n, k, exact=False)
    expected = reference(*operands)
    assert (scaled_mm(*operands) - expected).norm() / expected.norm() <= 2e-3


@pytest.mark.parametrize("m", [1, 133, 1000])
def test_a_very_long_sum(m):
    operands = problem(m, 576, 147456, spread=1)
    assert_exact(scaled_mm(*operands), operands)


@pytest.mark.parametrize(("n", "k"), [(4096, 128), (128, 4096)])
def test_over_2_to_the_31_elements(n, k):
    m = 524416
    a, a_scale, b, b_scale = problem(m // 17, n, k)
    a, a_scale = a.view(torch.uint8).repeat(17, 1).view(a.dtype), a_scale.T.repeat(1, 17).T
    a_scale[-200:] *= 2
    out = scaled_mm(a, a_scale, b, b_scale)
    assert max(a.numel(), out.numel()) > 2**31
    for rows in (slice(0, 300), slice(m // 2 - 300, m // 2 + 300), slice(m - 600, m)):
        assert_exact(out[rows], (a[rows], a_scale[rows], b, b_scale))


@pytest.mark.parametrize("m", [1, 133, 1024])
def test_a_thousand_repeats_have_the_same_bits(m):
    operands = problem(m, 2112, 7168, exact=False)
    first = scaled_mm(*operands)
    differences = sum((scaled_mm(*operands) != first).sum() for _ in range(1000))
    assert differences == 0


def test_a_row_alone_and_among_4096():
    a, a_scale, b, b_scale = problem(4096, 2112, 7168, exact=False)
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    whole = scaled_mm(a, a_scale, b, b_scale, **options)
    for m in (1, 16, 31, 64, 200, 1024):
        assert torch.equal(scaled_mm(a[-m:], a_scale[-m:], b, b_scale, **options), whole[-m:])


@pytest.mark.parametrize("m", [16, 1024])
def test_a_graph_replays_with_new_data(m):
    operands = problem(m, 2112, 7168)
    scaled_mm(*operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scaled_mm(*operands)
    for _ in range(3):
        for old, new in zip(operands, problem(m, 2112, 7168), strict=True):
            old.copy_(new)
        graph.replay()
        assert_exact(out, operands)


def test_threads_use_their_own_streams():
    def run(m):
        with torch.cuda.stream(torch.cuda.Stream()):
            fresh = problem(m, 2112, 7168)
            a = torch.zeros_like(fresh[0])
            # On any other stream, the product would run before this copy.
            torch.cuda._sleep(50_000_000)
            a.copy_(fresh[0])
            assert_exact(scaled_mm(a, *fresh[1:]), fresh)

    scaled_mm(*problem(16, 2112, 7168)), scaled_mm(*problem(1024, 2112, 7168))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [16, 1024] * 4))


M, K = g.Size("M", dynamic=True), g.Size("K")


@g.kernel(schedule=g.Schedule(dependent_launch=True))
def late_copy(source: g.e4m3[M, K], target: g.e4m3[M, K], delay: g.i32):
    for m, k in g.work(g.blocks(M, 16), g.blocks(K, 512)):
        zero = g.var(0.0)
        for _ in g.steps(delay):
            zero.set(g.sqrt(zero))
        target[m, k] = source[m, k] + zero


@pytest.mark.parametrize("constant_weights", [False, True])
@pytest.mark.parametrize("m", [16, 1024])
def test_it_waits_for_the_kernel_that_writes_its_input(m, constant_weights):
    a, a_scale, b, b_scale = problem(m, 2112, 7168)
    inputs = [operand(m, 7168, 1, exact=True)[0] for _ in range(8)]
    outs = []
    for source in inputs:
        late_copy(source, a, 2000)
        outs.append(scaled_mm(a, a_scale, b, b_scale, constant_weights=constant_weights))
    for source, out in zip(inputs, outs, strict=True):
        assert_exact(out, (source, a_scale, b, b_scale))


def test_it_waits_for_the_kernel_that_writes_its_weights():
    a, a_scale, b, b_scale = problem(16, 2112, 7168)
    inputs = [operand(2112, 7168, 128, exact=True)[0] for _ in range(4)]
    outs = []
    for source in inputs:
        late_copy(source, b, 2000)
        outs.append(scaled_mm(a, a_scale, b, b_scale))
    for source, out in zip(inputs, outs, strict=True):
        assert_exact(out, (a, a_scale, source, b_scale))


@g.kernel(schedule=g.Schedule(dependent_launch=True))
def late_scales(source: g.f32[M, K], target: g.f32[M, K], delay: g.i32):
    for m in g.work(g.blocks(M, 16)):
        zero = g.var(0.0)
        for _ in g.steps(delay):
            zero.set(g.sqrt(zero))
        target[m, g.span(0, 32, stop=K)] = source[m, g.span(0, 32, stop=K)] + zero


def test_a_prefetch_leaves_no_stale_line_for_threads_to_load():
    # Rows of 25 scales are not aligned, so they come through L1, as prefetches do.
    a, a_scale, b, b_scale = problem(16, 5120, 3200)
    b_scale = b_scale.contiguous()
    inputs = [b_scale.roll(shift, 0) * 2 for shift in range(8)]
    outs = []
    for source in inputs:
        late_scales(source, b_scale, 2000)
        outs.append(scaled_mm(a, a_scale, b, b_scale))
    for source, out in zip(inputs, outs, strict=True):
        assert_exact(out, (a, a_scale, b, source))


def test_mixed_devices_are_refused():
    a, a_scale, b, b_scale = problem(16, 128, 128)
    with pytest.raises(g.ArgumentError, match="`b` is on the CPU, but `a` is on cuda:0"):
        scaled_mm(a, a_scale, b.cpu(), b_scale)
