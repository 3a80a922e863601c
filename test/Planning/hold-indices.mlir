// RUN: gemm-opt --pipe-hold-indices %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @same_rows_in_every_iteration
// CHECK: %[[ROWS:.*]] = tile.load
// CHECK-NEXT: %[[HELD:.*]] = pipe.hold %[[ROWS]]
// CHECK-NEXT: scf.for
// CHECK-NOT: tile.load
// CHECK: pipe.copy cp_async %arg0{{ ?}}[%[[HELD]] :
func.func @same_rows_in_every_iteration(%a: !a {tile.name = "a"}, %ids: memref<?xi32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x]
  pipe.role producer 0 threads 32 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0 {bytes = 0}
      %x = pipe.field %ring[%slot] 0 : !x
      %rows = tile.load %ids[%c0] along [0] : memref<?xi32> -> tensor<64x1xi32>
      pipe.copy cp_async %a[%rows : tensor<64x1xi32>, %i] along [-1, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @other_rows_in_each
// CHECK: scf.for
// CHECK: %[[HELD:.*]] = pipe.hold
// CHECK-NEXT: pipe.copy cp_async %{{.*}}[%[[HELD]]
func.func @other_rows_in_each(%a: !a {tile.name = "a"}, %ids: memref<?xi32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x]
  pipe.role producer 0 threads 32 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      %slot = pipe.acquire %ring producer 0 {bytes = 0}
      %x = pipe.field %ring[%slot] 0 : !x
      %rows = tile.load %ids[%i] along [0] : memref<?xi32> -> tensor<64x1xi32>
      pipe.copy cp_async %a[%rows : tensor<64x1xi32>, %i] along [-1, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  return
}

// -----

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @previous_kernel_may_be_writing_them
// CHECK-NOT: pipe.hold
// CHECK: pipe.grid_wait
func.func @previous_kernel_may_be_writing_them(%a: !a {tile.name = "a"}, %ids: memref<?xi32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = pipe.ring [!x]
  pipe.role producer 0 threads 32 {
    scf.for %i = %c0 to %n step %c1 : i32 {
      pipe.grid_wait once
      %slot = pipe.acquire %ring producer 0 {bytes = 0}
      %x = pipe.field %ring[%slot] 0 : !x
      %rows = tile.load %ids[%c0] along [0] : memref<?xi32> -> tensor<64x1xi32>
      pipe.copy cp_async %a[%rows : tensor<64x1xi32>, %i] along [-1, 1] to %x : !a, !x
      pipe.publish %ring[%slot]
    }
  }
  return
}
