"""`moe`, against NumPy. With `alpha=0` the sigmoid is exactly a half, and so the layer is exact."""

import os
import subprocess

import numpy as np
import pytest
from dsl_support import (
    BF16,
    E4M3,
    assert_exact,
    assert_only_writes,
    dequantised,
    embedded,
    on_emulator,
    on_gpu,
    powers_of_two,
    small_integers,
)
from runtime_support import run
from test_examples import run_page

import gemmc as g
from gemmc import export
from gemmc.ops import moe

pytestmark = pytest.mark.filterwarnings("error:.*(passes over|slow way)")


def draw(tokens, top, experts, h, f, *, seed=0, lowest_id=-1):
    """Arguments under which no sum rounds, but for the last, whose order is fixed."""
    rng = np.random.default_rng([seed, tokens])
    # Each block's maximum is 14 times a power of two, so its scale is a power of two.
    x = small_integers(rng, (tokens, h), np.float32)
    x[:, ::128] = 2
    x *= 7 / 64 * powers_of_two(rng, (tokens, g.cdiv(h, 128))).repeat(128, 1)[:, :h]
    # One weight in each row of `w2` passes one requantised value on.
    w2 = np.zeros((experts, h, f), E4M3)
    np.put_along_axis(
        w2, rng.integers(0, f, (experts, h, 1)), rng.choice([-2, 1], (experts, h, 1)), 2
    )
    return {
        "x": x.astype(BF16),
        "topk_ids": rng.integers(lowest_id, experts, (tokens, top)),
        "topk_weights": powers_of_two(rng, (tokens, top)),
        "w13": small_integers(rng, (experts, 2 * f, h), E4M3),
        "w13_scale": powers_of_two(rng, (experts, g.cdiv(2 * f, 128), g.cdiv(h, 128))),
        "w2": w2,
        "w2_scale": powers_of_two(rng, (experts, g.cdiv(h, 128), g.cdiv(f, 128))),
    }


def requantised(values, power_of_two=False):
    values = values.astype(np.float32)
    top = np.maximum.reduceat(abs(values), range(0, values.shape[1], 128), axis=1)
    scales = np.maximum(top / 448, np.float32(2**-126)).repeat(128, 1)[:, : values.shape[1]]
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales)))
    return (values * (1 / scales)).astype(E4M3).astype(np.float32) * scales


def gate_and_up(values, scales, offset):
    if offset is None:
        return dequantised(values, scales, (128, 128))
    halves = zip(np.split(values, 2), np.split(scales, 2), strict=True)
    return np.vstack([dequantised(*half, (128, 128), (offset, 0)) for half in halves])


def shard(layer, start, width):
    """The columns of F that one rank takes, with the scales of the blocks that they touch."""
    own, blocks = slice(start, start + width), slice(start // 128, g.cdiv(start + width, 128))

    def of_both(array, part):
        return np.hstack([half[:, part] for half in np.split(array, 2, axis=1)])

    return layer | {
        "w13": of_both(layer["w13"], own),
        "w13_scale": of_both(layer["w13_scale"], blocks),
        "w2": layer["w2"][..., own].copy(),
        "w2_scale": layer["w2_scale"][..., blocks].copy(),
    }


def reference(x, topk_ids, topk_weights, w13, w13_scale, w2, w2_scale, **options):
    ids, limit, offset = topk_ids, options.get("limit", np.inf), options.get("scale_offset")
    rounds = options.get("power_of_two", False)
    if "expert_map" in options:
        known = (ids >= 0) & (ids < len(options["expert_map"]))
        ids = np.where(known, options["expert_map"][ids * known], -1)
    terms = np.zeros((*ids.shape, x.shape[1]), np.float32)
    for expert in np.intersect1d(ids, np.arange(len(w2))):
        first, second = (
            options[name][expert].astype(np.float32) if name in options else 0
            for name in ("w13_bias", "w2_bias")
        )
        tokens, choices = np.nonzero(ids == expert)
        rows = requantised(x[tokens], rounds)
        both = rows @ gate_and_up(w13[expert], w13_scale[expert], offset).T
        gate, up = np.split(both + first, 2, axis=1)
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
        gated = gate * (1 + np.tanh(options.get("alpha", 1) * gate / 2)) / 2
        hidden = requantised(gated * (up + options.get("beta", 0)), rounds)
        down = hidden @ dequantised(w2[expert], w2_scale[expert], (128, 128), (0, offset or 0)).T
        result = (down.astype(np.float32) + second).astype(BF16).astype(np.float32)
        terms[tokens, choices] = result * topk_weights[tokens, choices, None].astype(np.float32)
    return sum(terms.swapaxes(0, 1))


def check(device, layer, **options):
    result = device(moe, **layer, alpha=0, **options)
    assert result.dtype == layer["x"].dtype
    assert_exact(result, reference(**layer, alpha=0, **options))
    return result


@pytest.mark.parametrize("tokens", [1, 9, 32, 33, 133])
def test_any_number_of_tokens(device, tokens):
    assert check(device, draw(tokens, 4, 6, 256, 128)).any()


@pytest.mark.parametrize("tokens", [1, 5, 30, 150])
def test_sizes_that_cut_the_blocks(device, tokens):
    check(device, draw(tokens, 3, 4, 336, 208))


@pytest.mark.parametrize("tokens", [1, 5, 150])
@pytest.mark.parametrize(("start", "width"), [(0, 96), (64, 64), (96, 96), (288, 96), (320, 320)])
def test_a_shard_that_cuts_the_blocks(device, tokens, start, width):
    whole = draw(tokens, 3, 4, 256, 640, lowest_id=0)
    layer, offset = shard(whole, start, width), start % 128
    assert check(device, layer, scale_offset=offset).any()
    # The reference reads the shard's scales as the whole layer has them.
    halves = np.split(gate_and_up(whole["w13"][0], whole["w13_scale"][0], None), 2)
    own = np.vstack([half[start : start + width] for half in halves])
    assert_exact(gate_and_up(layer["w13"][0], layer["w13_scale"][0], offset), own)


@pytest.mark.parametrize("tokens", [1, 9, 133])
def test_scales_that_are_powers_of_two(device, tokens):
    layer = draw(tokens, 4, 6, 256, 128, lowest_id=0)
    # Under a scale of 3 / 448, a 1 or a 2 would round.
    layer["x"] = small_integers(np.random.default_rng(0), (tokens, 256), BF16)
    layer["x"][:, ::128] = 3
    assert (check(device, layer, power_of_two=True) != reference(**layer, alpha=0)).any()


def test_one_token_splits_its_long_sums(device):
    check(device, draw(1, 2, 2, 4096, 128, lowest_id=0), limit=64)


@pytest.mark.parametrize("top", [1, 9, 17])
def test_one_token_with_any_number_of_choices(device, top):
    assert check(device, draw(1, top, 6, 128, 128, lowest_id=0)).any()


def test_one_token_skips_what_names_no_expert(device):
    layer = draw(1, 4, 6, 256, 128)
    layer["topk_ids"][0] = -1, 2, 6, 2**32
    layer["topk_weights"][0, [0, 2, 3]] = np.nan
    layer["w13"][0] = layer["w2"][5] = layer["w2_scale"][0] = np.nan
    biases = {"w13_bias": np.ones((6, 256), BF16), "w2_bias": np.ones((6, 256), BF16)}
    assert check(device, layer, **biases).any()


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("expert", [-1, 5])
def test_every_pair_on_one_expert_or_none(device, tokens, expert):
    # The tiles suit even routing, so 40 tokens make more of them than a band holds.
    layer = draw(tokens, 4, 64, 256, 256)
    layer["topk_ids"][:] = expert
    assert check(device, layer).any() == (expert >= 0)


def test_384_experts_and_many_chunks_of_pairs(device):
    layer = draw(1100, 8, 384, 128, 16)
    layer["topk_ids"][np.random.default_rng(0).random((1100, 8)) < 0.9] = -1
    layer["topk_ids"] -= layer["topk_ids"] % 16 * (layer["topk_ids"] > 0)
    layer["topk_ids"][-1] = 383
    check(device, layer)


@pytest.mark.parametrize("tokens", [7, 50])
def test_what_is_routed_elsewhere_adds_nothing(device, tokens):
    layer, rng = draw(tokens, 4, 6, 256, 128), np.random.default_rng(tokens)
    expert_map = np.array([4, -1, 0, -1, 2, 1, -1, 5, 6], np.int32)
    ids = layer["topk_ids"] = rng.choice([-1, *range(10), 2**32], (tokens, 4))
    ids[2] = [-1, 1, 3, 9]
    layer["topk_weights"][~np.isin(ids, [0, 2, 4, 5, 7])] = np.nan
    layer["x"][2] = np.inf
    layer["w13"][3] = layer["w2_scale"][3] = np.nan
    assert check(device, layer, expert_map=expert_map).any()


def test_garbage_stays_with_its_token(device):
    layer = draw(20, 4, 6, 256, 128, lowest_id=0)
    expected = reference(**layer, alpha=0)
    layer["x"][[3, 11], 7] = np.nan, np.inf
    result, clean = device(moe, **layer, alpha=0), ~np.isin(range(20), [3, 11])
    assert_exact(result[clean], expected[clean])
    assert np.isnan(result[~clean].astype(np.float32)).all()


@pytest.mark.parametrize("tokens", [1, 6, 200])
def test_biases_and_a_limit(device, tokens):
    layer, rng = draw(tokens, 4, 6, 256, 128), np.random.default_rng(0)
    layer["topk_ids"] = layer["topk_ids"].astype(np.int32)
    layer["x"] = layer["x"].astype(np.float16)
    layer["topk_weights"] = layer["topk_weights"].astype(BF16)
    biases = {
        "w13_bias": small_integers(rng, (6, 256), BF16),
        "w2_bias": small_integers(rng, (6, 256), np.float32),
    }
    check(device, layer, **biases, beta=1, limit=7)


@pytest.mark.parametrize("options", [{}, {"alpha": 1.702, "beta": 1, "limit": 7}])
def test_the_sigmoid(device, options):
    layer = draw(6, 4, 6, 256, 128)
    layer["w13_scale"] /= 16
    expected = reference(**layer, **options)
    error = abs(device(moe, **layer, **options).astype(np.float32) - expected)
    # The last bits of exp may tip a rare value to the next step of E4M3.
    assert (error > abs(expected) / 128).mean() < 0.005
    assert error.max() < abs(expected).max() / 8


@pytest.mark.parametrize("tokens", [1, 6])
def test_strided_tokens_updated_in_place(device, tokens):
    layer = draw(tokens, 4, 6, 256, 128)
    expected = reference(**layer, alpha=0)
    x = layer["x"] = embedded(layer["x"], before=8, after=8)
    with assert_only_writes(x):
        device(moe, **layer, alpha=0, out=x)
    assert_exact(x, expected)


def test_no_tokens(device):
    assert device(moe, **draw(0, 4, 6, 256, 128)).shape == (0, 256)


@pytest.mark.parametrize("tokens", [1, 200])
def test_limits_on_sms_and_shared_memory(device, tokens):
    with g.Target(max_shared_memory=96 * 1024):
        check(device, draw(tokens, 4, 6, 256, 128), num_sms=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((2, 128), E4M3)}, "`x` must have dtype"),
        ({"topk_ids": np.zeros((3, 2), np.int32)}, "`topk_ids` must have shape"),
        ({"topk_weights": np.zeros((2, 3), np.float32)}, "`topk_weights` must have shape"),
        ({"w13": np.zeros((2, 128, 128), E4M3)}, "`w13` must have shape"),
        ({"w2_scale": np.zeros((2, 1, 2), np.float32)}, "`w2_scale` must have shape"),
        ({"w13_bias": np.zeros((2, 128), np.float32)}, "`w13_bias` must have shape"),
        ({"expert_map": [0, 1]}, "`expert_map` must be a tensor"),
        ({"out": np.zeros((2, 64), BF16)}, "`out` must have shape"),
        ({"topk_ids": np.zeros((2, 0), np.int32), "topk_weights": np.zeros((2, 0), BF16)}, "empty"),
        ({"scale_offset": 64}, r"`w2_scale` must have shape \[2, 1, 2\] for `scale_offset` 64"),
        ({"scale_offset": 16}, "`scale_offset` must be a multiple of 32"),
        ({"scale_offset": 128}, "`scale_offset` must be"),
        ({"scale_offset": (0, 64)}, "`scale_offset` must be"),
        ({"w13_scale": np.zeros((2, 4, 1), np.float32)}, "`w13_scale` .* without a `scale_offset`"),
        ({"alpha": np.nan}, "`alpha` must be a finite number"),
        ({"beta": [1]}, "`beta` must be a finite number"),
        ({"limit": 0}, "`limit` must be positive"),
    ],
)
def test_a_bad_call_is_refused_by_name(change, message):
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(moe, **draw(2, 2, 2, 128, 128) | change)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 100, 400, 2000])
def test_a_larger_layer(tokens):
    check(on_gpu, draw(tokens, 8, 32, 1024, 384))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 300])
def test_a_graph_replays_with_new_routes_and_the_same_bits(tokens):
    import torch

    def upload(array):
        return torch.from_numpy(array.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name))

    layers = [draw(tokens, 4, 6, 256, 128, seed=seed) for seed in range(3)]
    static = {name: upload(array) for name, array in layers[0].items()}
    moe(**static, alpha=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moe(**static, alpha=0)
    for layer in layers:
        for name, array in layer.items():
            static[name].copy_(upload(array))
        expected = upload(reference(**layer, alpha=0).astype(BF16))
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for _ in range(334):
            out.zero_()
            graph.replay()
            wrong += (out != expected).sum()
        assert wrong == 0


def test_the_manual():
    run_page("moe.md", "python")


def test_batch_invariance(device):
    rng, (experts, h, f) = np.random.default_rng(0), (2, 1024, 128)
    weights = []
    for rows, columns in ((2 * f, h), (h, f)):
        weights.append(rng.normal(size=(experts, rows, columns)).astype(E4M3))
        weights.append(rng.uniform(0.01, 0.1, (experts, rows // 128, columns // 128)).astype("f"))
    x, factors = rng.normal(size=(70, h)).astype("f"), rng.random((70, 2), "f")
    ids = np.int32([[0, 1]] * 70)
    few, many = (
        device(g.ops.moe, x[:count], ids[:count], factors[:count], *weights, batch_invariant=True)
        for count in (1, 70)
    )
    assert few.any() and (few == many[:1]).all()


# It prints the results for the first token, and then for all of them. The tensors come on stdin.
PROGRAM = r"""
#include "layer.h"
#include <stdio.h>
#include <stdlib.h>

static gemmc_argument tensor(const char *dtype, int bytes, int rank, int64_t *sizes) {
  int64_t *strides = malloc(rank * sizeof *strides), count = 1;
  for (int d = rank - 1; d >= 0; count *= sizes[d--])
    strides[d] = count;
  void *data = aligned_alloc(256, (count * bytes + 255) / 256 * 256);
  if (fread(data, bytes, count, stdin) != (size_t)count)
    exit(2);
  return (gemmc_argument){GEMMC_TENSOR, GEMMC_HOST, dtype, data, sizes, strides, rank, 0, 0, 0};
}

int main(void) {
  int64_t rows[] = {6, 128}, routes[] = {6, 2};
  gemmc_argument all[layer_ARGUMENTS];
  all[layer_ARGUMENT_x] = tensor("bf16", 2, 2, rows);
  all[layer_ARGUMENT_topk_ids] = tensor("i32", 4, 2, routes);
  all[layer_ARGUMENT_topk_weights] = tensor("f32", 4, 2, routes);
  all[layer_ARGUMENT_w13] = tensor("e4m3", 1, 3, (int64_t[]){3, 256, 128});
  all[layer_ARGUMENT_w13_scale] = tensor("f32", 4, 3, (int64_t[]){3, 2, 1});
  all[layer_ARGUMENT_w2] = tensor("e4m3", 1, 3, (int64_t[]){3, 128, 128});
  all[layer_ARGUMENT_w2_scale] = tensor("f32", 4, 3, (int64_t[]){3, 1, 1});
  all[layer_ARGUMENT_out] = tensor("bf16", 2, 2, rows);
  layer_kernels kernels;
  if (layer_create(&kernels, GEMMC_HOST))
    return fputs(gemmc_last_error(), stderr), 1;
  gemmc_launch_options options = {.size = sizeof options, .emulator_sms = 4};
  for (rows[0] = routes[0] = 1; rows[0] <= 6; routes[0] = rows[0] += 5) {
    if (layer_launch(&kernels, all, &options))
      return fputs(gemmc_last_error(), stderr), 1;
    fwrite(all[layer_ARGUMENT_out].data, 2, rows[0] * 128, stdout);
  }
}
"""


def test_an_exported_layer_runs_from_c(prefix, tmp_path):
    export.moe(3, 128, 128, 2, tmp_path, max_tokens=6, name="layer", alpha=0)
    (tmp_path / "main.c").write_text(PROGRAM)
    runtime = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgemmc"]
    run(os.environ.get("CC", "cc"), tmp_path / "main.c", "-o", tmp_path / "main", *runtime)
    layer = draw(6, 2, 3, 128, 128, lowest_id=0)
    layer["topk_ids"] = layer["topk_ids"].astype(np.int32)
    data = b"".join(tensor.tobytes() for tensor in [*layer.values(), np.zeros((6, 128), BF16)])
    result = subprocess.run(tmp_path / "main", input=data, stdout=subprocess.PIPE, check=True)
    expected = reference(**layer, alpha=0)
    assert_exact(np.frombuffer(result.stdout, BF16).reshape(7, 128), expected[[0, *range(6)]])
