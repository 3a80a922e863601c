"""Calls that between them launch every library kernel, on ragged sizes and unpadded buffers.

As a program it makes each call once, on the GPU if there is one, and fails if a kernel was never
launched. After adding a kernel to the library, add a call here.
"""

import argparse
import ast
import contextlib
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from dsl_support import BF16, E4M3, E5M2, E8M0, powers_of_two, small_integers

import gemmc as g
from gemmc import deep_gemm as dg
from gemmc import ops
from gemmc.ops._dense.argmin import argmin

F32 = np.float32


@dataclass
class Out:
    """An argument that the call writes. Each run gets a new copy."""

    start: object


def zeros(*shape, dtype=BF16):
    return Out(np.zeros(shape, dtype))


def mapped(function, value):
    if isinstance(value, tuple):
        return tuple(mapped(function, part) for part in value)
    return function(value)


def as_tensor(array, device):
    """A copy with the same strides, in an allocation that ends with its last element."""
    import torch

    dtype = getattr(torch, array.dtype.name)
    flat = torch.from_numpy(array.ravel("K").view(np.uint8).copy()).to(device).view(dtype)
    return flat.as_strided(array.shape, [stride // array.itemsize for stride in array.strides])


class Call:
    def __init__(self, function, *arguments, **keywords):
        self.function, self.arguments, self.keywords = function, arguments, keywords

    def map(self, function):
        keywords = {name: mapped(function, value) for name, value in self.keywords.items()}
        return Call(self.function, *mapped(function, self.arguments), **keywords)

    def to(self, device):
        """The same call on PyTorch tensors."""

        def move(value):
            if isinstance(value, Out):
                return Out(move(value.start))
            return as_tensor(value, device) if isinstance(value, np.ndarray) else value

        return self.map(move)

    def prepared(self):
        """A function that makes the call once, and gives all that it writes or returns."""
        written = []

        def fresh(value):
            if not isinstance(value, Out):
                return value
            start = value.start
            written.append(start.copy() if isinstance(start, np.ndarray) else start.clone())
            return written[-1]

        def run():
            result = call.function(*call.arguments, **call.keywords)
            return tuple(written) or (result if isinstance(result, tuple) else (result,))

        call = self.map(fresh)
        return run

    def __call__(self):
        return self.prepared()()


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, *shape, dtype=BF16):
        return small_integers(self.rng, shape, dtype)

    def scales(self, *shape, dtype=F32):
        return powers_of_two(self.rng, shape, dtype)

    def operand(self, *shape, block=(1, 128), dtype=E4M3, scale_dtype=F32):
        *batch, rows, k = shape
        counts = g.cdiv(rows, block[0]), g.cdiv(k, block[1])
        return self(*shape, dtype=dtype), self.scales(*batch, *counts, dtype=scale_dtype)

    def weights(self, *shape):
        return self.operand(*shape, block=(128, 128))

    def indices(self, low, high, *shape):
        return self.rng.integers(low, high, shape, np.int32)


def products(draw, every):
    def dense(m, n, k, order="C", **options):
        a, a_scale = draw.operand(m, k)
        scales = np.asarray(a_scale, order=order)
        return Call(ops.scaled_mm, a, scales, *draw.weights(n, k), **options)

    def linear(x, values, *, weight_scales, weight_format, **options):
        """Takes the arguments of the custom op."""
        return ops.linear(x, g.Weight(values, weight_scales, format=weight_format), **options)

    codes = draw.indices(0, 256, 200, 144).astype(np.uint8)
    weight = {
        "weight_scales": draw.scales(200, 9, dtype=E8M0).view(np.uint8),
        "weight_format": "mxfp4",
    }
    yield "linear", Call(linear, draw(5, 288), codes, **weight, activations="fp8")
    yield "scaled_mm", dense(5, 200, 272)
    yield "scaled_mm to fp8", dense(69, 200, 272, activation="relu", out_dtype=g.e4m3)
    tokens = *draw.operand(72, 400), *draw.operand(136, 400)
    yield "weight_gradient", Call(ops.weight_gradient, *tokens)
    offsets = np.int32([0, 1, 1, 4])
    yield "weight_gradient in groups", Call(ops.weight_gradient, *tokens, block_offsets=offsets)
    least = zeros(2, 133, 1, dtype=F32), zeros(2, 133, 1, dtype=np.int32)
    yield "argmin", Call(argmin, draw(2, 133, 64), draw(2, 300, 64), None, *least)
    yield "quantize", Call(ops.quantize, draw(5, 272))
    yield "quantize rows", Call(ops.quantize, draw(5, 272), block=(1, None))
    if not every:
        return
    for m, n, k in [(1, 576, 7168), (133, 2112, 1152), (1028, 3000, 528), (2049, 2112, 272)]:
        yield f"scaled_mm {m}x{n}x{k}", dense(m, n, k, "F")
    yield "scaled_mm unaligned", dense(133, 203, 131, bias=draw(203), out_dtype=g.f32)
    yield "scaled_mm constant", dense(16, 2112, 1152, "F", constant_weights=True)
    yield "scaled_mm adding", dense(133, 200, 272, out=zeros(133, 200, dtype=F32), accumulate=True)
    yield "scaled_mm bf16", Call(ops.scaled_mm, draw(2, 133, 200), None, draw(2, 72, 200), None)
    mx = {"block": (1, 32), "scale_dtype": E8M0}
    pair = *draw.operand(133, 288, **mx), *draw.operand(200, 288, dtype=E5M2, **mx)
    yield "scaled_mm mxfp8", Call(ops.scaled_mm, *pair, block=(1, 32))
    pair = *draw.operand(517, 96, **mx), *draw.operand(72, 96, **mx)
    yield "scaled_mm mxfp8 in bf16", Call(ops.scaled_mm, *pair, block=(1, 32))
    yield "linear, widened", Call(linear, draw(517, 288), codes, **weight, activations="fp8")
    large, total = (
        (*draw.operand(1100, 400), *draw.operand(2200, 400)),
        zeros(1100, 2200, dtype=F32),
    )
    yield "weight_gradient adding", Call(ops.weight_gradient, *large, out=total, accumulate=True)
    yield "quantize blocks", Call(ops.quantize, draw(2, 133, 203), block=(128, 128))
    yield "quantize transposing", Call(ops.quantize, draw(200, 136).T, scale_dtype=g.e8m0)
    yield "quantize long rows", Call(ops.quantize, draw(3, 5000), block=(1, None))


def experts(draw, every):
    def grouped(rows, groups, n, k, **layout):
        operands = *draw.operand(*rows, k), *draw.weights(groups, n, k)
        return Call(ops.grouped_scaled_mm, *operands, out=zeros(*rows, n), **layout)

    def layer(tokens, top, count, h, f):
        routes = draw.indices(-1, count, tokens, top), draw.scales(tokens, top)
        weights = *draw.weights(count, 2 * f, h), *draw.weights(count, h, f)
        return Call(ops.moe, draw(tokens, h), *routes, *weights, limit=7.0)

    yield "grouped by offsets", grouped([45], 3, 72, 144, offsets=np.int32([0, 1, 1, 45]))
    operands = *draw.operand(45, 144), *draw.weights(3, 72, 144), np.int32([0, 1, 1, 45])
    yield "grouped to fp8", Call(ops.grouped_scaled_mm, *operands, out_dtype=g.e4m3)
    ids = np.repeat(np.int32([0, -1, 2]), [100, 28, 5])
    yield "grouped by ids", grouped([133], 3, 72, 144, group_ids=ids)
    yield "grouped by counts", grouped([3, 21], 3, 72, 144, counts=np.int32([5, 0, 21]))
    yield "moe", layer(3, 2, 3, 144, 128)
    yield "moe of many tokens", layer(67, 2, 3, 144, 128)
    yield "moe of one token", layer(1, 3, 4, 144, 128)
    yield "moe of many experts", layer(67, 2, 12, 144, 128)
    yield "moe of wide experts", layer(67, 2, 2, 80, 1056)
    if not every:
        return
    offsets = np.int32([0, 700, 700, 1501])
    yield "grouped, large", grouped([1501], 3, 2112, 528, offsets=offsets)
    counts = draw.indices(0, 302, 40)
    yield "grouped, many counts", grouped([40, 301], 40, 520, 272, counts=counts)
    yield "moe of one token, large", layer(1, 8, 16, 2064, 320)
    routes = draw(67, 144), draw.indices(-1, 3, 67, 2), draw.scales(67, 2)
    shard = draw(3, 192, 144, dtype=E4M3), draw.scales(3, 4, 2)
    shard += draw(3, 144, 96, dtype=E4M3), draw.scales(3, 2, 2)
    yield "moe of a shard", Call(ops.moe, *routes, *shard, scale_offset=96)
    yield "moe, large", layer(1001, 4, 8, 528, 320)


def cache(draw, pages, page, depth):
    keys, scales = draw(pages, page * depth, dtype=E4M3), draw.scales(pages, page)
    return np.hstack([keys.view(np.uint8), scales.view(np.uint8)]).reshape(pages, page, 1, -1)


def indexers(draw, every):
    def dense(tokens, heads, depth, keys):
        values = draw(tokens, heads, depth, dtype=E4M3), draw(keys, depth, dtype=E4M3)
        ranges = draw.indices(-3, 9, tokens), draw.indices(keys - 70, keys + 9, tokens)
        scales = draw.scales(keys), draw.scales(tokens, heads)
        return Call(ops.indexer_logits, *values, *scales, *ranges)

    def paged(batch, tokens, heads, depth, page, width):
        q, weights = (
            draw(batch, tokens, heads, depth, dtype=E4M3),
            draw.scales(batch * tokens, heads),
        )
        lens = draw.indices(0, page * width + 9, batch, tokens)
        # Some pages lie outside the cache.
        table = draw.indices(-1, 6, batch, width)
        return Call(ops.paged_indexer_logits, q, cache(draw, 5, page, depth), weights, lens, table)

    yield "indexer_logits", dense(5, 4, 32, 133)
    yield "indexer_top_k", Call(ops.indexer_top_k, *dense(5, 4, 32, 133).arguments, 7)
    yield "paged_indexer_logits", paged(3, 2, 4, 32, 64, 3)
    if every:
        yield "indexer_logits, large", dense(133, 64, 128, 3001)
        yield "paged_indexer_logits, large", paged(67, 1, 64, 128, 64, 21)
        yield "paged_indexer_logits, small pages", paged(5, 3, 20, 64, 16, 21)


def layers(draw, every):
    yield "top_k", Call(ops.top_k, draw(3, 133), 7, ends=draw.indices(-3, 140, 3))
    yield "add_norm_quantize", Call(ops.add_norm_quantize, draw(3, 200), draw(3, 200), draw(200))
    weights = *draw.weights(2 * 80, 144), *draw.weights(144, 80)
    yield "gated_mlp", Call(ops.gated_mlp, *draw.operand(5, 144), *weights)
    if every:
        yield "top_k, long", Call(ops.top_k, draw(3, 40001), 2048)


def drop_in(draw, every):
    yield "bf16_gemm_tn", Call(dg.bf16_gemm_tn, draw(77, 136), draw(77, 264), zeros(136, 264))
    a, b, ends = draw(133, 80), draw(2, 72, 80), np.int32([70, 131])
    contiguous = dg.m_grouped_bf16_gemm_nt_contiguous
    yield "bf16 contiguous", Call(contiguous, a, b, zeros(133, 72), ends, use_psum_layout=True)
    masked = draw(2, 21, 80), b, zeros(2, 21, 72), np.int32([5, 21]), 8
    yield "bf16 masked", Call(dg.m_grouped_bf16_gemm_nt_masked, *masked)
    heads = draw.operand(5, 144), draw.weights(256, 144), zeros(5, 320), (64, 32, 64)
    yield "skip_head_mid", Call(dg.fp8_gemm_nt_skip_head_mid, *heads)
    yield "einsum", Call(dg.einsum, "bmk,bnk->mn", draw(3, 41, 80), draw(3, 24, 80), zeros(41, 24))
    q, k, scales, *rest = dict(indexers(draw, False))["indexer_logits"].arguments
    logits = Call(dg.fp8_fp4_mqa_logits, (q, None), (k, scales), *rest, logits_dtype=g.bf16)
    yield "bf16 logits", logits
    sums = zeros(2, 21, 24, dtype=F32), zeros(2, 21, dtype=F32)
    yield (
        "prenorm",
        Call(dg.tf32_hc_prenorm_gemm, draw(21, 200), draw(24, 200, dtype=F32), *sums, 2),
    )


def calls(seed=0, every=False):
    """Each call by its name. `every` adds large tiles, clusters and the slower transfers."""
    draw = Draw(seed)
    families = products, experts, indexers, layers, drop_in
    return {name: call for family in families for name, call in family(draw, every)}


def library_kernels():
    """The file and name of each function under `g.kernel`, those inside factories too."""
    package = Path(g.__file__).parent
    return {
        (path.name, node.name)
        for path in [*package.glob("ops/*/*.py"), *package.glob("integrations/deep_gemm/*.py")]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(mark).startswith("g.kernel") for mark in node.decorator_list)
    }


def record_launches(num_sms):
    """A set that gains each kernel as it is launched. Call it before any is loaded."""
    launched, load = set(), g.Kernel._load

    class Recorder:
        def __init__(self, kernel, *arguments):
            code, self.inner = kernel._function.__code__, load(kernel, *arguments)
            self.name = Path(code.co_filename).name, code.co_name

        def launch(self, call, limit=None):
            assert limit == num_sms, f"{self.name} was given {limit} SMs"
            self.inner.launch(call, limit)
            launched.add(self.name)

    g.Kernel._load = lambda *arguments: Recorder(*arguments)
    return launched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", action="store_true", help="also larger and unaligned problems")
    parser.add_argument("--emulate", action="store_true", help="even if there is a GPU")
    parser.add_argument("--num-sms", type=int, help="a limit that every launch must be given")
    options = parser.parse_args()
    on_gpu, launched = not options.emulate and g.has_gpu(), record_launches(options.num_sms)
    warnings.filterwarnings("ignore", ".*is loaded the slow way")

    def run(call):
        with contextlib.nullcontext() if on_gpu else g.emulate(sms=8):
            result = (call.to("cuda") if on_gpu else call)()[0]
        # On a GPU this also waits for the kernels.
        return (result.float().cpu().numpy() if on_gpu else result.astype(F32)).any()

    todo = calls(every=options.every)
    if options.num_sms:
        dg.set_num_sms(options.num_sms)
        for call in todo.values():
            if "deep_gemm" not in call.function.__module__:
                call.keywords["num_sms"] = options.num_sms
    # Threads, so that the kernels compile side by side.
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        for name, has_values in zip(todo, pool.map(run, todo.values()), strict=True):
            assert has_values, f"{name} gave only zeros"
    if missed := library_kernels() - launched:
        sys.exit(f"never launched: {sorted(missed)}; add a call to {Path(__file__).name}")
    print(f"{len(todo)} calls launched all {len(library_kernels())} kernels")


if __name__ == "__main__":
    main()
