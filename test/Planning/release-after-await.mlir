// RUN: gemm-opt --pipe-form-rings %s | FileCheck %s

// CHECK: %[[SLOT:.*]] = pipe.wait %[[RING:.*]]
// CHECK-NOT: pipe.release
// CHECK: pipe.mma.await
// CHECK-NEXT: pipe.release %[[RING]][%[[SLOT]]]

!a = memref<64x64xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @gram(%a: !a, %out: memref<64x64xf32>, %items: i32) {
  %c0 = arith.constant 0 : i32
  pipe.work %item in %items {
    %x = tile.load %a[%c0, %c0] by tma : !a -> !x
    %mma = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
    %d = pipe.mma.await %mma : !d
    tile.store %d, %out[%c0, %c0] : !d, memref<64x64xf32>
  }
  return
}
