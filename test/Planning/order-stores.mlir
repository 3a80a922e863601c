// RUN: gemm-opt --tile-to-pipe %s --split-input-file | FileCheck %s

!out = memref<64x1024xf32>
// CHECK-LABEL: @overlapping_stores_get_a_barrier
// CHECK: tile.store
// CHECK-NEXT: pipe.barrier
// CHECK-NEXT: tile.store
func.func @overlapping_stores_get_a_barrier(%out: !out, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c7 = arith.constant 7 : i32
  %ones = arith.constant dense<1.0> : tensor<8xf32>
  %twos = arith.constant dense<2.0> : tensor<8xf32>
  tile.work (%i) in (%n) {
    tile.store %ones, %out[%i, %c0] : tensor<8xf32>, !out
    tile.store %twos, %out[%i, %c7] : tensor<8xf32>, !out
  }
  return
}

// -----

!out = memref<64x1024xf32>
// CHECK-LABEL: @stores_that_are_apart_or_equal_get_none
// CHECK-NOT: pipe.barrier
func.func @stores_that_are_apart_or_equal_get_none(%out: !out, %n: i32) {
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %ones = arith.constant dense<1.0> : tensor<8xf32>
  %twos = arith.constant dense<2.0> : tensor<8xf32>
  tile.work (%i) in (%n) {
    %next = arith.addi %n, %c8 : i32
    %last = arith.subi %n, %c1 : i32
    tile.store %ones, %out[%i, %n] : tensor<8xf32>, !out
    tile.store %twos, %out[%i, %next] : tensor<8xf32>, !out
    tile.store %ones, %out[%i, %last] : tensor<8xf32>, !out
  }
  return
}

// -----

// The inner loop's iterations are apart, but the outer loop repeats them.
!out = memref<64x1024xf32>
// CHECK-LABEL: @barrier_stays_out_of_the_inner_loop
// CHECK: arith.sitofp
// CHECK: pipe.barrier
// CHECK-NEXT: scf.for
// CHECK-NOT: pipe.barrier
func.func @barrier_stays_out_of_the_inner_loop(%out: !out, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  tile.work (%i) in (%n) {
    scf.for %pass = %c0 to %n step %c1 : i32 {
      %number = arith.sitofp %pass : i32 to f32
      %tile = tile.splat %number : tensor<8xf32>
      scf.for %k = %c0 to %n step %c8 : i32 {
        tile.store %tile, %out[%i, %k] : tensor<8xf32>, !out
      }
    }
  }
  return
}

// -----

!out = memref<?x64x128xf32>
// CHECK-LABEL: @barrier_waits_for_tma
// CHECK: pipe.staged_store
// CHECK: pipe.barrier {{.*}}after_tma_stores
// CHECK-NEXT: tile.store
func.func @barrier_waits_for_tma(%out: !out {tile.name = "out", tile.align = 16}, %a: memref<64x64xbf16>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %zeros = arith.constant dense<0.0> : tensor<64x64xf32>
  %ones = arith.constant dense<1.0> : tensor<8xf32>
  tile.work (%i) in (%n) {
    %x = tile.load %a[%c0, %c0] : memref<64x64xbf16> -> tensor<64x64xbf16>
    %tile = tile.dot %x, %x, %zeros : tensor<64x64xbf16>, tensor<64x64xbf16> -> tensor<64x64xf32>
    tile.store %tile, %out[%i, %c0, %c0] : tensor<64x64xf32>, !out
    tile.store %ones, %out[%i, %c0, %c0] : tensor<8xf32>, !out
  }
  return
}

// -----

!out = memref<?x64x128xf32>
// CHECK-LABEL: @first_iteration_overtakes_nothing
// CHECK: scf.for %[[PASS:[^ ]*]] =
// CHECK: %[[LATER:[^ ]*]] = arith.cmpi sgt, %[[PASS]], %c0
// CHECK-NEXT: scf.if %[[LATER]] {
// CHECK-NEXT: pipe.barrier {{.*}}after_tma_stores
func.func @first_iteration_overtakes_nothing(%out: !out {tile.name = "out", tile.align = 16}, %a: memref<?x64x64xbf16>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zeros = arith.constant dense<0.0> : tensor<64x64xf32>
  tile.work (%i) in (%n) {
    scf.for %pass = %c0 to %n step %c1 : i32 {
      %x = tile.load %a[%pass, %c0, %c0] : memref<?x64x64xbf16> -> tensor<64x64xbf16>
      %tile = tile.dot %x, %x, %zeros : tensor<64x64xbf16>, tensor<64x64xbf16> -> tensor<64x64xf32>
      tile.store %tile, %out[%i, %c0, %c0] : tensor<64x64xf32>, !out
    }
  }
  return
}
