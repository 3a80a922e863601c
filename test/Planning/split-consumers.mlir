// RUN: gemm-opt --tile-to-pipe %s --split-input-file --verify-diagnostics | FileCheck %s

!x = memref<?x64xbf16>
!v = memref<512x?xbf16, strided<[4096, 1]>>
!out = memref<64x512xf32>
!p = tensor<64x64xbf16>
!s = tensor<64x64xf32>
!acc = tensor<64x512xf32>
// CHECK-LABEL: @the_first_warpgroup_hands_over_the_weights
// CHECK: %[[HANDED:.*]] = pipe.ring [{{.*}}] depth 1 producers [5] consumers [1]
// CHECK: pipe.role fills 5 threads 128
// CHECK: pipe.mma.start {{.*}} replicated
// CHECK: pipe.write
// CHECK-NEXT: pipe.publish %[[HANDED]]
// CHECK: pipe.role consumer 1 threads 128
// CHECK-NOT: replicated
// CHECK: pipe.wait %[[HANDED]]
// CHECK-NOT: replicated
// CHECK: pipe.role producer 0
func.func @the_first_warpgroup_hands_over_the_weights(%x: !x, %v: !v, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<rotate = false>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %none = arith.constant dense<0.0> : !s
  %zero = arith.constant dense<0.0> : !acc
  tile.work (%item) in (%c1) {
    %sum = scf.for %j = %c0 to %n step %c64 iter_args(%acc = %zero) -> !acc : i32 {
      %k = tile.load %x[%j, %c0] : !x -> !p
      %s = tile.dot %k, %k, %none : !p, !p -> !s
      %p = arith.truncf %s : !s to !p
      %values = tile.load %v[%c0, %j] : !v -> tensor<512x64xbf16>
      %next = tile.dot %p, %values, %acc : !p, tensor<512x64xbf16> -> !acc
      scf.yield %next : !acc
    }
    tile.store %sum, %out[%c0, %c0] : !acc, !out
  }
  return
}

// -----

!x = memref<64x64xf32>
func.func @no_chain(%x: !x, %out: !x)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2, split_consumers = true>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  // expected-error @below {{`split_consumers` cannot be met: no loop chains dots of 64 rows}}
  tile.work (%item) in (%c1) {
    %t = tile.load %x[%c0, %c0] : !x -> tensor<64x64xf32>
    tile.store %t, %out[%c0, %c0] : tensor<64x64xf32>, !x
  }
  return
}
