// RUN: gemm-opt --tile-hoist-scales %s --split-input-file --verify-diagnostics | FileCheck %s

!a = memref<64x512xf8E4M3FN>
!x = tensor<64x128xf8E4M3FN>
!s = tensor<64x1xf32>
!sum = tensor<64x64xf32>
// CHECK-LABEL: @fast_accum_becomes_a_plain_dot
// CHECK: scf.for
// CHECK-NOT: tile.scaled_dot
// CHECK: tile.dot
// CHECK: scf.yield
// CHECK: tile.load %arg1
// CHECK: arith.mulf
// CHECK: math.fma {{.*}}, %arg2
func.func @fast_accum_becomes_a_plain_dot(%a: !a, %scales: memref<64x4xf32>, %start: !sum) -> !sum {
  %c0 = arith.constant 0 : i32
  %c128 = arith.constant 128 : i32
  %c512 = arith.constant 512 : i32
  %sum = scf.for %k = %c0 to %c512 step %c128 iter_args(%acc = %start) -> !sum : i32 {
    %x = tile.load %a[%c0, %k] : !a -> !x
    %s = tile.load %scales[%c0, %c0] : memref<64x4xf32> -> !s
    %next = tile.scaled_dot fast_accum %x by %s, %x by %s, %acc : !x by !s, !x by !s -> !sum
    scf.yield %next : !sum
  }
  return %sum : !sum
}

// CHECK-LABEL: @late_scales_keep_the_promotions
// CHECK: scf.for
// CHECK: %[[ONE:.*]] = arith.constant dense<1.0
// CHECK: tile.scaled_dot %{{.*}} by %[[ONE]],
// CHECK: scf.yield
// CHECK: arith.mulf
// CHECK: math.fma {{.*}}, %arg2
func.func @late_scales_keep_the_promotions(%a: !a, %s: !s, %start: !sum) -> !sum
    attributes {tile.schedule = #tile.schedule<late_scales = true>} {
  %c0 = arith.constant 0 : i32
  %c128 = arith.constant 128 : i32
  %c512 = arith.constant 512 : i32
  %sum = scf.for %k = %c0 to %c512 step %c128 iter_args(%acc = %start) -> !sum : i32 {
    %x = tile.load %a[%c0, %k] : !a -> !x
    %next = tile.scaled_dot %x by %s, %x by %s, %acc : !x by !s, !x by !s -> !sum
    scf.yield %next : !sum
  }
  return %sum : !sum
}

// -----

!x = tensor<64x128xf8E4M3FN>
!s = tensor<64x1xf32>
!sum = tensor<64x64xf32>
func.func @scales_change(%x: !x, %scales: memref<64x4xf32>, %start: !sum) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %sum = scf.for %step = %c0 to %c4 step %c1 iter_args(%acc = %start) -> !sum : i32 {
    %s = tile.load %scales[%c0, %step] : memref<64x4xf32> -> !s
    // expected-error@+1 {{fast_accum}}
    %next = tile.scaled_dot fast_accum %x by %s, %x by %s, %acc : !x by !s, !x by !s -> !sum
    scf.yield %next : !sum
  }
  return %sum : !sum
}
