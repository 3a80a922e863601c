// RUN: gemm-opt --pipe-add-forwarders %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @forwarder_follows_only_dsm_rings
// CHECK: pipe.role forwarder 0 threads 1 {
// CHECK-NEXT: scf.for
// CHECK-NEXT: %[[SLOT:.*]] = pipe.follow
// CHECK-NEXT: %[[X:.*]] = pipe.field
// CHECK-NEXT: pipe.forward %[[X]]
// CHECK-NEXT: pipe.publish %{{.*}}[%[[SLOT]]]
// CHECK-NEXT: }
func.func @forwarder_follows_only_dsm_rings(%a: !a {tile.name = "a"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x]
  %other = pipe.ring [!x]
  pipe.role producer 0 threads 1 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0 {bytes = 4096}
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy dsm %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
      pipe.publish %ring[%slot]
      %next = pipe.acquire %other producer 0 {bytes = 4096}
      %w = pipe.field %other[%next] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %w : !a, !x
      pipe.publish %other[%next]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @none_without_dsm
// CHECK-NOT: pipe.role forwarder
// CHECK: return
func.func @none_without_dsm(%a: !a {tile.name = "a"}) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  pipe.role producer 0 threads 1 {
    %slot = pipe.acquire %ring producer 0 {bytes = 4096}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  return
}
