// RUN: gemm-opt --pipe-derive-counts %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @multicast_ring
// CHECK: multicast producers [0] consumers [0] {empty_arrivals = 8 : i64, full_arrivals = 1 : i64}
// CHECK-NOT: fence
// CHECK: pipe.acquire {{.*}} {bytes = 4096 : i64}
// CHECK: pipe.publish
// CHECK-NEXT: pipe.drain
func.func @multicast_ring(%a: !a {tile.name = "a"})
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] multicast
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy multicast %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
    pipe.publish %ring[%slot]
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @threads_that_copy_for_wgmma
// CHECK: full_arrivals = 32
// CHECK: pipe.wait %{{.*}} fence
// CHECK-NOT: after_reads
// CHECK: pipe.acquire {{.*}} {bytes = 0 : i64}
// CHECK: pipe.publish
// CHECK-NEXT: pipe.flush
func.func @threads_that_copy_for_wgmma(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d : !t
    pipe.release %ring[%slot]
  }
  pipe.role producer 0 threads 32 {
    %slot = pipe.acquire %ring producer 0
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy cp_async %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @release_waits_for_reads
// CHECK: pipe.release {{.*}} after_reads
func.func @release_waits_for_reads() {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %tile = pipe.read %x[%c0, %c0] block [1, 1] : !x -> tensor<64x32xbf16>
    pipe.release %ring[%slot]
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @wait_leaves_newer_mmas_running
// CHECK: pipe.mma.await {{.*}} pending 1
// CHECK: pipe.mma.await {{.*}} pending 0
func.func @wait_leaves_newer_mmas_running() {
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %e = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d : !t
    %later = pipe.mma.await %e : !t
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @written_counts_stay
// CHECK: full_arrivals = 77
func.func @written_counts_stay(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x] {full_arrivals = 77}
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  return
}
