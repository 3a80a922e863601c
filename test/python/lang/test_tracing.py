"""What tracing prints and what it refuses. Nothing here needs the compiler."""

import contextlib
import inspect
import math
import operator
import re

import numpy as np
import pytest
from dsl_support import E4M3, K, M, N, embedded

import gemmc as g
from gemmc import bf16, e4m3, f32, i32
from gemmc.jit import _kernel

REFUSED = []


def refused(message):
    """Registers a body for the work loop, which must be refused at the line marked `# here`."""
    return lambda body: REFUSED.append(pytest.param(body, message, id=body.__name__))


def test_a_method_of_numpy_gets_its_spelling_here():
    @g.kernel
    def kernel(x: f32[64], out: bf16[64]):
        for _ in g.work(1):
            out[:] = x[:].astype(bf16)

    with pytest.raises(AttributeError, match=r"a tile has no `astype`; write `x.to\(dtype\)`"):
        kernel.mlir(f32[64], bf16[64])


@refused("Python cannot branch")
def branch(x, m, n):
    if x[0, 0] > 0:  # here
        pass


@refused("Python needs a number here")
def python_loop_over_a_dynamic_size(x, m, n):
    range(M)  # here


@refused("Python needs a number here")
def python_mathematics(x, m, n):
    math.exp(x[0, 0])  # here


@refused("a block's coordinates are its `.indices`")
def blocks_compared(x, m, n):
    g.where(m == n, 1.0, 0.0)  # here


@refused("a block's coordinates are its `.indices`")
def block_compared_with_a_number(x, m, n):
    g.where(m < 5, 1.0, 0.0)  # here


@refused("index a tensor to load a tile of it")
def tensor_compared(x, m, n):
    g.where(x != 0, 1.0, 0.0)  # here


@refused("NumPy cannot work on a tile")
def numpy_function(x, m, n):
    np.where(x[m, n] > 0, 1, 0)  # here


@refused("NumPy cannot work on a tile; use gemmc's functions, as in `g.exp(x)`")
def numpy_ufunc(x, m, n):
    np.exp(x[m, n])  # here


@refused("a block cannot be indexed; a block's coordinates are its `.indices`")
def block_indexed(x, m, n):
    n[None, :]  # here


@refused("a loop gives blocks if")
def accumulator_of_a_loops_index(x, m, n):
    for k in g.steps(N):
        g.accumulator(m, k)  # here


@refused("not i64[64]; convert it with `.to(g.i32)`")
def index_of_64_bits(x, m, n):
    x[g.iota(64).to(g.i64), n]  # here


@refused("as in `x.reshape(m, -1, 2)[:, :, 0]`")
def slice_with_a_step(x, m, n):
    x[m, n][:, ::2]  # here


@refused("reduce it to one element")
def row_into_a_scalar(x, m, n):
    g.var(0.0).set(x[m, n].sum(axis=0))  # here


@refused("only a tile of one element is a scalar")
def item_of_many(x, m, n):
    x[m, n].item()  # here


@refused("needs an `axis`")
def cumsum_of_a_matrix(x, m, n):
    x[m, n].cumsum()  # here


@refused("`histogram` takes a tile of i32")
def histogram_of_floats(x, m, n):
    g.histogram(x[m, n], 8)  # here


@refused("differ only along dimension 0")
def concat_of_misfits(x, m, n):
    g.concat([x[m, n], x[m, n][:, :2]])  # here


@refused("takes a tensor, an index and a value")
def atomic_on_a_tile(x, m, n):
    g.atomic_add(x[m, n], (m, n), 1.0)  # here


@refused("`holds` must be the whole test of a `while`")
def holds_as_a_branch(x, m, n):
    if g.holds(m.start > 0):  # here
        x[m, n] = 0.0


@refused("this loop changes no variable")
def endless_loop(x, m, n):
    while g.holds(m.start > 0):  # here
        x[m, n] = 0.0


@refused("`x` is a tensor, and is rebound")
def tensor_rebound(x, m, n):
    for k in g.steps(N, 8):
        x = x[m, k]  # here


@refused("this value is used outside the loop that made it")
def escaping_value(x, m, n):
    for k in g.steps(N, 8):
        last = x[m, k]
    last + 1  # here


@refused("this block is used outside the loop that made it")
def escaping_block(x, m, n):
    for k in g.steps(N, 8):  # noqa: B007
        pass
    x[m, k]  # here


@refused("this variable is used outside the conditional that made it")
def escaping_variable(x, m, n):
    with g.when(m.index == 0):
        total = g.var(0)
    total += 1  # here


@refused("`total` is from outside this loop and is changed inside it")
def rebound_tile(x, m, n):
    total = g.full((m, 8), 0.0)
    for k in g.steps(N, 8):
        total += x[m, k]  # here


@refused("An integer index drops its dimension")
def dot_of_columns(x, m, n):
    for k in g.steps(N):
        g.dot(x[m, k], x[n, k].T)  # here


@refused("`total` is a variable, and is rebound; change it in place")
def rebound_variable(x, m, n):
    total = g.accumulator(m, 8)
    for k in g.steps(N, 8):
        total = total + x[m, k]  # here


@refused("`count` is from outside this loop")
def python_counter(x, m, n):
    count = 0
    for _ in g.steps(N, 8):  # here
        count += 1  # noqa: SIM113


@refused("`parts` is from outside this loop")
def changed_list(x, m, n):
    parts = [x[m, n]]
    for _ in g.steps(4):
        parts[0] = parts[0] * 2  # here


@refused("`factor` is from outside this conditional")
def rebound_under_a_condition(x, m, n):
    factor = 1.0
    with g.when(m.index == 0):  # here
        factor = 2.0
    x[m, n] * factor


@refused("this loop is left before its end")
def broken_loop(x, m, n):
    for _ in g.steps(N, 8):  # here
        break


@refused("this loop is left before its end")
def return_from_a_loop(x, m, n):
    for _ in g.steps(N, 8):  # here
        return


@refused("this loop is left before its end")
def exception_from_a_loop(x, m, n):
    with contextlib.suppress(KeyError):
        for _ in g.steps(N, 8):  # here
            raise KeyError


@refused("cannot stand under `when`")
def conditional_continue(x, m, n):
    for k in g.steps(N):
        with g.when(k == 0):
            continue  # here


@refused("write `with when(...):`")
def if_when(x, m, n):
    if g.when(m.index == 0):  # here
        pass


@refused("must stand alone in a `for` statement")
def enumerated_loop(x, m, n):
    for _ in enumerate(g.steps(N, 8)):  # here
        pass


@refused("must be the outermost traced loop")
def nested_work_loop(x, m, n):
    for _ in g.work(2):  # here
        pass


@refused("to loop in order, use `steps`")
def loop_over_blocks(x, m, n):
    for _ in g.blocks(N, 8):  # here
        pass


@refused("cannot broadcast f32[64, 32] with f32[64, 8]")
def shapes_that_differ(x, m, n):
    x[m, n] + x[m, :8]  # here


@refused("cannot broadcast f32[64, 32] to the shape [64, 8]")
def store_of_another_shape(x, m, n):
    x[m, :8] = x[m, n]  # here


@refused("the variable holds i32, not 0.5")
def fraction_in_an_integer(x, m, n):
    g.var(0).set(0.5)  # here


@refused("an index into `x` must be a block or i32, not f32")
def float_index(x, m, n):
    x[x[0, 0], n]  # here


@refused("`x` has 2 dimensions, but gets 3 indices")
def too_many_indices(x, m, n):
    x[m, n, 0]  # here


@refused("a slice of dimension 0 of `x` has no static size")
def slice_of_a_dynamic_size(x, m, n):
    x[:, n]  # here


@refused("index a tensor to load a tile of it")
def arithmetic_on_a_tensor(x, m, n):
    g.exp(x)  # here


@refused("4294967296 does not fit in i32")
def wide_literal(x, m, n):
    m.index + 2**32  # here


@refused("convert with `.to`, or give `dot` `tf32=True`")
def dot_of_f32(x, m, n):
    g.dot(x[m, n], x[m, n].T)  # here


@refused("weights of N x K need `.T`")
def square_weights_not_transposed(x, m, n):
    for k in g.steps(N, 32):
        g.dot(x[m, k].to(bf16), x[n, k].to(bf16))  # here


@refused("is read while its MMA is still running")
def arithmetic_in_flight(x, m, n):
    tile = x[m, n].to(bf16)
    g.dot_start(tile, tile.T) * 2  # here


@refused("whose place was lost in a `reshape`")
def reduction_over_lost_padding(x, m, n):
    x[m, n].reshape(-1).max()  # here


@refused("does not start and end at multiples of 64")
def block_smaller_than_its_group(x, m, n):
    n // 64  # here


@refused("no argument of this call gives the size K")
def unknown_size(x, m, n):
    g.steps(K, 8)  # here


@g.kernel
def calls(x: f32[M, N], *, BODY):
    for m, n in g.work(g.blocks(M, 64), g.blocks(N, 32)):
        BODY(x, m, n)


@pytest.mark.filterwarnings("ignore:.*runs over N, but indexes")
@pytest.mark.parametrize(("body", "message"), REFUSED)
def test_refused_at_the_authors_line(body, message):
    lines, first = inspect.getsourcelines(body)
    (line,) = (first + i for i, text in enumerate(lines) if text.endswith("# here\n"))
    with pytest.raises(g.CompileError) as refusal:
        calls.mlir(f32[100, 100], BODY=body)
    heading, source, caret, *notes = str(refusal.value).splitlines()
    assert heading.startswith(f"{__file__}:{line}:") and message in heading
    assert source.endswith("# here") and caret.strip() == "^"
    assert "note: called from here" in notes[0]


def test_a_function_of_pytorch_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(g.CompileError, match=r"PyTorch cannot work on a tile.*`g.tanh\(x\)`"):
        calls.mlir(f32[64, 64], BODY=lambda x, m, n: torch.tanh(x[m, n]))


OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift eq ne lt le gt ge"


@pytest.mark.parametrize("name", OPERATORS.split())
def test_a_scalar_of_numpy_is_a_number(name):
    def trace(number):
        return calls.mlir(
            f32[64, 64], BODY=lambda x, m, n: getattr(operator, name)(number, m.indices)
        )

    assert trace(np.int32(3)) == trace(3)


def test_a_transposed_argument_is_named():
    @g.kernel
    def kernel(x: f32[M, K], w: f32[N, K]):
        for _ in g.work(1):
            pass

    with pytest.raises(g.ArgumentError, match="would agree if `w` were transposed"):
        kernel.mlir(f32[4, 8], f32[8, 16])
    with pytest.raises(g.ArgumentError, match=r"from `x`\)$"):
        kernel.mlir(f32[4, 8], f32[7, 16])


def test_names_may_be_used_again_where_nothing_is_carried():
    def body(x, m, n):
        totals = [g.accumulator(m, 8) for _ in range(2)]
        for count in (1, 2):
            for k in g.steps(N, 8):
                tile, half = x[m, k], 0.5
                for i in range(count):
                    totals[i] += tile * half

    assert re.findall(r"iter_args\((.*?)\)", calls.mlir(f32[64, 64], BODY=body))[1].count("=") == 2


def test_items_of_work_share_no_variable():
    @g.kernel
    def counted(x: i32[N]):
        count = g.var(0)
        for _ in g.work(N):
            count += 1

    with pytest.raises(g.CompileError, match="items of `work` are independent"):
        counted.mlir(i32[4])


def test_a_call_chain_becomes_a_callsite():
    text = calls.mlir(f32[64, 64], BODY=lambda x, m, n: g.exp(x[m, n]))
    alias = re.search(r"math\.exp .* loc\((#loc\d+)\)", text)[1]
    line = inspect.currentframe().f_lineno - 2
    assert f'{alias} = loc(callsite("{__file__}":{line}:' in text


def test_adding_a_dot_to_a_variable_is_one_operation():
    def body(x, m, n):
        acc, tile = g.accumulator(m, m), x[m, n].to(bf16)
        acc += g.dot(tile, tile.T)

    text = calls.mlir(f32[64, 64], BODY=body)
    assert text.count("tile.dot ") == 1
    assert "addf" not in text and "transpose" not in text


def test_equal_constants_of_different_types_are_different_kernels():
    keys = {_kernel._constants_key({"X": x}) for x in (1, 1.0, True, 0.0, -0.0, (1,), (1.0,))}
    assert len(keys) == 7


def test_caches_are_bounded():
    cache = {}
    for key in range(3 * _kernel._CACHE_ENTRIES):
        _kernel.remember(cache, key, None)
    assert 0 < len(cache) <= _kernel._CACHE_ENTRIES


def floats(*shape, order="C"):
    return np.zeros(shape, np.float32, order)


@pytest.mark.parametrize(
    ("x", "memref", "alignment"),
    [
        (floats(5, 8), "?x8xf32, strided<[8, 1]>", 16),
        (floats(1, 8), "?x8xf32, strided<[8, 1]>", 16),
        (floats(8, 1).T, "?x8xf32, strided<[8, 1]>", 16),
        (embedded(floats(1, 8), after=3), "?x8xf32, strided<[8, 1]>", 16),
        (embedded(floats(1, 8), after=4), "?x8xf32, strided<[12, 1]>", 16),
        (embedded(floats(5, 8), before=2), "?x8xf32, strided<[10, 1]>", 8),
        (floats(8, 3, order="F"), "?x3xf32, strided<[1, ?]>", 16),
        (floats(7, 3, order="F"), "?x3xf32, strided<[1, ?]>", 4),
        (floats(8, 3, order="F")[:1], "?x3xf32, strided<[1, ?]>", 16),
        (floats(7, 1), "?x1xf32, strided<[1, 4]>", 16),
        (floats(1, 1), "?x1xf32, strided<[1, 4]>", 16),
        (np.broadcast_to(floats(8), (5, 8)), "?x8xf32, strided<[0, 1]>", 16),
        (floats(0, 8), "0x8xf32, strided<[?, ?]>", 4),
    ],
)
def test_what_is_assumed_of_a_layout(x, memref, alignment):
    text = calls.mlir(x, BODY=lambda x, m, n: None)
    assert f'memref<{memref}> {{tile.name = "x", tile.align = {alignment}}}' in text


@g.kernel
def related(
    x: g.constant(e4m3[M, K], when="FIXED"),
    scales: f32[g.cdiv(M, 2), K // g.Size("BLOCK")],
    count: i32,
    *,
    BLOCK=4,
    FIXED=False,
):
    for _ in g.work(count):
        pass


def test_dynamic_relations_and_promises_reach_the_ir():
    text = related.mlir(e4m3[5, 8], f32[3, 2], 1)
    assert '"must have cdiv(M, 2) elements along dimension 0" for "scales"' in text
    assert "tile.constant" not in text
    assert "tile.constant" in related.mlir(e4m3[5, 8], f32[3, 1], 1, BLOCK=8, FIXED=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"BLOCK": 8}, "`scales` must have shape [cdiv(M, 2), (K // BLOCK)] = [3, 1], not [3, 2]"),
        ({"count": 1.5}, "`count` must be an integer, but is a float"),
        ({"x": None}, "`x` must be a tensor, but is None"),
        ({"BM": 1}, "`related` got an unexpected keyword argument 'BM'"),
        ({"FIXED": []}, "the constant `FIXED` must be hashable"),
        ({"schedule": {"stages": 2}}, "`schedule` must be a gemmc.Schedule"),
        ({"schedule": g.Schedule(transfers={"y": "tma"})}, "the kernel's tensors are x, scales"),
    ],
)
def test_bad_calls_are_refused(change, message):
    arguments = {"x": np.zeros((5, 8), E4M3), "scales": floats(3, 2), "count": 1} | change
    with g.emulate(), pytest.raises(g.ArgumentError, match=re.escape(message)):
        related(**arguments)


def test_bad_definitions_are_refused():
    def unannotated(x):
        pass

    def underdetermined(x: f32[2 * N]):
        pass

    def reserved(x: f32[N], *, num_sms=1):
        pass

    def idle(x: "f32[N]"):
        pass

    for function, message in [
        (unannotated, "annotate `x` as a tensor"),
        (underdetermined, "the shape of `x` needs N"),
        (reserved, "`num_sms` is an option of every call"),
        (idle, "`idle` has no `work` loop"),
    ]:
        with pytest.raises(g.CompileError, match=message):
            g.kernel(function).mlir(f32[4])


def test_the_language_works_only_inside_a_kernel():
    with pytest.raises(g.CompileError, match="only inside a function decorated"):
        g.iota(4)


def test_facts_about_scalars_stay_small():
    """Both the known factor and the formula of `h` would otherwise double at each step."""

    @g.kernel
    def kernel(x: f32[M], seed: i32):
        first, second = seed * 6, seed * 6
        for _ in range(200):
            first, second = first * first, second * second
        for m in g.work(g.blocks(first, 8)):
            x[m] = x[g.span(0, 8, stop=second)]
        assert first._multiple == 2**31
        assert first._formula == second._formula
        assert len(first._formula) == 16

    kernel.mlir(f32[9], 3)
