// RUN: gemm-opt --pipe-rotate-loops %s --split-input-file --verify-diagnostics | FileCheck %s

!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
#rows = #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>
!t = tensor<64x64xf32, #rows>
!p = tensor<64x64xbf16, #rows>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @arithmetic_runs_under_the_second_mma
// CHECK: scf.if
// CHECK: math.exp2
// CHECK: scf.for
// CHECK: arith.truncf
// CHECK: %[[FIRST:.*]] = pipe.mma.start
// CHECK: %[[SECOND:.*]] = pipe.mma.start
// CHECK: pipe.mma.await %[[FIRST]]
// CHECK: math.exp2
// CHECK: pipe.anchor
// CHECK-NEXT: pipe.mma.await %[[SECOND]]
// CHECK: scf.yield
// CHECK: pipe.mma.start
func.func @arithmetic_runs_under_the_second_mma(%x: !x, %zero: !t, %out: memref<64x64xf32>, %n: i32) {
  %c1 = arith.constant 1 : i32
  pipe.work %item in %n {
    %sum = scf.for %k = %item to %n step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %first = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !f
      %s = pipe.mma.await %first : !t
      %e = math.exp2 %s : !t
      %p = arith.truncf %e : !t to !p
      %shared = pipe.share %p : !p -> !x
      %second = pipe.mma.start %shared[0, 0], %x[0, 0], %acc depth 64 : !x, !x, !t -> !f
      %next = pipe.mma.await %second : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %item] : !t, memref<64x64xf32>
  }
  return
}

// -----

!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
#rows = #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>
!t = tensor<64x64xf32, #rows>
!p = tensor<64x64xbf16, #rows>
!f = !tile.in_flight<!t>
func.func @recurrence(%x: !x, %zero: !t, %n: i32)
    attributes {tile.schedule = #tile.schedule<rotate = true>} {
  %c1 = arith.constant 1 : i32
  // expected-error @below {{`rotate` cannot be met: its first dot needs the result of the previous iteration's last}}
  pipe.work %item in %n {
    %sum = scf.for %k = %item to %n step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %first = pipe.mma.start %x[0, 0], %x[0, 0], %acc depth 64 : !x, !x, !t -> !f
      %s = pipe.mma.await %first : !t
      %p = arith.truncf %s : !t to !p
      %shared = pipe.share %p : !p -> !x
      %second = pipe.mma.start %shared[0, 0], %x[0, 0] depth 64 : !x, !x -> !f
      %next = pipe.mma.await %second : !t
      scf.yield %next : !t
    }
  }
  return
}
