"""Custom ops, torch.compile and the FP8 linear layers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import library_calls
import numpy as np
import pytest
from dsl_support import M, N, Problem, on_emulator
from test_examples import run_page

import gemmc as g
from gemmc import deep_gemm, runtime

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmc.nn import Linear, QuantizedLinear, WeightLinear  # noqa: E402

E4M3 = torch.float8_e4m3fn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    torch.manual_seed(0)
    with g.emulate(sms=8):
        yield request.param


def compiled(function, place, **options):
    """Inductor's CPU code needs a C++ compiler, and seconds."""
    backend = "inductor" if place == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def operands(place, m=5, n=64, k=256):
    problem = Problem.draw(m, n, k)
    a, a_scale, b, b_scale = (torch.tensor(x.astype("float32"), device=place) for x in problem)
    expected = torch.tensor(problem.product(), device=place)
    return (a.to(E4M3), a_scale, b.to(E4M3), b_scale), expected


def opcheck(op, arguments, keywords=None, only=None):
    """PyTorch's check of the schema compares tensors in a way that FP8 lacks."""
    allclose = torch.allclose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "allclose", lambda x, y, **k: allclose(x.float(), y.float(), **k))
        results = torch.library.opcheck(
            op, arguments, keywords, **({"test_utils": only} if only else {})
        )
    assert set(results.values()) == {"SUCCESS"}


def test_options_pass_opcheck(place):
    ops, (tensors, _) = torch.ops.gemmc, operands(place)
    bias = torch.ones(64, device=place, requires_grad=True)
    opcheck(ops.scaled_mm, tensors, {"bias": bias, "out_dtype": torch.float32})
    opcheck(ops.scaled_mm_out, (torch.zeros(5, 64, device=place), *tensors), {"bias": bias})
    ragged = torch.randn(2, 5, 200, device=place)
    opcheck(ops.quantize, (ragged,), {"scale_dtype": torch.float8_e8m0fnu}, only="test_faketensor")
    opcheck(ops.quantize, (ragged[0],), {"block": [128, 128]}, only="test_faketensor")
    pair = [x for rows in (5, 64) for x in ops.quantize(torch.randn(rows, 256, device=place))]
    total = torch.ones(5, 64, device=place)
    opcheck(ops.weight_gradient_out, (total, *pair), {"accumulate": True})


# Each custom op, and the call that tries it.
CUSTOM_OPS = {
    "scaled_mm": "scaled_mm",
    "scaled_mm_fp8": "scaled_mm to fp8",
    "quantize": "quantize",
    "weight_gradient": "weight_gradient in groups",
    "grouped_scaled_mm": "grouped by offsets",
    "grouped_scaled_mm_fp8": "grouped to fp8",
    "linear": "linear",
    "moe": "moe",
    "add_norm_quantize": "add_norm_quantize",
    "gated_mlp": "gated_mlp",
    "top_k": "top_k",
    "indexer_top_k": "indexer_top_k",
    "indexer_logits": "indexer_logits",
    "paged_indexer_logits": "paged_indexer_logits",
}


def library_call(name, place, seed=0):
    call = library_calls.calls(seed)[name].to(place)
    call.keywords.pop("out", None)
    return call


def bits(results):
    return [x.flatten().contiguous().view(torch.uint8).tolist() for x in results]


def test_the_list_has_every_op():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gemmc::")}
    both_forms = {f"gemmc::{name}{form}" for name in CUSTOM_OPS for form in ("", "_out")}
    assert names == both_forms | {"gemmc::paged_indexer_shares"}
    assert {f"gemmc::{name}" for name in g.ops.__all__ if name != "precompile"} <= names


@pytest.mark.parametrize("name", CUSTOM_OPS)
def test_each_op_passes_opcheck(place, name):
    call, op = library_call(CUSTOM_OPS[name], place), getattr(torch.ops.gemmc, name)
    keywords = {key: E4M3 if x is g.e4m3 else x for key, x in call.keywords.items()}
    opcheck(op, call.arguments, keywords)
    out = op(*call.arguments, **keywords)
    out = list(out) if isinstance(out, tuple) else out
    opcheck(getattr(torch.ops.gemmc, f"{name}_out"), (out, *call.arguments), keywords)


def test_every_op_compiles_into_one_graph(place):
    def everything():
        return [call.function(*call.arguments, **call.keywords) for call in calls]

    calls = [library_call(name, place) for name in CUSTOM_OPS.values()]
    traced, eager = (tree_leaves(run()) for run in (compiled(everything, place), everything))
    assert [x.stride() for x in traced] == [x.stride() for x in eager]
    assert bits(traced) == bits(eager)


@pytest.mark.parametrize("num_sms", [None, 3])
def test_shares_are_made_inside_a_graph(place, num_sms):
    def step(q, cache, weights, lens, table):
        shares = g.ops.paged_indexer_shares(lens, heads=4, num_sms=num_sms)
        return shares, g.ops.paged_indexer_logits(q, cache, weights, lens, table, shares=shares)

    arguments = library_call("paged_indexer_logits", place).arguments
    opcheck(torch.ops.gemmc.paged_indexer_shares, arguments[3:4], {"num_sms": num_sms})
    assert bits(compiled(step, place)(*arguments)) == bits(step(*arguments))


def test_scaled_mm_compiles_whole_for_every_m(place):
    def both(tensors, out):
        g.ops.scaled_mm(*tensors, out=out, num_sms=8)
        return g.ops.scaled_mm(*tensors, out_dtype=g.f32) + out

    function = compiled(both, place, dynamic=True)
    for m in (5, 7):
        tensors, expected = operands(place, m)
        out = torch.zeros(m, 64, device=place)
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            assert torch.equal(function(tensors, out).double(), 2 * expected)
        assert torch.equal(out.double(), expected)


def test_quantize_keeps_its_options_when_compiled(place):
    def rows(x):
        return g.ops.quantize(x, block=(1, None), dtype=g.e5m2, power_of_two=True)

    x = torch.randn(5, 200, device=place)
    for traced, eager in zip(compiled(rows, place)(x), rows(x), strict=True):
        assert traced.dtype == eager.dtype and torch.equal(traced.float(), eager.float())


def test_a_layer_exports_as_custom_ops(place):
    layer, x = Linear(160, 144, device=place).quantized(), torch.randn(48, 160, device=place)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert torch.ops.gemmc.scaled_mm.default in {node.target for node in program.graph.nodes}
    assert torch.equal(program.module()(x[:40]), layer(x[:40]))


def test_an_eager_call_bypasses_the_dispatcher():
    out, (tensors, _) = torch.zeros(5, 64), operands("cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        on_emulator(g.ops.scaled_mm, *tensors, out=out)
        with torch.device("cpu"):
            on_emulator(g.ops.scaled_mm, *tensors, out=torch.nn.Parameter(out, False))
        on_emulator(torch.ops.gemmc.scaled_mm_out, out, *tensors)
    seen = [event.name for event in profile.events() if event.name.startswith("gemmc::")]
    assert seen == ["gemmc::scaled_mm_out"]


@pytest.mark.parametrize("dtype", ["f32", "e4m3", "float16", np.float32, np.dtype("float16")])
def test_every_spelling_of_a_dtype_compiles(dtype):
    def run(*tensors):
        return g.ops.scaled_mm(*tensors, out_dtype=dtype)

    torch.compiler.reset()
    tensors, _ = operands("cpu")
    with g.emulate(sms=8):
        assert bits(tree_leaves(compiled(run, "cpu")(*tensors))) == bits(tree_leaves(run(*tensors)))


def test_each_form_of_a_product_keeps_to_its_dtypes(place):
    ops, (tensors, _) = torch.ops.gemmc, operands(place)
    expected = g.ops.scaled_mm(*tensors, out_dtype=g.e4m3)
    assert bits(ops.scaled_mm_fp8(*tensors)) == bits(expected)
    opcheck(ops.scaled_mm_fp8, tensors, only="test_faketensor")
    for given in (tensors, [x.to("meta") for x in tensors]):
        with pytest.raises(g.ArgumentError, match=r"call `torch\.ops\.gemmc\.scaled_mm_fp8`"):
            ops.scaled_mm(*given, out_dtype=E4M3)
        with pytest.raises(g.ArgumentError, match=r"call `torch\.ops\.gemmc\.scaled_mm`"):
            ops.scaled_mm_fp8(*given, out_dtype=torch.bfloat16)


def test_torch_is_imported_by_its_user_and_the_ops_by_its_tracer():
    program = """if True:
        import sys, gemmc
        assert "torch" not in sys.modules
        import torch
        x, s = torch.ones(64, 256).to(torch.float8_e4m3fn), torch.ones(5, 2)
        run = torch.compile(gemmc.ops.scaled_mm, fullgraph=True, backend="eager")
        with gemmc.emulate():
            assert (run(x[:5], s, x, s[:1]) == 256).all()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@g.kernel
def axpy(x: g.f32[M, N], y: g.f32[M, N], factor: g.f32, shift: g.f32[N] = None, *, BM=8):
    for m in g.work(g.blocks(M, BM)):
        y[m, :] = y[m, :] + factor * x[m, :] + (0 if shift is None else shift[:])


def test_a_users_kernel_becomes_a_custom_op(place):
    op = g.custom_op("tests::axpy", axpy, mutates=["y"], BM=4)
    x, y = torch.ones(5, 64, device=place), torch.ones(5, 64, device=place)
    opcheck(torch.ops.tests.axpy, (x, y.clone(), 2.0, None))

    def twice(x, y):
        op(x, y, 2.0)
        op(x, y, shift=x[0], factor=3.0)
        return y * 2

    assert (compiled(twice, place)(x, y) == 14).all() and (y == 7).all()
    assert (twice(x, y) == 26).all()


def test_a_kernel_with_open_sizes_is_one_op_for_every_m(place, monkeypatch):
    M, K = g.Size("M", dynamic=True), g.Size("K")

    @g.kernel
    def product(a: g.bf16[M, K], b: g.bf16[64, K], out: g.f32[M, 64]):
        for m, n in g.work(g.blocks(M, g.auto(8, 128)), g.blocks(64)):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(a[m, k], b[n, k].T)
            out[m, n] = acc

    op = g.custom_op("tests::product", product, mutates=["out"], batch_invariant=True)
    a, b = (torch.randn(rows, 2048, device=place).bfloat16() for rows in (150, 64))

    def run(a):
        out = a.new_empty(len(a), 64, dtype=torch.float32)
        op(a, b, out)
        return out

    product.precompile(g.bf16[M, 2048], b, g.f32[M, 64], batch_invariant=True)
    monkeypatch.setattr(g.compiler, "compile_for", lambda *_: pytest.fail("it compiled"))
    graph = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    whole = graph(a)
    torch.testing.assert_close(whole, a.float() @ b.float().T, atol=1e-2, rtol=1e-3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(graph(a[:3].clone()), whole[:3])


def test_a_custom_op_must_own_up_to_its_writes():
    x, y = torch.ones(5, 64), torch.ones(5, 64)
    op = g.custom_op("tests::liar", axpy, mutates=["x"], BM=4)
    with pytest.raises(g.ArgumentError, match="writes `y`, so `mutates` must list it"):
        on_emulator(op, x, y, 2.0)
    with pytest.raises(g.ArgumentError, match="takes the arguments x, y, factor, shift"):
        op(x, y)
    assert (y == 1).all()
    for name, keywords, message in [
        ("axpy", {"mutates": ["y"]}, "two identifiers"),
        ("tests::a(Tensor x) -> ()", {"mutates": ["y"]}, "two identifiers"),
        ("tests::a", {"mutates": "y"}, "must list some of x, y, shift"),
        ("tests::a", {"mutates": ["factor"]}, "must list some of"),
        ("tests::a", {"mutates": ["y"], "BN": 1}, "no constant `BN`"),
    ]:
        with pytest.raises(g.ArgumentError, match=message):
            g.custom_op(name, axpy, **keywords)


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before autograd": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False),
}


def every_tracer(test):
    ignored = "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.* deprecated"
    test = pytest.mark.filterwarnings(*ignored)(test)
    return pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)(test)


@every_tracer
def test_every_tracer_records_the_kernels(place, trace):
    layer = Linear(256, 64, device=place).quantized()
    op = g.custom_op("tests::traced", axpy, mutates=["y"], BM=4)

    def run(x):
        y, pair = layer(x), g.ops.quantize(x=x)
        g.ops.scaled_mm(*pair, layer.weight, layer.weight_scale_inv, out=y, accumulate=True)
        op(y.clone(), y, 2.0)
        return y

    first, second = torch.randn(2, 5, 256, device=place)
    assert torch.equal(trace(run, first)(second), run(second))


def bare_kernel(x):
    y = torch.ones(64, 64)
    axpy(x, y, 2.0)
    return y


def drop_in(x):
    y = torch.zeros(64, 64)
    deep_gemm.bf16_gemm_tn(x.bfloat16(), x.bfloat16(), y)
    return y


@every_tracer
@pytest.mark.parametrize("function", [bare_kernel, drop_in])
def test_a_tracer_cannot_miss_a_kernel(trace, function):
    schema = "(Tensor x) -> Tensor"
    wrapped = torch.library.custom_op("tests::wrapped", function, mutates_args=(), schema=schema)
    wrapped.register_fake(torch.empty_like)
    first, second = torch.randn(2, 64, 64)
    with g.emulate(sms=8):
        # Run first, so that the refusal is of a call that is already prepared.
        expected = function(second)
        with pytest.raises(g.ArgumentError, match=r"leave .* out of its graph.*custom_op"):
            trace(function, first)
        assert torch.equal(trace(lambda x: wrapped(x), first)(second), expected)


@every_tracer
def test_every_op_is_traced_whole(place, trace):
    def everything(_):
        return tuple(
            tree_leaves([call.function(*call.arguments, **call.keywords) for call in calls])
        )

    calls, unused = [library_call(name, place) for name in CUSTOM_OPS.values()], torch.ones(1)
    assert bits(trace(everything, unused)(unused)) == bits(everything(unused))


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_kernel_runs_where_nothing_would_replay_without_it():
    def run(x):
        y = x * 3
        axpy(x, y, 2.0)
        return y + 1

    x, array = torch.ones(5, 64), np.ones((5, 64), np.float32)
    with g.emulate(sms=8):
        with FlopCounterMode(display=False):
            assert (run(x) == 6).all()
        assert (torch.compile(run, backend="aot_eager")(x) == 6).all()
        make_fx(lambda x: axpy(array.copy(), array, 2.0) or x + 1)(x)
    assert (array == 3).all()


def test_tensors_with_no_data_give_shapes():
    op = g.custom_op("tests::hollow", axpy, mutates=["y"], BM=4)

    def check(x, layer):
        y = layer(x)
        y.sum().backward()
        op(x.detach(), torch.empty_like(x), 2.0)
        assert y.shape == (5, 64) and layer.weight.grad.shape == (64, 256)

    check(torch.empty(5, 256, device="meta"), Linear(256, 64, device="meta"))
    with FakeTensorMode():
        x = torch.empty(5, 256)
        check(x, Linear(256, 64))
    assert g.ops.quantize(x)[1].shape == (5, 2)


def test_a_meta_operand_cannot_write_a_real_result():
    (a, *rest), _ = operands("cpu")
    with pytest.raises(g.ArgumentError, match="needs one device, but has cpu and meta"):
        g.ops.scaled_mm(a.to("meta"), *rest, out=torch.zeros(5, 64))


def test_autograd_notices_every_write(place):
    (tensors, _), x = operands(place), torch.ones(5, 64, device=place)
    op = g.custom_op("tests::writer", axpy, mutates=["y"], BM=4)
    values = torch.empty(5, 64, dtype=E4M3, device=place)
    wide = torch.ones(64, 64, dtype=torch.bfloat16, device=place)
    for width, write in [
        (64, lambda out: g.ops.scaled_mm(*tensors, out=out)),
        (64, lambda out: torch.ops.gemmc.scaled_mm_out(out, *tensors)),
        (1, lambda out: g.ops.quantize(x, out=(values, out))),
        (1, lambda out: torch.ops.gemmc.quantize_out([values, out], x)),
        (64, lambda out: axpy(x, out, 2.0)),
        (64, lambda out: axpy(x, factor=2.0, y=out)),
        (64, lambda out: deep_gemm.bf16_gemm_nt(wide[:5], wide, out, compiled_dims="n")),
        (64, lambda out: op(x, out, 2.0)),
        (64, lambda out: torch.ops.tests.writer(x, out, 2.0, None)),
    ]:
        saved = torch.ones(5, width, device=place)
        loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            write(saved.clone())
    assert x._version == 0


def exact(*shape, place):
    """Values that quantise exactly in blocks of any shape, as each is 0 or the largest."""
    values = torch.randint(-1, 2, shape, device=place) * 448.0
    return values / 1024


def layers(place, k=160, n=144):
    ours, plain = Linear(k, n, device=place), torch.nn.Linear(k, n, device=place)
    with torch.no_grad():
        plain.weight.copy_(exact(n, k, place=place))
        plain.bias.copy_(exact(n, place=place))
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def results(layer, x, gradient, parameters):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *parameters], gradient)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_linear_has_the_gradients_of_torchs(place, mode):
    ours, plain = layers(place)
    x, gradient = exact(2, 24, 160, place=place), exact(2, 24, 144, place=place)
    run = ours if mode == "eager" else compiled(ours, place, dynamic=True)
    actual = results(run, x, gradient, ours.parameters())
    with torch.compiler.set_stance("fail_on_recompile"):
        shorter = results(run, x[:, :16].contiguous(), gradient[:, :16], [])
    torch.testing.assert_close(shorter, (actual[0][:, :16], actual[1][:, :16]))
    expected = results(plain.double(), x.double(), gradient.double(), plain.parameters())
    torch.testing.assert_close(actual, tuple(e.float() for e in expected), rtol=1e-3, atol=1e-3)


def test_training_compiles_few_kernels_however_long_its_batches(place):
    ours, plain = layers(place, k=128, n=128)

    def train(tokens):
        x, gradient = (exact(tokens, 128, place=place) for _ in range(2))
        actual = results(ours, x.T.contiguous().T, gradient, [ours.weight])
        expected = results(plain.double(), x.double(), gradient.double(), [plain.weight])
        torch.testing.assert_close(actual, tuple(e.float() for e in expected), rtol=1e-3, atol=1e-3)

    def kernels():
        """Those of `scaled_mm` are left out, as their choice depends on the device."""
        return [plan for plan, *_ in runtime._kernels if "quantize" in plan or "gradient" in plan]

    for tokens in (0, 1, 33, 128, 130):
        train(tokens)
    before = kernels()
    for tokens in (34, 35, 37, 40, 131, 133, 134):
        train(tokens)
    assert before and kernels() == before


def test_a_quantized_layer_gives_the_same_results_and_keeps_its_dtypes(place):
    layer = Linear(160, 144, device=place)
    frozen = layer.quantized()
    x, gradient = torch.randn(48, 160, device=place), torch.randn(48, 144, device=place)
    expected = results(layer, x, gradient, [])
    y, x_gradient = results(frozen, x, gradient, [])
    assert torch.equal(y, expected[0])
    # Its backward pass reads the weight as it is stored, so another kernel adds the same products.
    torch.testing.assert_close(x_gradient, expected[1], rtol=0, atol=1e-6)
    exact_y = torch.nn.functional.linear(x, layer.weight, layer.bias)
    assert (expected[0] - exact_y).norm() < 0.05 * exact_y.norm()
    with torch.no_grad():
        assert torch.equal(compiled(frozen, place)(x), expected[0])
        assert torch.equal(frozen(x), expected[0])
        assert torch.equal(frozen(x.view(2, 24, 160)), expected[0].view(2, 24, 144))
        assert frozen(x[:0]).shape == (0, 144)
        with torch.autocast(place, torch.bfloat16):
            assert frozen(x[0]).dtype == torch.bfloat16

    before = {name: value.clone() for name, value in frozen.state_dict().items()}
    frozen.half()
    assert frozen.bias.dtype == torch.half and frozen.weight.dtype == E4M3
    assert torch.equal(frozen.weight_scale_inv, before["weight_scale_inv"])
    frozen.load_state_dict(before)
    with pytest.raises(g.ArgumentError, match=r"`weight` is torch\.float32, and would be rounded"):
        frozen.load_state_dict(before | {"weight": layer.weight})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_scales_survive_loading_and_conversion(place, dtype):
    weight, scale = torch.ones(128, 128).to(E4M3), torch.ones(1, 1).to(dtype)
    layer = QuantizedLinear(weight, scale, torch.ones(128)).to(place)
    layer.load_state_dict(layer.state_dict() | {"weight_scale_inv": torch.tensor([[128]]).byte()})
    for convert in (lambda: layer.type(torch.float16), lambda: layer.to("cpu", torch.bfloat16)):
        convert()
        assert (layer.weight.dtype, layer.weight_scale_inv.dtype) == (E4M3, dtype)
        assert layer.weight_scale_inv.cpu().float() == 2 and layer.bias.element_size() == 2
    for wrong in (torch.int8, torch.float64):
        with pytest.raises(g.ArgumentError, match="would be rounded"):
            layer.load_state_dict({"weight_scale_inv": torch.ones(1, 1, dtype=wrong)}, strict=False)


def test_bad_layers_and_inputs_are_refused():
    weight = torch.zeros(200, 128).to(E4M3)
    with pytest.raises(g.ArgumentError, match="must be an FP8 matrix"):
        QuantizedLinear(weight.float(), torch.ones(2, 1))
    with pytest.raises(g.ArgumentError, match=r"`scale` must be .* \[2, 1\]"):
        QuantizedLinear(weight, torch.ones(1, 1))
    with pytest.raises(g.ArgumentError, match=r"must have shape \[\.\.\., 128\], not \[2, 64\]"):
        QuantizedLinear(weight, torch.ones(2, 1))(torch.ones(2, 64))


@pytest.mark.gpu
def test_a_compiled_layer_replays_in_cuda_graphs():
    layer = Linear(256, 128, device="cuda", dtype=torch.bfloat16).quantized()
    run = compiled(layer, "cuda", mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(16, 256, device="cuda", dtype=torch.bfloat16)
            assert torch.equal(run(x), layer(x))


def test_the_manual(place, monkeypatch):
    monkeypatch.setattr(g, "has_gpu", lambda: place == "cuda")
    run_page("pytorch.md", "python")


def test_eager_calls_keep_no_result_and_share_no_room_between_threads(place):
    layer = Linear(256, 64, device=place).quantized()
    inputs = [torch.randn(2, 256, device=place) for _ in range(2)]
    expected = [
        g.ops.scaled_mm(
            *g.ops.quantize(x),
            layer.weight,
            layer.weight_scale_inv,
            bias=layer.bias,
            out_dtype=x.dtype,
        )
        for x in inputs
    ]

    def decode(x):
        with g.emulate(sms=2):
            return [layer(x) for _ in range(8)]

    with ThreadPoolExecutor(2) as pool:
        for results, one in zip(pool.map(decode, inputs), expected, strict=True):
            assert len({result.data_ptr() for result in results}) == len(results)
            assert all(torch.equal(result, one) for result in results)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_an_eager_call_takes_an_input_of_any_layout(place, format):
    if format == "fp8":
        layer = Linear(256, 64, device=place).quantized()
    else:
        words = torch.randint(2**31, (64, 32), dtype=torch.int32, device=place)
        layer = WeightLinear(g.Weight(words, torch.rand(64, 2, device=place), format="int4"))
    whole = torch.randn(2, 3, 256, device=place).bfloat16()
    # A gradient's path goes through the ops.
    expected = layer(whole.clone().requires_grad_()).detach()
    views = {
        "contiguous": lambda x: x,
        "last tokens": lambda x: x[:, -1:],
        "rows that no one stride reaches": lambda x: x[:, :2],
        "a vector": lambda x: x[1, 2],
        "no rows": lambda x: x[:, :0],
    }
    for name, view in views.items():
        assert torch.equal(layer(view(whole)), view(expected)), name
    with pytest.raises(g.ArgumentError, match="256"):
        layer(whole[..., :128])
    # A plan keeps no weight.
    layer.weight = layer.weight.view(torch.uint8).flip(0).view(layer.weight.dtype)
    assert not torch.equal(layer(whole), expected)
