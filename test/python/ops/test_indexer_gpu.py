"""What only a GPU can show of the indexer: graphs, overlapping launches and huge tensors."""

import numpy as np
import pytest
from dsl_support import assert_exact
from indexer_support import Contiguous, Paged

from gemmc.ops import indexer_logits, paged_indexer_logits

pytestmark = pytest.mark.gpu


def upload(array):
    import torch

    raw = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8))
    return raw.cuda().view(getattr(torch, array.dtype.name))


LENGTHS = [3000, 0, 70, 1, 1200]
PROBLEMS = {
    indexer_logits: lambda seed: Contiguous.draw(70, 3000, 64, 128, seed=seed),
    paged_indexer_logits: lambda seed: Paged.draw(np.roll(LENGTHS, seed), 2, 64, 128, seed=seed),
}


@pytest.mark.parametrize("op", PROBLEMS)
def test_a_graph_replays_with_new_data_and_ranges(op):
    import torch

    tensors = [upload(array) for array in PROBLEMS[op](0)]
    op(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(*tensors)
    for seed in (1, 2):
        problem = PROBLEMS[op](seed)
        for tensor, array in zip(tensors, problem, strict=True):
            tensor.copy_(upload(array))
        graph.replay()
        assert_exact(out.cpu().numpy(), problem.logits())


@pytest.mark.parametrize("op", PROBLEMS)
def test_back_to_back_calls_share_nothing(op):
    """The allocator hands each call the scratch memory of the one before, which may still run."""
    import torch

    problems = [PROBLEMS[op](seed) for seed in range(2)]
    tensors = [[upload(array) for array in problem] for problem in problems]
    op(*tensors[0])
    torch.cuda._sleep(50_000_000)
    results = [op(*tensors[call % 2]) for call in range(1000)]
    for first, problem in enumerate(problems):
        assert (torch.stack(results[first::2]) == upload(problem.logits())).all()


def test_over_2_to_the_31_logits():
    tokens, keys = 33000, 65536
    problem = Contiguous.draw(tokens, keys)
    q, k, k_scale, weights, starts, ends = problem
    last = Contiguous(q[-3:], k, k_scale, weights[-3:], starts[-3:], ends[-3:])
    out = indexer_logits(*map(upload, problem))
    assert_exact(out[-3:].cpu().numpy(), last.logits())


def test_pages_beyond_4_gigabytes():
    import torch

    problem = Paged.draw(LENGTHS, 2, 64, 128)
    q, cache, weights, context_lens, table = map(upload, problem)
    skipped = 2**32 // cache.stride(0)
    large = torch.empty(skipped + len(cache), *cache.shape[1:], dtype=cache.dtype, device="cuda")
    large[skipped:] = cache
    out = paged_indexer_logits(q, large, weights, context_lens, table + skipped)
    assert_exact(out.cpu().numpy(), problem.logits())


@pytest.mark.parametrize("queries", [1, 2, 4])
def test_a_full_gpu_of_short_contexts(queries):
    """Several CTAs then load at once on each SM, and a slot released too early shows."""
    problem = Paged.draw(np.random.default_rng(0).integers(200, 600, 500), queries, 64, 128)
    tensors, expected = [upload(array) for array in problem], upload(problem.logits())
    for _ in range(50):
        assert (paged_indexer_logits(*tensors) == expected).all()
