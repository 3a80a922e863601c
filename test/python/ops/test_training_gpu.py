"""The quantisers and the weight gradient at sizes, and in ways, that need a GPU."""

import pytest

from gemmc.ops import quantize, scaled_mm, weight_gradient

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.* passes over")]


def small_integers(*shape):
    random = torch.Generator("cuda").manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, device="cuda", generator=random, dtype=torch.bfloat16)


def spread(pair, block):
    values, scales = pair
    scales = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return values.float() * scales


@pytest.mark.parametrize("transposed", [False, True])
def test_quantising_over_2_to_the_31_elements(transposed):
    x = small_integers(524416, 4096)
    x = x.T if transposed else x
    values, scales = quantize(x, power_of_two=True)
    for rows in (slice(0, 4), slice(-4, None)):
        assert torch.equal(spread((values[rows], scales[rows]), (1, 128)), x[rows].float())


def test_a_graph_replays_with_new_data_and_new_groups():
    dy, x = small_integers(2048, 1024), small_integers(2048, 1536)
    offsets = torch.tensor([0, 4, 8, 16], dtype=torch.int32, device="cuda")
    out = torch.zeros(3, 1024, 1536, device="cuda")

    def backward():
        operands = *quantize(dy.T, power_of_two=True), *quantize(x.T, power_of_two=True)
        weight_gradient(*operands, block_offsets=offsets, out=out, accumulate=True)

    backward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        backward()
    for ends in ([0, 0, 15, 16], [3, 4, 4, 4]):
        dy.copy_(dy.roll(1, 0))
        offsets.copy_(torch.tensor(ends))
        out.zero_()
        for _ in range(100):
            graph.replay()
        for group, result in enumerate(out):
            tokens = slice(128 * ends[group], 128 * ends[group + 1])
            assert torch.equal(result.double(), 100 * dy[tokens].double().T @ x[tokens].double())


@pytest.mark.parametrize("m", [16, 2048])
@pytest.mark.parametrize("block", [(32, 32), (1, 128)], ids=str)
def test_repeats_at_full_size_are_exact(m, block):
    x, w = small_integers(m, 2048), small_integers(4096, 2048)
    for tensor, rows in ((x, 1), (w, block[0])):
        steps = small_integers(len(tensor) // rows, 2048 // block[1]).abs().exp2()
        tensor *= steps.repeat_interleave(rows, 0).repeat_interleave(block[1], 1)
    b = quantize(w, block=block, power_of_two=True)
    expected = (x.double() @ w.double().T).float()
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(200):
        a = quantize(x, block=(1, block[1]), power_of_two=True)
        wrong += (scaled_mm(*a, *b, block=block, out_dtype=torch.float32) != expected).sum()
    assert wrong == 0
