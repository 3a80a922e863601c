// RUN: gemm-opt --tile-split-k --mlir-print-local-scope %s --split-input-file --verify-diagnostics | FileCheck %s

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @each_cta_takes_a_part_of_the_iterations
// CHECK: %[[OWNS:.*]] = pipe.owns_sum
// CHECK: pipe.cluster_rank 1
// CHECK: %[[PART:.*]] = scf.for
// CHECK: %[[SUM:.*]] = pipe.cluster_sum %[[PART]] again
// CHECK: tile.store %[[SUM]], {{.*}} when %[[OWNS]]
func.func @each_cta_takes_a_part_of_the_iterations(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [1], split_k = 2>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %d = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zero) -> !d : i32 {
      %w = tile.load %a[%m, %k] : !a -> !x
      %next = tile.dot %w, %w, %acc : !x, !x -> !d
      scf.yield %next : !d
    }
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @initial_value_is_added_once
// CHECK: %[[ONE:.*]] = arith.constant dense<1.0
// CHECK: %[[ZERO:.*]] = arith.constant dense<0.0
// CHECK: iter_args(%{{.*}} = %[[ZERO]])
// CHECK: %[[SUM:.*]] = pipe.cluster_sum
// CHECK: arith.addf %[[SUM]], %[[ONE]]
func.func @initial_value_is_added_once(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [1], split_k = 2>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %one = arith.constant dense<1.0> : !d
    %d = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %one) -> !d : i32 {
      %w = tile.load %a[%m, %k] : !a -> !x
      %next = tile.dot %w, %w, %acc : !x, !x -> !d
      scf.yield %next : !d
    }
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @loop_that_rescales_its_sum(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [1], split_k = 2>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  // expected-error @below {{`split_k` needs a loop directly inside the work loop that only adds dots to its accumulators}}
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %d = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zero) -> !d : i32 {
      %w = tile.load %a[%m, %k] : !a -> !x
      %twice = arith.addf %acc, %acc : !d
      %next = tile.dot %w, %w, %twice : !x, !x -> !d
      scf.yield %next : !d
    }
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}
