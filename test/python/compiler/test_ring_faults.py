"""Each fault of a ring that the verifiers refuse is real: forced past them, the emulator objects.

test/Verify has the verifiers' own tests, with their messages.
"""

import subprocess

import numpy as np
import pytest
from dsl_support import BF16

import gemmc as g
from gemmc import compiler, runtime
from gemmc.compiler import _tools

# A correct kernel with its counts written out. Each fault changes it in one place.
KERNEL = """
!a = memref<128x256xbf16>
!b = memref<64x256xbf16>
!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!share = !pipe.buffer<16x64xf32, minor 1, swizzle 128>
#rows = #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>
!t = tensor<64x64xf32, #rows>
!f = !tile.in_flight<!t>
func.func @ring(%a: !a {tile.name = "a"}, %b: !b {tile.name = "b"},
                %out: !out {tile.name = "out"}, %n: i32) attributes {
    tile.schedule = #tile.schedule<warpgroups = 1, cluster = [2], dependent_launch = true>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c32 = arith.constant 32 : i32
  %c64 = arith.constant 64 : i32
  %rank = pipe.cluster_rank 0
  %m = arith.muli %rank, %c64 : i32
  %once = arith.cmpi eq, %n, %c1 : i32
  pipe.grid at_most %c1
  %bmap = pipe.tensor_map %b order [1, 0] box [32, 32] swizzle 64 : !b
  %omap = pipe.tensor_map %out order [1, 0] box [16, 32] swizzle 128 : !out
  %staging = pipe.staging warps 1 buffers 1 bytes 4096
  %ring = pipe.ring [!x, !x] depth 2 multicast {full_arrivals = 33, empty_arrivals = 8}
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    pipe.grid_wait // of b
    scf.for %i = %c0 to %n step %c1 : i32 {
      %k = arith.muli %i, %c32 : i32
      %tma = pipe.acquire %ring producer 0 {bytes = 4096}
      %w = pipe.field %ring[%tma] 1 : !x
      pipe.copy multicast %b[%c0, %k] along [0, 1] map %bmap to %w {axis = 0} : !b, !x
      pipe.publish %ring[%tma]
    }
    pipe.drain %ring
  }
  pipe.role producer 1 threads 32 attributes {first_warp = 5} {
    pipe.grid_wait // of a
    scf.for %j = %c0 to %n step %c1 : i32 {
      %k = arith.muli %j, %c32 : i32
      %own = pipe.acquire %ring producer 1 {bytes = 0}
      %x = pipe.field %ring[%own] 0 : !x
      pipe.copy cp_async %a[%m, %k] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%own]
    }
  }
  pipe.role threads 128 attributes {first_warp = 0} {
    %zero = arith.constant dense<0.0> : !t
    pipe.grid_wait // of out
    %sum = scf.for %step = %c0 to %n step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring fence
      %x = pipe.field %ring[%slot] 0 : !x
      %w = pipe.field %ring[%slot] 1 : !x
      %mma = pipe.mma.start %x[0, 0], %w[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %mma pending 0 : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    pipe.staged_store %sum, %out[%m, %c0] along [0, 1] through %staging as !share
        map %omap : !t, !out
  }
  return
}
"""

RELEASE, DRAIN = "pipe.release %ring[%slot]", "pipe.drain %ring"
COPY = "pipe.copy multicast %b[%c0, %k] along [0, 1] map %bmap to %w {axis = 0} : !b, !x"
TURN = "%more = pipe.wait %ring pipe.release %ring[%more]"
# The compiler adds a forwarder, which takes warp 5.
BY_DSM = {"copy multicast": "copy dsm", "first_warp = 5": "first_warp = 6"}

HANGS = {
    "too many full arrivals": {"full_arrivals = 33": "full_arrivals = 34"},
    "too many bytes": {"{bytes = 4096}": "{bytes = 8192}"},
    "never released": {RELEASE: ""},
    "never published": {"pipe.publish %ring[%own]": ""},
    "released on one side": {RELEASE: f"scf.if %once {{ {RELEASE} }}"},
    "two turns an iteration": {RELEASE: f"{RELEASE} {TURN}"},
    "one turn more": {"pipe.staged_store": f"{TURN} pipe.staged_store"},
    "other bounds": {"%i = %c0": "%i = %c1"},
    "no producer": {
        "%ring = ": "%other = pipe.ring [!x] depth 1 %ring = ",
        "// of out": TURN.replace("%ring", "%other"),
    },
}
RACES = {
    "too few full arrivals": {"full_arrivals = 33": "full_arrivals = 1"},
    "too few empty arrivals": {"empty_arrivals = 8": "empty_arrivals = 4"},
    "no fence": {" fence": ""},
    "released under the MMA": {RELEASE: "", "%part =": f"{RELEASE} %part ="},
    "released before the MMA": {RELEASE: "", "%mma =": f"{RELEASE} %mma ="},
    "filled twice": {COPY: f"{COPY} {COPY}"},
    "private ring": {"2 multicast": "2", "empty_arrivals = 8": "empty_arrivals = 4"},
    "iterations differ by CTA": {"= %c0 to %n": "= %rank to %n"},
    "not drained": {DRAIN: ""},
    "not drained after dsm": BY_DSM | {DRAIN: ""},
    "no wait for the previous kernel": {"pipe.grid_wait // of a": ""},
}


def changed(changes):
    text = KERNEL
    for old, new in changes.items():
        assert old in text, old
        text = text.replace(old, new)
    return text


def run(bundle):
    kernel = runtime.load(bundle)
    a, b = np.ones((128, 256), BF16), np.ones((64, 256), BF16)
    for iterations in range(8):
        out = np.zeros((128, 64), np.float32)
        with g.emulate(seed=iterations):
            kernel.launch(runtime.bind(a, b, out, iterations))
        yield iterations, out


@pytest.mark.parametrize("changes", [{}, BY_DSM], ids=["multicast", "dsm"])
def test_the_kernel_is_right(changes):
    for iterations, out in run(compiler.compile_source(changed(changes), cubin=False)):
        assert (out == 32 * iterations).all()


@pytest.mark.parametrize("fault", [*HANGS, *RACES])
def test_the_emulator_objects_to_what_the_verifiers_refuse(fault, tmp_path):
    text = changed((HANGS | RACES)[fault])
    with pytest.raises(g.CompileError, match="error: "):
        compiler.compile_source(text, cubin=False)

    options = ["--emit=bundle", "--no-cubin", "--unsafe-skip-verifiers", "-o", tmp_path]
    subprocess.run([_tools.find_tool("gemm-opt"), "-", *options], input=text.encode(), check=True)
    ptx, plan = ((tmp_path / name).read_text() for name in ("kernel.ptx", "plan.json"))
    with pytest.raises(g.EmulationError, match="deadlock" if fault in HANGS else None):
        list(run(compiler.Bundle(ptx, plan, "", None)))
