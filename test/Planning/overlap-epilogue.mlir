// RUN: gemm-opt --pipe-overlap-epilogue %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!half = tensor<64x32xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:4, lane:4, reg:2]>>
// CHECK-LABEL: @each_piece_is_stored_under_the_mma_that_replaces_it
// CHECK: %[[LAST:.*]]:3 = pipe.work {{.*}} iter_args(%[[ANY:[^ ]*]] = %false{{[^,]*,[^,]*}}, %[[OLD:[^ ]*]] =
// CHECK-SAME: tile.chosen = #tile.schedule<overlap_epilogue = true>
// CHECK: pipe.mma.start
// CHECK: tile.slice %[[OLD]] dim 1 at 0
// CHECK: tile.store {{.*}} when %[[ANY]]
// CHECK: pipe.mma.await
// CHECK: pipe.mma.start
// CHECK: tile.slice %[[OLD]] dim 1 at 32
// CHECK: tile.store {{.*}} when %[[ANY]]
// CHECK: scf.for %{{.*}} = %c1_i32
// CHECK-NOT: tile.store
// CHECK: pipe.yield %true
// CHECK-COUNT-2: tile.store {{.*}} when %[[LAST]]#0
func.func @each_piece_is_stored_under_the_mma_that_replaces_it(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %c32 = arith.constant 32 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n {
    %sum = scf.for %k = %c0 to %c8 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %old0 = tile.slice %acc dim 1 at 0 : !t -> !half
      %d0 = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !tile.in_flight<!half>
      %part0 = pipe.mma.await %d0 : !half
      %new0 = arith.addf %old0, %part0 : !half
      %old1 = tile.slice %acc dim 1 at 32 : !t -> !half
      %d1 = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !tile.in_flight<!half>
      %part1 = pipe.mma.await %d1 : !half
      %new1 = arith.addf %old1, %part1 : !half
      pipe.release %ring[%slot]
      %next = tile.concat %new0, %new1 dim 1 : !half, !half -> !t
      scf.yield %next : !t
    }
    %left = tile.slice %sum dim 1 at 0 : !t -> !half
    tile.store %left, %out[%item, %c0] : !half, !out
    %right = tile.slice %sum dim 1 at 32 : !t -> !half
    tile.store %right, %out[%item, %c32] : !half, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @switched_off
// CHECK-NOT: tile.store
// CHECK: scf.yield
// CHECK: tile.store
func.func @switched_off(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<overlap_epilogue = false>} {
    %sum = scf.for %k = %c0 to %c8 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @loads_that_would_spill_are_left_after_the_loop
// CHECK: tile.chosen = #tile.schedule<overlap_epilogue = false>
func.func @loads_that_would_spill_are_left_after_the_loop(%out: !out {tile.name = "out"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<ctas_per_sm = 4>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n {
    %sum = scf.for %k = %c0 to %c8 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    %bias = tile.load %out[%c0, %c0] : !out -> !t
    %biased = arith.addf %sum, %bias : !t
    tile.store %biased, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @plain_dot_needs_a_second_set_of_sums(%out: !out {tile.name = "out"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<ctas_per_sm = 6>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  // expected-error @below {{`overlap_epilogue` cannot be met: the old and new sums do not both fit in registers}}
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<overlap_epilogue = true>} {
    %sum = scf.for %k = %c0 to %c8 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0], %acc depth 32 : !x, !x, !t -> !f
      %next = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @split_sum(%out: !out {tile.name = "out"}, %n: i32, %ok: i1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  // expected-error @below {{`overlap_epilogue` cannot be met: the epilogue needs more than the loop}}
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<overlap_epilogue = true>} {
    %sum = scf.for %k = %c0 to %c8 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    %all = pipe.cluster_sum %sum again %ok owners 2 : !t
    tile.store %all, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @no_loop(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant dense<0.0> : !t
  // expected-error @below {{`overlap_epilogue` cannot be met: the item has no loop}}
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<overlap_epilogue = true>} {
    tile.store %zero, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @loop_may_be_empty(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  // expected-error @below {{`overlap_epilogue` cannot be met: the last loop may have no iterations}}
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<overlap_epilogue = true>} {
    %sum = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
func.func @mma_after_the_loop(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  // expected-error @below {{`overlap_epilogue` cannot be met: the epilogue has loops, branches or MMAs}}
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<overlap_epilogue = true>} {
    %sum = scf.for %k = %c0 to %c8 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0], %sum depth 32 : !x, !x, !t -> !f
    %part = pipe.mma.await %d : !t
    tile.store %part, %out[%item, %c0] : !t, !out
  }
  return
}
