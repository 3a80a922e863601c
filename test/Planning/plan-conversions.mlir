// RUN: gemm-opt --pipe-plan-conversions %s --split-input-file --verify-diagnostics | FileCheck %s

!k = memref<?x64xf8E4M3FN>
!q = tensor<64x64xbf16>
!t = tensor<64x64xf32>
// CHECK-LABEL: @an_operand_that_is_widened_in_each_iteration
// CHECK-SAME: converter_warps = 4
// CHECK: %[[CODES:.*]] = tile.load
// CHECK-NEXT: %[[WIDE:.*]] = arith.extf %[[CODES]]
// CHECK-NEXT: %[[KEYS:.*]] = pipe.convert %[[WIDE]]
// CHECK-NEXT: pipe.mma.start {{.*}}, %[[KEYS]][0, 0]
func.func @an_operand_that_is_widened_in_each_iteration(%k: !k, %q: !q, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %item in %n {
    scf.for %j = %c0 to %n step %c64 : i32 {
      %codes = tile.load %k[%j, %c0] : !k -> tensor<64x64xf8E4M3FN>
      %wide = arith.extf %codes : tensor<64x64xf8E4M3FN> to !q
      %f = pipe.mma.start %q[0, 0], %wide[0, 0] depth 64 : !q, !q -> !tile.in_flight<!t>
      %s = pipe.mma.await %f : !t
    }
  }
  return
}

// -----

!k = memref<?x64xf8E4M3FN>
!q = tensor<64x64xbf16>
!t = tensor<64x64xf32>
// CHECK-LABEL: @a_scalar_that_only_the_consumer_knows
// CHECK-NOT: pipe.convert
// expected-warning @below {{`converter_warps` has no effect}}
func.func @a_scalar_that_only_the_consumer_knows(%k: !k, %q: !q, %rows: tensor<1xi32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<converter_warps = 2>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %item in %n {
    %row = tile.extract %rows : tensor<1xi32>
    scf.for %j = %c0 to %n step %c64 : i32 {
      %codes = tile.load %k[%row, %c0] : !k -> tensor<64x64xf8E4M3FN>
      %wide = arith.extf %codes : tensor<64x64xf8E4M3FN> to !q
      %f = pipe.mma.start %q[0, 0], %wide[0, 0] depth 64 : !q, !q -> !tile.in_flight<!t>
      %s = pipe.mma.await %f : !t
    }
  }
  return
}
