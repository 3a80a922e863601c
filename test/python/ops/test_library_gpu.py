"""What holds for every library call, and only a GPU can show."""

import library_calls
import pytest

import gemmc as g
from gemmc import ops

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*is loaded the slow way")]

NAMES = list(library_calls.calls())
BYTES = g.Size("BYTES", dynamic=True)


@pytest.fixture(autouse=True)
def _import_torch():
    global torch
    import torch

    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def in_one_buffer(name, seed):
    """A call, and the bytes that hold all its inputs."""
    buffer, used = torch.zeros(1 << 20, dtype=torch.int8, device="cuda"), 0

    def move(x):
        nonlocal used
        if not torch.is_tensor(x):
            return x
        view = buffer.view(x.dtype).as_strided(x.shape, x.stride(), used // x.itemsize)
        used += g.cdiv(x.nbytes, 256) * 256
        return view.copy_(x)

    return library_calls.calls(seed)[name].to("cuda").map(move), buffer


def same(results, others):
    pairs = zip(results, others, strict=True)
    return all(
        torch.equal(*(x.flatten().contiguous().view(torch.uint8) for x in pair)) for pair in pairs
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_graph_replays_with_new_data(name):
    (call, inputs), (other, new) = in_one_buffer(name, 0), in_one_buffer(name, 1)
    stale, graph = call(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    inputs.copy_(new)
    graph.replay()
    assert same(results, other()) and not same(results, stale)


@g.kernel(schedule=g.Schedule(dependent_launch=True))
def late_copy(source: g.i8[BYTES], target: g.i8[BYTES], delay: g.i32):
    """It lets the next kernel start at once, and writes only after `delay` steps."""
    for n in g.work(g.blocks(BYTES, 16384)):
        zero = g.var(0.0)
        for _ in g.steps(delay):
            zero.set(g.sqrt(zero))
        target[n] = source[n] + zero.to(g.i32)


@pytest.mark.parametrize("name", NAMES)
def test_a_call_waits_for_the_kernel_that_writes_its_inputs(name):
    (call, inputs), (other, new) = in_one_buffer(name, 0), in_one_buffer(name, 1)
    stale, run = call(), call.prepared()
    late_copy(new, inputs, 100_000)
    results = run()
    assert same(results, other()) and not same(results, stale)


def operand(*shape, block_rows=1):
    """FP8 values of either sign from 1 to 1.875, and their scales."""
    *batch, rows, k = shape
    bits = torch.empty(shape, dtype=torch.uint8, device="cuda").random_(0, 256)
    scales = torch.randint(-9, -6, (*batch, g.cdiv(rows, block_rows), k // 128), device="cuda")
    return bits.bitwise_and_(0x87).bitwise_or_(0x38).view(torch.float8_e4m3fn), scales.exp2()


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def test_groups_of_over_2_to_the_31_rows_times_columns():
    rows, n = 524416, 4096
    (a, a_scale), (b, b_scale) = operand(rows, 128), operand(2, n, 128, block_rows=128)
    out = ops.grouped_scaled_mm(a, a_scale, b, b_scale, integers(0, 133, rows))
    assert out.numel() > 2**31
    for part, group in ((slice(0, 133), 0), (slice(rows - 300, rows), 1)):
        alone = ops.scaled_mm(a[part], a_scale[part], b[group], b_scale[group])
        assert torch.equal(out[part], alone)


@pytest.mark.parametrize("tokens", [3, 700])
def test_experts_beyond_2_to_the_31_weights(tokens):
    experts, h, f = 260, 4096, 2048
    weights = *operand(experts, 2 * f, h, block_rows=128), *operand(experts, h, f, block_rows=128)
    assert weights[2].numel() > 2**31
    x, share = torch.randn(tokens, h, device="cuda"), torch.rand(tokens, 2, device="cuda")
    ids = integers(0, 1).repeat(tokens, 1)
    last = ops.moe(x, ids + experts - 2, share, *weights)
    # The same sizes choose the same tiles, so the bits agree.
    for tensor in weights:
        tensor[:2] = tensor[-2:]
    assert torch.equal(last, ops.moe(x, ids, share, *weights)) and last.any()


def test_a_weight_gradient_over_2_to_the_31_elements():
    tokens = 524416
    (a, a_scale), (b, b_scale) = operand(4096, tokens), operand(128, tokens)
    a_scale[:, :-1] = 0
    tails = a[:, -128:].contiguous(), a_scale[:, -1:], b[:, -128:].contiguous(), b_scale[:, -1:]
    whole = ops.weight_gradient(a, a_scale, b, b_scale)
    assert torch.equal(whole, ops.weight_gradient(*tails)) and whole[-1].any()
