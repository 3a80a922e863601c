// RUN: gemm-opt --pipe-allocate-registers %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: @producers_follow_the_consumer
// CHECK: pipe.grid {threads = 192 : i64}
// CHECK: pipe.role threads 128 attributes {first_warp = 0 : i64}
// CHECK: pipe.role producer 0 threads 1 attributes {first_warp = 4 : i64}
// CHECK: pipe.role producer 2 threads 1 attributes {first_warp = 5 : i64}
func.func @producers_follow_the_consumer() {
  pipe.grid
  pipe.role threads 128 {
  }
  pipe.role producer 0 threads 1 {
  }
  pipe.role producer 2 threads 1 {
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<256x32xbf16, minor 1, swizzle 64>
!t = tensor<128x256xf32, #pipe.layout<[warp:8, reg:2, lane:8/4], [reg:32, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @large_sum_takes_registers_from_the_producers
// CHECK: pipe.grid {threads = 384 : i64}
// CHECK: pipe.role threads 256 {{.*}} registers = 232
// CHECK: pipe.role producer 0 {{.*}} registers = 40
// CHECK: pipe.copy {{.*}} tied_to_slot
func.func @large_sum_takes_registers_from_the_producers(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  %c0 = arith.constant 0 : i32
  pipe.grid
  %ring = pipe.ring [!x]
  pipe.role threads 256 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d : !t
  }
  pipe.role producer 0 threads 32 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy cp_async %a[%c0, %c0] along [0, 1] to %x : !a, !x
  }
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<128x256xf32, #pipe.layout<[warp:8, reg:2, lane:8/4], [reg:32, lane:4, reg:2]>>
// CHECK-LABEL: @so_do_the_tiles_of_an_epilogue
// CHECK: pipe.role threads 256 {{.*}} registers = 232
func.func @so_do_the_tiles_of_an_epilogue(%out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  pipe.role threads 256 {
    %p = tile.load %out[%c0, %c0] : !out -> !t
    %q = tile.load %out[%c1, %c0] : !out -> !t
    %sum = arith.addf %p, %q : !t
  }
  pipe.role producer 0 threads 1 {
  }
  return
}

// -----

!x = !pipe.buffer<256x32xbf16, minor 1, swizzle 64>
!t = tensor<128x256xf32, #pipe.layout<[warp:8, reg:2, lane:8/4], [reg:32, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @other_split
// CHECK: pipe.role threads 256 {{.*}} registers = 240
// CHECK: pipe.role producer 0 {{.*}} registers = 24
func.func @other_split()
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>, tile.fallback = #tile.fallback<other_register_split>} {
  %ring = pipe.ring [!x]
  pipe.role threads 256 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d : !t
  }
  pipe.role producer 0 threads 1 {
  }
  return
}
