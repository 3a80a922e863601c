// RUN: gemm-opt --tile-expand-dots %s --split-input-file --verify-diagnostics | FileCheck %s
// These operands go through shared memory. See register-operands.mlir for the others.

!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @dot_adds_in_place
// CHECK-NEXT: %[[MMA:.*]] = pipe.mma.start %arg0[0, 0], %arg0[0, 0], %arg1 depth 64 :
// CHECK-NEXT: pipe.mma.await %[[MMA]]
func.func @dot_adds_in_place(%x: !x, %acc: !d) -> !d
    attributes {tile.fallback = #tile.fallback<shared_operands>} {
  %d = tile.dot %x, %x, %acc : !x, !x -> !d
  return %d : !d
}

// -----

!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @zero_accumulator_is_dropped
// CHECK-NEXT: pipe.mma.start %arg0[0, 0], %arg0[0, 0] depth 64 :
func.func @zero_accumulator_is_dropped(%x: !x) -> !d
    attributes {tile.fallback = #tile.fallback<shared_operands>} {
  %zero = arith.constant dense<0.0> : !d
  %d = tile.dot %x, %x, %zero : !x, !x -> !d
  return %d : !d
}

// -----

!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @slice_moves_the_descriptor
// CHECK-NEXT: pipe.mma.start %arg0[0, 48], %arg0[0, 48] depth 64
func.func @slice_moves_the_descriptor(%wide: tensor<64x128xbf16>) -> !d
    attributes {tile.fallback = #tile.fallback<shared_operands>} {
  %x = tile.slice %wide dim 1 at 48 : tensor<64x128xbf16> -> !x
  %f = tile.dot_start %x, %x : !x, !x -> !tile.in_flight<!d>
  %d = tile.dot_await %f : !d
  return %d : !d
}

// -----

!x = tensor<64x128xf8E4M3FN>
!w = tensor<64x128xf8E4M3FN>
!sx = tensor<64x1xf32>
!sw = tensor<64x1xf32>
!d = tensor<64x64xf32>
// CHECK-LABEL: @scales_are_multiplied_while_the_mma_runs
// CHECK: %[[MMA:.*]] = pipe.mma.start %arg0[0, 0], %arg2[0, 0] depth 128 :
// CHECK: %[[SCALE:.*]] = arith.mulf
// CHECK: %[[PART:.*]] = pipe.mma.await %[[MMA]]
// CHECK: math.fma %[[PART]], %[[SCALE]], %arg4
func.func @scales_are_multiplied_while_the_mma_runs(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %out: memref<?x?xf32>, %n: i32)
    attributes {tile.fallback = #tile.fallback<shared_operands>} {
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
    tile.store %d, %out[%i, %i] : !d, memref<?x?xf32>
  }
  return
}

// -----

!x = tensor<64x128xf8E4M3FN>
!w = tensor<128x128xf8E4M3FN>
!sx = tensor<64x1xf32>
!sw = tensor<128x1xf32>
!d = tensor<64x128xf32>
// CHECK-LABEL: @an_mma_for_each_piece
// CHECK: pipe.mma.start %arg0[0, 0], %arg2[0, 0] {{.*}}tensor<64x64xf32>
// CHECK: pipe.mma.start %arg0[0, 0], %arg2[64, 0] {{.*}}tensor<64x64xf32>
// CHECK: tile.concat {{.*}} dim 1
func.func @an_mma_for_each_piece(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %out: memref<?x?xf32>, %n: i32)
    attributes {tile.fallback = #tile.fallback<shared_operands>, tile.schedule = #tile.schedule<piece = 64>} {
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
    tile.store %d, %out[%i, %i] : !d, memref<?x?xf32>
  }
  return
}

// -----

!x = tensor<64x128xf8E4M3FN>
!w = tensor<64x128xf8E4M3FN>
!sx = tensor<64x2xf32>
!sw = tensor<64x1xf32>
!d = tensor<64x64xf32>
// CHECK-LABEL: @the_finer_blocks_cut_k
// CHECK: pipe.mma.start %arg0[0, 0], %arg2[0, 0] depth 64
// CHECK: %[[FIRST:.*]] = math.fma
// CHECK: pipe.mma.start %arg0[0, 64], %arg2[0, 64] depth 64
// CHECK: math.fma {{.*}}, %[[FIRST]] :
func.func @the_finer_blocks_cut_k(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %out: memref<?x?xf32>, %n: i32)
    attributes {tile.fallback = #tile.fallback<shared_operands>} {
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
    tile.store %d, %out[%i, %i] : !d, memref<?x?xf32>
  }
  return
}

// -----

!x = tensor<32x128xf8E4M3FN>
!w = tensor<64x128xf8E4M3FN>
!sx = tensor<32x1xf32>
!sw = tensor<64x1xf32>
!d = tensor<32x64xf32>
// CHECK-LABEL: @swap_cuts_the_rows
// CHECK: pipe.mma.start %arg0[0, 0], %arg2[0, 0] depth 128 swap {{.*}}tensor<16x64xf32>
// CHECK: pipe.mma.start %arg0[16, 0], %arg2[0, 0] depth 128 swap
func.func @swap_cuts_the_rows(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %out: memref<?x?xf32>, %n: i32)
    attributes {tile.fallback = #tile.fallback<shared_operands>, tile.schedule = #tile.schedule<swap = true, piece = 16>} {
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
    tile.store %d, %out[%i, %i] : !d, memref<?x?xf32>
  }
  return
}

// -----

!x = tensor<32x128xf8E4M3FN>
!w = tensor<64x128xf8E4M3FN>
!sx = tensor<32x1xf32>
!sw = tensor<64x1xf32>
!d = tensor<32x64xf32>
func.func @rows_that_wgmma_cannot_cover(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %out: memref<?x?xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<swap = false>} {
  tile.work (%i) in (%n) {
    // expected-error @below {{the schedule's warpgroups cannot cover this dot}}
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
    tile.store %d, %out[%i, %i] : !d, memref<?x?xf32>
  }
  return
}

// -----

!x = tensor<64x128xbf16>
// CHECK-LABEL: @transpose_of_a_slice_is_read_in_place
// CHECK-NOT: tile.transpose
// CHECK: pipe.mma.start %arg0{{ ?}}[0, 0], %arg1{{ ?}}[64, 0] depth 64 {rhs_transposed}
func.func @transpose_of_a_slice_is_read_in_place(%p: tensor<64x64xbf16>, %kv: !x, %out: memref<64x64xf32>, %i: i32) {
  %zero = arith.constant dense<0.0> : tensor<64x64xf32>
  %half = tile.slice %kv dim 1 at 64 : !x -> tensor<64x64xbf16>
  %v = tile.transpose %half [1, 0] : tensor<64x64xbf16> -> tensor<64x64xbf16>
  scf.for %k = %i to %i step %i : i32 {
    %d = tile.dot %p, %v, %zero : tensor<64x64xbf16>, tensor<64x64xbf16> -> tensor<64x64xf32>
    tile.store %d, %out[%k, %k] : tensor<64x64xf32>, memref<64x64xf32>
  }
  return
}
