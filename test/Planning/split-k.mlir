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
  // expected-error @below {{`split_k` needs a loop directly inside the work loop that stores nothing, and whose variables are all tiles that only gather a sum}}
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

// -----

// CHECK-LABEL: @maximum_of_the_last_wave
// CHECK: pipe.work %[[STEP:.*]] in
// CHECK: %[[WHOLE:.*]] = arith.cmpi slt, %[[STEP]]
// CHECK: %[[LEAST:.*]] = arith.constant dense<-2147483648>
// CHECK: iter_args(%{{.*}} = %[[LEAST]])
// CHECK: %[[TOP:.*]] = pipe.cluster_sum %{{.*}} by max again %{{.*}} unless %[[WHOLE]]
// CHECK: arith.maxsi %[[TOP]]
func.func @maximum_of_the_last_wave(%x: memref<?x?xi32>, %out: memref<?x128xi32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [1], split_k = 2, split_tail = true>} {
  %c0 = arith.constant 0 : i32
  %c128 = arith.constant 128 : i32
  %ones = arith.constant dense<1> : tensor<128xi32>
  pipe.work %i in %n {
    %top = scf.for %k = %c0 to %n step %c128 iter_args(%old = %ones) -> tensor<128xi32> : i32 {
      %t = tile.load %x[%i, %k] : memref<?x?xi32> -> tensor<128xi32>
      %new = arith.maxsi %t, %old : tensor<128xi32>
      scf.yield %new : tensor<128xi32>
    }
    tile.store %top, %out[%i, %c0] : tensor<128xi32>, memref<?x128xi32>
  }
  return
}
