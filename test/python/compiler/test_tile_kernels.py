"""Small kernels in the tile dialect whose results depend on a rule that is easy to break."""

import math

import numpy as np
import pytest
from dsl_support import BF16, E4M3, assert_exact, small_integers

import gemmc as g
from gemmc import compiler, runtime

NAMES = {np.dtype(np.float32): "f32", np.dtype(np.int32): "i32"}
NAMES |= {np.dtype(BF16): "bf16", np.dtype(E4M3): "f8E4M3FN"}


def run(body, *, before="", items="%c1", schedule="", seeds=1, **arguments):
    """Yields the arguments after a run with each seed. Array `x` has the types !x and !tx."""
    lines, parameters = [], []
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            spelling = "x".join([*map(str, value.shape), NAMES[value.dtype]])
            lines += [f"!{name} = memref<{spelling}>", f"!t{name} = tensor<{spelling}>"]
        parameters.append(f"%{name}: {'i32' if isinstance(value, int) else '!' + name}")
    lines.append(f"func.func @test({', '.join(parameters)})")
    lines.append(f"attributes {{tile.schedule = #tile.schedule<{schedule}>}} {{")
    lines += [f"%c{number} = arith.constant {number} : i32" for number in (0, 1, 4, 128)]
    lines += [before, f"tile.work (%i) in ({items}) {{", body, "}", "return", "}"]
    kernel = runtime.load(compiler.compile_source("\n".join(lines), cubin=False))
    for seed in range(seeds):
        copies = [v.copy() if isinstance(v, np.ndarray) else v for v in arguments.values()]
        with g.emulate(sms=2, seed=seed):
            kernel.launch(runtime.bind(*copies))
        yield copies


def numbered(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("stored", ["turned", "sum"])
def test_update_in_place_that_moves_elements_between_threads(stored):
    body = f"""
        %old = tile.load %x[%c0, %c0] : !x -> !tx
        %turned = tile.transpose %old [1, 0] : !tx -> !tx
        %sum = arith.addf %old, %turned : !tx
        tile.store %{stored}, %x[%c0, %c0] : !tx, !x"""
    old = numbered(64, 64)
    for (x,) in run(body, x=old, schedule='transfers = {arg0 = "direct"}', seeds=4):
        assert_exact(x, old.T if stored == "turned" else old + old.T)


def test_every_warp_reads_a_state_before_it_is_updated():
    body = """
        %old = tile.load %state[%c0, %c0] : !state -> !tstate
        %new = arith.addf %old, %old : !tstate
        tile.store %new, %state[%c0, %c0] : !tstate, !state
        %wide = tile.broadcast %old : !tstate -> !tout
        tile.store %wide, %out[%c0, %c0] : !tout, !out"""
    for state, out in run(body, state=numbered(1, 1) + 3, out=numbered(4, 1024), seeds=4):
        assert state.item() == 6
        assert_exact(out, np.full((4, 1024), 3))


def test_each_trip_updates_its_own_tile():
    body = """
        scf.for %trip = %c0 to %c4 step %c1 : i32 {
          %start = arith.muli %trip, %c128 : i32
          %old = tile.load %x[%start] : !x -> tensor<128xf32>
          %new = arith.addf %old, %old : tensor<128xf32>
          tile.store %new, %x[%start] : tensor<128xf32>, !x
        }"""
    [(x,)] = run(body, x=numbered(500))
    assert_exact(x, 2 * numbered(500))


@pytest.mark.parametrize("undefined", ["divsi %i, %c0", "remui %i, %c0", "shli %i, %c128"])
def test_an_undefined_index_is_still_checked_against_the_bounds(undefined):
    body = f"""
        %index = arith.{undefined} : i32
        %ones = arith.constant dense<1.0> : !tx
        tile.store %ones, %x[%index] : !tx, !x"""
    [(x,)] = run(body, x=np.zeros(64, np.float32))
    assert set(x) <= {0, 1}


def test_a_constant_saturates_in_fp8_as_data_does():
    body = """
        %large = arith.constant dense<1000.0> : tensor<64xf32>
        %narrow = arith.truncf %large : tensor<64xf32> to !tx
        tile.store %narrow, %x[%c0] : !tx, !x"""
    [(x,)] = run(body, x=np.zeros(64, E4M3))
    assert_exact(x, np.full(64, 448.0))


def test_the_host_divides_by_an_argument_to_count_the_work():
    before = "%size = tile.dim %x, 0 : !x\n%items = arith.ceildivsi %size, %each : i32"
    body = """
        %one = arith.constant dense<1> : tensor<1xi32>
        tile.store %one, %x[%i] : tensor<1xi32>, !x"""
    [(x, _)] = run(body, before=before, items="%items", x=np.zeros(10, np.int32), each=3)
    assert_exact(x, np.arange(10) < 4)


def test_a_dot_leaves_its_accumulator_as_it_was():
    body = """
        %operand = tile.load %x[%c0, %c0] : !x -> !tx
        %acc = tile.load %c[%c0, %c0] : !c -> !tc
        %sum = tile.dot %operand, %operand, %acc : !tx, !tx -> !tc
        %product = arith.mulf %sum, %acc : !tc
        tile.store %product, %c[%c0, %c0] : !tc, !c"""
    rng = np.random.default_rng(0)
    x, c = small_integers(rng, (64, 64), BF16), small_integers(rng, (64, 64), np.float32)
    [(_, result)] = run(body, x=x, c=c)
    assert_exact(result, (x.astype(float) @ x.astype(float).T + c) * c)


@pytest.mark.parametrize(
    ("op", "shape", "expected"),
    [
        ("reshape %whole", (3, 256), lambda x: x.reshape(256, 3)),
        ("slice %whole dim 1 at 4", (1, 2048), lambda x: x[:, 4:1028]),
    ],
    ids=["reshape", "slice"],
)
def test_rearranging_a_large_tile_across_threads(op, shape, expected):
    body = f"""
        %whole = tile.load %x[%c0, %c0] : !x -> !tx
        %moved = tile.{op} : !tx -> !ty
        tile.store %moved, %y[%c0, %c0] : !ty, !y"""
    x = numbered(*shape)
    [(_, y)] = run(body, x=x, y=np.zeros(expected(x).shape, np.float32))
    assert_exact(y, expected(x))


def test_a_tile_that_few_threads_can_share_warns():
    body = """
        %all = tile.load %x[%c0] : !x -> !tx
        tile.store %all, %y[%c0] : !tx, !y"""
    # The store ends before `y` does, so the tile cannot be padded.
    with pytest.warns(UserWarning, match="only 1 of 128 threads can share this tile"):
        [(x, y)] = run(body, x=numbered(125), y=np.zeros(126, np.float32))
    assert_exact(y, np.append(x, 0))


@pytest.mark.parametrize("rows", [0, 128, 512])
def test_an_mma_carries_its_slot_into_the_next_trip(rows):
    def start(name, row):
        return f"""
            %x{name} = tile.load %x[{row}, %c0] : !x -> !tw
            %w{name} = tile.load %w[%c0, %c0] : !w -> !tw
            %{name} = tile.dot_start %x{name}, %w{name} : !tw, !tw -> !tile.in_flight<!tout>"""

    body = f"""
        %zero = arith.constant dense<0.0> : !tout
        {start("first", "%c0")}
        %last, %most = scf.for %row = %c0 to %rows step %c128
            iter_args(%running = %first, %sum = %zero) -> (!tile.in_flight<!tout>, !tout) : i32 {{
          %part = tile.dot_await %running : !tout
          %more = arith.addf %sum, %part : !tout
          %below = arith.addi %row, %c128 : i32
          {start("next", "%below")}
          scf.yield %next, %more : !tile.in_flight<!tout>, !tout
        }}
        %rest = tile.dot_await %last : !tout
        %all = arith.addf %most, %rest : !tout
        tile.store %all, %out[%c0, %c0] : !tout, !out"""
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, (640, 64), BF16), small_integers(rng, (64, 64), BF16)
    [(_, _, out, _)] = run(body, x=x, w=w, out=numbered(64, 64), rows=rows)
    taken = x.astype(float).reshape(5, 128, 64)[: rows // 128 + 1, :64].sum(0)
    assert_exact(out, taken @ w.astype(float).T)
