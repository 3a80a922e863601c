// RUN: gemm-opt --pipe-plan-dependent-launch %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @wait_comes_before_the_first_access
// CHECK-NOT: pipe.prefetch
// CHECK: pipe.grid_wait
// CHECK-NEXT: pipe.work
func.func @wait_comes_before_the_first_access(%a: !a {tile.name = "a"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<dependent_launch = true>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x]
  pipe.work %item in %n {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @first_iterations_of_the_first_item_are_prefetched
// CHECK: %[[FIRST:.*]] = pipe.cluster_id
// CHECK: scf.if
// CHECK: scf.for %[[I:.*]] = %{{.*}} to %c3_i32
// CHECK-NEXT: pipe.prefetch %arg0{{ ?}}[%[[FIRST]], %[[I]]]
// CHECK-NOT: pipe.copy
// CHECK: pipe.grid_wait
// CHECK-NOT: pipe.prefetch
// CHECK: return
func.func @first_iterations_of_the_first_item_are_prefetched(%a: !a {tile.name = "a"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<dependent_launch = true>} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %ring = pipe.ring [!x]
  pipe.work %item in %n attributes {tile.schedule = #tile.schedule<prefetch = 3>} {
    scf.for %i = %c0 to %c8 step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0
      %x = pipe.field %ring[%slot] 0 : !x
      pipe.copy tma %a[%item, %i] along [0, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @switched_off
// CHECK-NOT: pipe.grid_wait
// CHECK: return
func.func @switched_off(%a: !a {tile.name = "a"}, %n: i32)
    attributes {tile.schedule = #tile.schedule<dependent_launch = false>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  pipe.work %item in %n {
    %slot = pipe.acquire %ring producer 0
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
    pipe.publish %ring[%slot]
  }
  return
}
