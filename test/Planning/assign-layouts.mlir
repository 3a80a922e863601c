// RUN: gemm-opt --mlir-print-local-scope --pipe-assign-layouts %s --split-input-file --verify-diagnostics | FileCheck %s

!out = memref<?x64xf32>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32>
// CHECK-LABEL: @accumulator
// CHECK: tile.store {{.*}} #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>
func.func @accumulator(%x: !x, %out: !out, %i: i32) {
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
  %d = pipe.mma.await %f : !d
  tile.store %d, %out[%i, %i] : !d, !out
  return
}

// -----

!out = memref<?x64xf32>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32>
// CHECK-LABEL: @swapped_accumulator
// CHECK: tile.store {{.*}} #pipe.layout<[reg:8, lane:4, reg:2], [warp:4, reg:2, lane:8/4]>
func.func @swapped_accumulator(%x: !x, %out: !out, %i: i32) {
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 swap : !x, !x -> !tile.in_flight<!d>
  %d = pipe.mma.await %f : !d
  tile.store %d, %out[%i, %i] : !d, !out
  return
}

// -----

!out = memref<?x64xf32>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32>
// CHECK-LABEL: @second_warpgroup_takes_columns
// CHECK: tile.store {{.*}} #pipe.layout<[warp:4, reg:2, lane:8/4], [warp:2/4, reg:4, lane:4, reg:2]>
func.func @second_warpgroup_takes_columns(%x: !x, %out: !out, %i: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
  %d = pipe.mma.await %f : !d
  tile.store %d, %out[%i, %i] : !d, !out
  return
}

// -----

!out = memref<?x64xf32>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32>
// CHECK-LABEL: @bias_takes_a_projection
// CHECK: tile.load {{.*}} #pipe.layout<[], [reg:8, lane:4, reg:2]>
// CHECK-NOT: pipe.share
// CHECK: return
func.func @bias_takes_a_projection(%x: !x, %out: !out, %i: i32, %bias: memref<64xf32>) {
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
  %d = pipe.mma.await %f : !d
  %row = tile.load %bias[%i] : memref<64xf32> -> tensor<1x64xf32>
  %wide = tile.broadcast %row : tensor<1x64xf32> -> !d
  %e = arith.addf %d, %wide : !d
  tile.store %e, %out[%i, %i] : !d, !out
  return
}

// -----

!out = memref<?x64xf32>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32>
// CHECK-LABEL: @row_reduction_stays_in_a_warp
// CHECK: pipe.warp_reduce {{.*}} max dim 1
// CHECK-NOT: pipe.share
// CHECK: return
func.func @row_reduction_stays_in_a_warp(%x: !x, %out: !out, %i: i32) {
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
  %d = pipe.mma.await %f : !d
  %top = tile.reduce %d max dim 1 : !d -> tensor<64x1xf32>
  tile.store %top, %out[%i, %i] : tensor<64x1xf32>, !out
  return
}

// -----

!out = memref<?x64xf32>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32>
// CHECK-LABEL: @column_reduction_crosses_warps_once
// CHECK: %[[PARTS:.*]] = pipe.warp_reduce {{.*}} -> tensor<4x64xf32
// CHECK: pipe.share %[[PARTS]]
// CHECK: %[[ALL:.*]] = pipe.read
// CHECK: pipe.warp_reduce %[[ALL]] sum dim 0
// CHECK-NOT: pipe.share
// CHECK: return
func.func @column_reduction_crosses_warps_once(%x: !x, %out: !out, %i: i32) {
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
  %d = pipe.mma.await %f : !d
  %sums = tile.reduce %d sum dim 0 : !d -> tensor<1x64xf32>
  tile.store %sums, %out[%i, %i] : tensor<1x64xf32>, !out
  return
}

// -----

!out = memref<?x64xf32>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32>
// CHECK-LABEL: @layouts_that_meet_are_exchanged
// CHECK: pipe.share
// CHECK: pipe.read
// CHECK-NOT: pipe.share
// CHECK: return
func.func @layouts_that_meet_are_exchanged(%x: !x, %out: !out, %i: i32) {
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
  %d = pipe.mma.await %f : !d
  %t = tile.transpose %d [1, 0] : !d -> !d
  %e = arith.addf %d, %t : !d
  tile.store %e, %out[%i, %i] : !d, !out
  return
}

// -----

!out = memref<?x64xf32>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32>
// CHECK-LABEL: @load_is_made_again_rather_than_exchanged
// CHECK-COUNT-2: tile.load
// CHECK-NOT: pipe.share
// CHECK: return
func.func @load_is_made_again_rather_than_exchanged(%x: !x, %out: !out, %i: i32, %more: !out) {
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
  %d = pipe.mma.await %f : !d
  %c = tile.load %more[%i, %i] : !out -> !d
  %t = tile.transpose %d [1, 0] : !d -> !d
  %e = arith.addf %d, %c : !d
  %g = arith.addf %t, %c : !d
  tile.store %e, %out[%i, %i] : !d, !out
  tile.store %g, %out[%i, %i] : !d, !out
  return
}

// -----

!a = memref<?x?xf32, strided<[1, ?]>>
// CHECK-LABEL: @without_mmas_memory_decides
// CHECK: tile.load {{.*}} #pipe.layout<[lane:32, reg:4], [reg:4, warp:4]>
func.func @without_mmas_memory_decides(%a: !a, %b: !a, %i: i32) {
  %t = tile.load %a[%i, %i] : !a -> tensor<128x16xf32>
  tile.store %t, %b[%i, %i] : tensor<128x16xf32>, !a
  return
}

// -----

!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
func.func @too_many_warpgroups(%x: !x)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  // expected-error @below {{the schedule's warpgroups cannot cover this MMA}}
  %f = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<tensor<64x8xf32>>
  return
}

// -----

// CHECK-LABEL: @vector_leaves_the_threads_their_factors_of_2
// CHECK: tile.load {{.*}} #pipe.layout<[reg:9, warp:4, lane:32]>
func.func @vector_leaves_the_threads_their_factors_of_2(%a: memref<?xf16>, %b: memref<?xf16>, %i: i32) {
  %t = tile.load %a[%i] : memref<?xf16> -> tensor<1152xf16>
  tile.store %t, %b[%i] : tensor<1152xf16>, memref<?xf16>
  return
}
