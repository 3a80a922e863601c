// MMAs that do not fit in the consumer's registers are itemised, and ptxas objects to them too.
// REQUIRES: ptxas
// RUN: split-file %s %t
// RUN: cat %t/types %t/roomy %t/body | %accepted
// RUN: cat %t/types %t/three-ctas %t/body > %t.in
// RUN: cat %t.in | %rejected=SINGLE
// RUN: not gemm-opt %t.in --unsafe-skip-verifiers --emit=ptx 2>&1 | FileCheck %s --check-prefix=C7602
// RUN: cat %t/types %t/two-ctas %t/body | %rejected=TIGHT
// RUN: cat %t/types %t/two-ctas %t/body | %ptxas-objects=C7512

// TIGHT: error: each consumer thread needs 138 registers while its MMAs run, but the limit is 128
// TIGHT: note: 56 registers: the result of this MMA, of 64 x 112
// TIGHT: note: 56 registers: the result of this MMA, of 64 x 112
// TIGHT: note: 26 registers: the least that ptxas needs beside them
// TIGHT: note: ptxas would spill, or run every wgmma of this kernel one at a time (C7511 or C7512)
// SINGLE: error: one wgmma of this MMA needs 56 + 26 registers, but with 24 warps on an SM a thread starts with 80
// C7602: ptxas objects: (C7602)
// C7512: (C7512)

//--- types
!a = memref<112x32xbf16>
!out = memref<64x112xf32>
!x = !pipe.buffer<112x32xbf16, minor 1, swizzle 64>
!t = tensor<64x112xf32>
!f = !tile.in_flight<!t>
//--- roomy
#schedule = #tile.schedule<warpgroups = 1, ctas_per_sm = 1, dependent_launch = false>
#registers = 248
//--- two-ctas
#schedule = #tile.schedule<warpgroups = 1, ctas_per_sm = 2, dependent_launch = false>
#registers = 128
//--- three-ctas
#schedule = #tile.schedule<warpgroups = 1, ctas_per_sm = 3, dependent_launch = false>
#registers = 80
//--- body
func.func @pair(%a: !a, %out: !out, %n: i32) attributes {tile.schedule = #schedule} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  pipe.grid at_most %c1
  %ring = pipe.ring [!x] depth 1
  pipe.role producer 0 threads 1 attributes {first_warp = 7, registers = #registers} {
    %slot = pipe.acquire %ring producer 0
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  pipe.role threads 128 attributes {first_warp = 0, registers = #registers} {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %e = pipe.mma.start %x[8, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %p = pipe.mma.await %d : !t
    %q = pipe.mma.await %e : !t
    pipe.release %ring[%slot]
    %sum = arith.addf %p, %q : !t
    tile.store %sum, %out[%c0, %c0] : !t, !out
  }
  return
}
