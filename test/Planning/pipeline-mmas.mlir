// RUN: gemm-opt --pipe-pipeline-mmas %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @remainder_is_unrolled_too
// CHECK: pipe.work {{.*}} {pipelined,
// CHECK: scf.for %{{.*}} to %c6_i32{{.*}} step %c3_i32
// CHECK: mma.start
// CHECK-NOT: mma.start
// CHECK: mma.await
// CHECK-COUNT-2: mma.start
// CHECK: scf.for %{{.*}} = %c6_i32{{.*}} to %c8_i32{{.*}} step %c2_i32
func.func @remainder_is_unrolled_too(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<unroll = 3, in_flight = 1>} {
    %sum = scf.for %k = %c0 to %c8 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @next_mma_starts_first
// CHECK: %[[A:.*]] = pipe.mma.start
// CHECK: %[[B:.*]] = pipe.mma.start
// CHECK: mma.await %[[A]]
// CHECK: %[[C:.*]] = pipe.mma.start
// CHECK: mma.await %[[B]]
// CHECK: mma.await %[[C]]
// CHECK: scf.yield
func.func @next_mma_starts_first(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<unroll = 3, in_flight = 2>} {
    %sum = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @plain_dots_chain
// CHECK: %[[FIRST:.*]] = pipe.mma.start
// CHECK: %[[SECOND:.*]] = pipe.mma.start {{.*}}, %[[FIRST]] depth
// CHECK-NEXT: pipe.mma.retire
// CHECK-NEXT: pipe.release
// CHECK: pipe.mma.await %[[SECOND]]
// CHECK-NEXT: pipe.release
func.func @plain_dots_chain(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<unroll = 2, in_flight = 2>} {
    %sum = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0], %acc depth 32 : !x, !x, !t -> !f
      %next = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @not_unrolled_past_its_count
// CHECK: scf.for {{.*}} step %c3_i32
func.func @not_unrolled_past_its_count(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c3 = arith.constant 3 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<unroll = 16>} {
    %sum = scf.for %k = %c0 to %c3 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @seven_iterations_become_one
// CHECK: tile.chosen = #tile.schedule<unroll = 7>
func.func @seven_iterations_become_one(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c7 = arith.constant 7 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n {
    %sum = scf.for %k = %c0 to %c7 step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @count_is_known_between_offsets
// CHECK: tile.chosen = #tile.schedule<unroll = 3>
func.func @count_is_known_between_offsets(%out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c3 = arith.constant 3 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x]
  pipe.work %item in %n {
    %end = arith.addi %n, %c3 overflow<nsw> : i32
    %sum = scf.for %k = %n to %end step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %slot = pipe.wait %ring
      %x = pipe.field %ring[%slot] 0 : !x
      %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
      %part = pipe.mma.await %d : !t
      pipe.release %ring[%slot]
      %next = arith.addf %acc, %part : !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%item, %c0] : !t, !out
  }
  return
}
