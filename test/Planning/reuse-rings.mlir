// RUN: gemm-opt --pipe-reuse-rings %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @rings_that_are_alike_become_one
// CHECK: %[[RING:.*]] = pipe.ring
// CHECK-NOT: pipe.ring
// CHECK-COUNT-2: pipe.wait %[[RING]]
func.func @rings_that_are_alike_become_one(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %first = pipe.ring [!x] producers [0] consumers [0]
  %second = pipe.ring [!x] producers [0] consumers [0]
  pipe.work %item in %n {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %empty = pipe.acquire %first producer 0
      %x = pipe.field %first[%empty] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %first[%empty]
      %full = pipe.wait %first
      pipe.release %first[%full]
    }
    scf.for %i = %c0 to %n step %c1 : i32 {
      %empty = pipe.acquire %second producer 0
      %x = pipe.field %second[%empty] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %second[%empty]
      %full = pipe.wait %second
      pipe.release %second[%full]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!y = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
// CHECK-LABEL: @other_fields_take_the_same_slots
// CHECK: %[[RING:.*]] = pipe.ring
// CHECK-NEXT: pipe.ring {{.*}} reuses %[[RING]]
func.func @other_fields_take_the_same_slots(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %first = pipe.ring [!x] producers [0] consumers [0]
  %second = pipe.ring [!y] producers [0] consumers [0]
  pipe.work %item in %n {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %empty = pipe.acquire %first producer 0
      %x = pipe.field %first[%empty] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %first[%empty]
      %full = pipe.wait %first
      pipe.release %first[%full]
    }
    scf.for %i = %c0 to %n step %c1 : i32 {
      %empty = pipe.acquire %second producer 0
      %x = pipe.field %second[%empty] 0 : !y
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !y
      pipe.publish %second[%empty]
      %full = pipe.wait %second
      pipe.release %second[%full]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @other_producers_need_other_barriers
// CHECK-COUNT-2: pipe.ring [{{[^]]*}}] producers
func.func @other_producers_need_other_barriers(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %first = pipe.ring [!x] producers [0] consumers [0]
  %second = pipe.ring [!x] producers [2] consumers [0]
  pipe.work %item in %n {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %empty = pipe.acquire %first producer 0
      %x = pipe.field %first[%empty] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %first[%empty]
      %full = pipe.wait %first
      pipe.release %first[%full]
    }
    scf.for %i = %c0 to %n step %c1 : i32 {
      %empty = pipe.acquire %second producer 2
      %x = pipe.field %second[%empty] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %second[%empty]
      %full = pipe.wait %second
      pipe.release %second[%full]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @outer_ring_keeps_its_own
// CHECK-COUNT-2: pipe.ring [{{[^]]*}}] producers
func.func @outer_ring_keeps_its_own(%a: !a {tile.name = "a"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %outer = pipe.ring [!x] producers [0] consumers [0]
  %inner = pipe.ring [!x] producers [0] consumers [0]
  pipe.work %item in %n {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %empty = pipe.acquire %outer producer 0
      %x = pipe.field %outer[%empty] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
      pipe.publish %outer[%empty]
      %full = pipe.wait %outer
      pipe.release %outer[%full]
      scf.for %j = %c0 to %n step %c1 : i32 {
        %e = pipe.acquire %inner producer 0
        %w = pipe.field %inner[%e] 0 : !x
        pipe.copy tma %a[%c0, %c0] along [0, 1] to %w : !a, !x
        pipe.publish %inner[%e]
        %f = pipe.wait %inner
        pipe.release %inner[%f]
      }
    }
  }
  return
}
