// RUN: gemm-opt --pipe-split-roles %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!a = memref<128x256xbf16>
!out = memref<128x64xf32>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @each_role_repeats_the_loops_round_its_own_effects
// CHECK: pipe.ring
// CHECK: pipe.role threads 128
// CHECK: pipe.work
// CHECK: scf.for {{.*}} iter_args
// CHECK-NEXT: pipe.wait
// CHECK: pipe.role producer 0 threads 1 {
// CHECK-NEXT: pipe.work
// CHECK-NEXT: scf.for {{[^(]*$}}
// CHECK: pipe.copy tma
// CHECK-NEXT: pipe.publish
// CHECK-NEXT: }
// CHECK: pipe.role producer 1 threads 32 {
// CHECK: pipe.copy cp_async
func.func @each_role_repeats_the_loops_round_its_own_effects(%a: !a {tile.name = "a"}, %out: !out {tile.name = "out"}, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zero = arith.constant dense<0.0> : !t
  %ring = pipe.ring [!x, !x]
  pipe.work %item in %n {
    %sum = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %first = pipe.acquire %ring producer 0
      %f0 = pipe.field %ring[%first] 0 : !x
      pipe.copy tma %a[%c0, %c0] along [0, 1] to %f0 : !a, !x
      pipe.publish %ring[%first]
      %second = pipe.acquire %ring producer 1
      %f1 = pipe.field %ring[%second] 1 : !x
      pipe.copy cp_async %a[%c0, %c0] along [0, 1] to %f1 : !a, !x
      pipe.publish %ring[%second]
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

!a = memref<128x256xbf16>
!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @only_a_constant_view_goes_ahead_of_the_previous_kernel
// CHECK: pipe.role threads
// CHECK-NEXT: pipe.grid_wait then_launch
// CHECK: pipe.role producer 0
// CHECK-NEXT: pipe.work
// CHECK-NEXT: pipe.grid_wait once
// CHECK: pipe.role producer 2
// CHECK-NOT: pipe.grid_wait
// CHECK: return
func.func @only_a_constant_view_goes_ahead_of_the_previous_kernel(%a: !a {tile.name = "a"}, %b: !a {tile.name = "b", tile.constant}, %n: i32)
    attributes {tile.schedule = #tile.schedule<launch_after_wait = true>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x, !x]
  pipe.grid_wait
  pipe.work %item in %n {
    %first = pipe.acquire %ring producer 0
    %f0 = pipe.field %ring[%first] 0 : !x
    pipe.copy tma %a[%c0, %c0] along [0, 1] to %f0 : !a, !x
    pipe.publish %ring[%first]
    %second = pipe.acquire %ring producer 2
    %f1 = pipe.field %ring[%second] 1 : !x
    pipe.copy tma %b[%c0, %c0] along [0, 1] to %f1 : !a, !x
    pipe.publish %ring[%second]
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  return
}

// -----

// CHECK-LABEL: @a_lone_consumer_finds_its_first_tile_before_it_waits
// CHECK: pipe.work
// CHECK-NEXT: arith.muli
// CHECK-NEXT: pipe.grid_wait once
// CHECK-NEXT: tile.load
// CHECK: }
// CHECK-NEXT: pipe.grid_wait
func.func @a_lone_consumer_finds_its_first_tile_before_it_waits(%x: memref<?xf32>, %out: memref<?xf32>, %n: i32) {
  pipe.grid_wait
  pipe.work %i in %n {
    %start = arith.muli %i, %n : i32
    %tile = tile.load %x[%start] : memref<?xf32> -> tensor<128xf32>
    tile.store %tile, %out[%start] : tensor<128xf32>, memref<?xf32>
  }
  return
}
