// RUN: gemm-opt --tile-skip-masks %s --split-input-file --verify-diagnostics | FileCheck %s

!x = tensor<64x64xbf16>
!t = tensor<64x64xf32>
!i = tensor<64x64xi32>
// CHECK-LABEL: @branches_round_a_mask
// CHECK: %[[DOT:.*]] = tile.dot
// CHECK: scf.if
// CHECK-NEXT: scf.yield %[[DOT]]
// CHECK-NEXT: else
// CHECK: arith.cmpi {{.*}} : tensor
// CHECK: arith.select
func.func @branches_round_a_mask(%a: memref<?x64xbf16>, %out: memref<64x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !t
  tile.work (%i) in (%n) {
    %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zero) -> !t : i32 {
      %x = tile.load %a[%k, %c0] : memref<?x64xbf16> -> !x
      %d = tile.dot %x, %x, %zero : !x, !x -> !t
      %columns = tile.iota 1 : !i
      %limit = tile.splat %k : !i
      %mask = arith.cmpi slt, %columns, %limit : !i
      %kept = arith.select %mask, %d, %zero : tensor<64x64xi1>, !t
      %next = arith.addf %acc, %kept : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%i, %c0] : !t, memref<64x64xf32>
  }
  return
}

// -----

!x = tensor<64x64xbf16>
!t = tensor<64x64xf32>
// CHECK-LABEL: @mask_of_values_stays
// CHECK-NOT: scf.if
// expected-warning @below {{`skip_masks` has no effect}}
func.func @mask_of_values_stays(%a: memref<?x64xbf16>, %out: memref<64x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<skip_masks = true>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !t
  tile.work (%i) in (%n) {
    %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zero) -> !t : i32 {
      %x = tile.load %a[%k, %c0] : memref<?x64xbf16> -> !x
      %d = tile.dot %x, %x, %zero : !x, !x -> !t
      %mask = arith.cmpf olt, %acc, %d : !t
      %kept = arith.select %mask, %d, %acc : tensor<64x64xi1>, !t
      scf.yield %kept : !t
    }
    tile.store %sum, %out[%i, %c0] : !t, memref<64x64xf32>
  }
  return
}
