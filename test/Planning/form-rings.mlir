// RUN: gemm-opt --pipe-form-rings --mlir-print-local-scope %s --split-input-file --verify-diagnostics | FileCheck %s

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @loads_of_one_block_share_a_slot
// CHECK: %[[RING:.*]] = pipe.ring [!pipe.buffer<64x64xbf16, minor 1, swizzle 128>, !pipe.buffer<{{[^>]*}}>] producers [0] consumers [0]
// CHECK: %[[EMPTY:.*]] = pipe.acquire %[[RING]] producer 0
// CHECK-COUNT-2: pipe.copy tma
// CHECK: pipe.publish %[[RING]][%[[EMPTY]]]
// CHECK: %[[FULL:.*]] = pipe.wait %[[RING]]
// CHECK: pipe.mma.await
// CHECK-NEXT: pipe.release %[[RING]][%[[FULL]]]
func.func @loads_of_one_block_share_a_slot(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%m, %c0] by tma : !a -> !x
    %w = tile.load %a[%m, %c64] by tma : !a -> !x
    %mma = pipe.mma.start %x[0, 0], %w[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
    %d = pipe.mma.await %mma : !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @tma_and_threads_have_a_producer_each
// CHECK: pipe.acquire %[[RING:.*]] producer 0
// CHECK: pipe.copy tma
// CHECK: pipe.acquire %[[RING]] producer 1
// CHECK: pipe.copy cp_async
func.func @tma_and_threads_have_a_producer_each(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%m, %c0] by tma : !a -> !x
    %w = tile.load %a[%m, %c64] by cp_async : !a -> !x
    %mma = pipe.mma.start %x[0, 0], %w[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
    %d = pipe.mma.await %mma : !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @multicast_marks_its_ring
// CHECK: pipe.ring {{.*}} multicast
// CHECK: pipe.copy multicast {{.*}} evict last {axis = 0 : i64}
func.func @multicast_marks_its_ring(%a: !a, %out: memref<?x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2], eviction = {arg0 = "last"}>} {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%c0, %c0] by multicast : !a -> !x
    %mma = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
    %d = pipe.mma.await %mma : !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @outer_tile_is_held_across_the_loop
// CHECK-COUNT-2: pipe.ring
// CHECK: %[[OUTER:.*]] = pipe.wait
// CHECK: scf.for
// CHECK: %[[INNER:.*]] = pipe.wait
// CHECK: pipe.release %{{.*}}[%[[INNER]]]
// CHECK: scf.yield
// CHECK: pipe.release %{{.*}}[%[[OUTER]]]
func.func @outer_tile_is_held_across_the_loop(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant dense<0.0> : !d
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%m, %c0] by tma : !a -> !x
    %d = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zero) -> !d : i32 {
      %w = tile.load %a[%c0, %k] by tma : !a -> !x
      %mma = pipe.mma.start %x[0, 0], %w[0, 0], %acc depth 64 : !x, !x, !d -> !tile.in_flight<!d>
      %next = pipe.mma.await %mma : !d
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
// CHECK-LABEL: @blocked_load_holds_each_element_once
// CHECK: pipe.ring [!pipe.buffer<2x64xbf16, minor 1>]
// CHECK: pipe.read {{.*}} block [32, 1]
// CHECK-NEXT: pipe.release
func.func @blocked_load_holds_each_element_once(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%m, %c0] block [32, 1] by staged : !a -> !x
    %d = arith.extf %x : !x to !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @block_that_may_straddle_takes_one_more
// CHECK: pipe.ring [!pipe.buffer<3x64xbf16, minor 1>]
func.func @block_that_may_straddle_takes_one_more(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%n, %c0] block [32, 1] by staged : !a -> !x
    %d = arith.extf %x : !x to !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @unaligned_tile_is_fetched_from_the_multiple_of_16_bytes_before
// CHECK: pipe.ring [!pipe.buffer<64x72xbf16, minor 1>]
func.func @unaligned_tile_is_fetched_from_the_multiple_of_16_bytes_before(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%m, %n] by tma : !a -> !x
    %d = arith.extf %x : !x to !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @computed_operand_is_shared
// CHECK: %[[Y:.*]] = arith.addf
// CHECK: %[[SHARED:.*]] = pipe.share %[[Y]]
// CHECK: pipe.mma.start %[[SHARED]][0, 0], %[[SHARED]][0, 0]
func.func @computed_operand_is_shared(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %x = tile.load %a[%m, %c0] by tma : !a -> !x
    %y = arith.addf %x, %x : !x
    %mma = pipe.mma.start %y[0, 0], %y[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
    %d = pipe.mma.await %mma : !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @mma_outlives_its_operands(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    %m = arith.muli %i, %c64 : i32
    %some = arith.cmpi slt, %i, %c64 : i32
    %y = arith.constant dense<1.0> : !x
    %f = scf.if %some -> !tile.in_flight<!d> {
      // expected-note @below {{await it in the block that makes this load}}
      %x = tile.load %a[%m, %c0] by tma : !a -> !x
      // expected-error @below {{this MMA is still running when its loop iteration or branch ends}}
      %g = pipe.mma.start %x[0, 0], %x[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
      scf.yield %g : !tile.in_flight<!d>
    } else {
      %g = pipe.mma.start %y[0, 0], %y[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
      scf.yield %g : !tile.in_flight<!d>
    }
    %d = pipe.mma.await %f : !d
    tile.store %d, %out[%m, %c0] : !d, memref<?x64xf32>
  }
  return
}

// -----

!a = memref<?x?xbf16>
!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @chained_dots_have_a_ring_each
// CHECK: %[[KEYS:.*]] = pipe.ring
// CHECK: %[[VALUES:.*]] = pipe.ring
// CHECK: pipe.mma.await
// CHECK-NEXT: pipe.release %[[KEYS]]
// CHECK: pipe.wait %[[VALUES]]
func.func @chained_dots_have_a_ring_each(%a: !a, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  pipe.work %i in %n {
    scf.for %j = %c0 to %n step %c64 : i32 {
      %k = tile.load %a[%j, %c0] by tma : !a -> !x
      %v = tile.load %a[%j, %c64] by tma : !a -> !x
      %first = pipe.mma.start %k[0, 0], %k[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
      %s = pipe.mma.await %first : !d
      %p = arith.truncf %s : !d to !x
      %second = pipe.mma.start %p[0, 0], %v[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
      %o = pipe.mma.await %second : !d
      tile.store %o, %out[%j, %c0] : !d, memref<?x64xf32>
    }
  }
  return
}

// -----

!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
// CHECK-LABEL: @weights_are_asked_for_first
// CHECK: pipe.copy tma %arg1
// CHECK: pipe.copy tma %arg0
func.func @weights_are_asked_for_first(%a: memref<?x64xbf16>, %b: memref<64x64xbf16>, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  pipe.work %i in %n {
    %x = tile.load %a[%i, %c0] by tma : memref<?x64xbf16> -> !x
    %w = tile.load %b[%c0, %c0] by tma : memref<64x64xbf16> -> !x
    %mma = pipe.mma.start %x[0, 0], %w[0, 0] depth 64 : !x, !x -> !tile.in_flight<!d>
    %d = pipe.mma.await %mma : !d
    tile.store %d, %out[%i, %c0] : !d, memref<?x64xf32>
  }
  return
}
