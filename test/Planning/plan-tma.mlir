// RUN: gemm-opt --pipe-plan-tma %s --split-input-file --verify-diagnostics | FileCheck %s

!a = memref<?x?xbf16>
!x = !pipe.buffer<64x256xbf16, minor 1, swizzle 128>
// CHECK-LABEL: @box_is_one_panel
// CHECK: %[[MAP:.*]] = pipe.tensor_map %arg0 order [1, 0] box [64, 64] swizzle 128
// CHECK: pipe.copy tma {{.*}} map %[[MAP]]
func.func @box_is_one_panel(%a: !a) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  return
}

// -----

!a = memref<?x?xbf16>
!x = !pipe.buffer<384x64xbf16, minor 1, swizzle 128>
// CHECK-LABEL: @tall_tile_is_cut_into_equal_boxes
// CHECK: box [192, 64]
func.func @tall_tile_is_cut_into_equal_boxes(%a: !a) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  return
}

// -----

!a = memref<?x?xbf16>
!x = !pipe.buffer<128x64xbf16, minor 1, swizzle 128>
// CHECK-LABEL: @each_cta_of_a_multicast_sends_its_part
// CHECK: box [32, 64]
func.func @each_cta_of_a_multicast_sends_its_part(%a: !a)
    attributes {tile.schedule = #tile.schedule<cluster = [4]>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  pipe.copy multicast %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
  return
}

// -----

!a = memref<?x?xbf16, strided<[1, ?]>>
!x = !pipe.buffer<64x8xbf16, minor 0>
// CHECK-LABEL: @column_major_view
// CHECK: order [0, 1] box [64, 8] swizzle 0
func.func @column_major_view(%a: !a) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  return
}

// -----

!a = memref<?x?xbf16>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
// CHECK-LABEL: @equal_copies_share_a_map
// CHECK: %[[MAP:.*]] = pipe.tensor_map
// CHECK-NOT: pipe.tensor_map
// CHECK-COUNT-2: map %[[MAP]]
func.func @equal_copies_share_a_map(%a: !a) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  return
}

// -----

!a = memref<?x?xbf16>
!x = !pipe.buffer<64x4xbf16, minor 1>
func.func @narrow_rows(%a: !a) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  // expected-error @below {{TMA cannot load `arg0`: the tile's rows are not multiples of 16 bytes}}
  pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  return
}

// -----

!a = memref<?x?xbf16>
!x = !pipe.buffer<1x512xbf16, minor 1>
func.func @wide_rows(%a: !a) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  // expected-error @below {{the tile is over 256 elements wide}}
  pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  return
}

// -----

!a = memref<?x?xbf16>
!x = !pipe.buffer<8x64xbf16, minor 1, swizzle 128>
func.func @parts_inside_a_swizzle_pattern(%a: !a)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  // expected-error @below {{the tile's rows do not divide into aligned boxes}}
  pipe.copy multicast %a[%c0, %c0] along [0, 1] to %x {axis = 0} : !a, !x
  return
}

// -----

!a = memref<8x64xbf16, strided<[-64, 1]>>
!x = !pipe.buffer<8x64xbf16, minor 1, swizzle 128>
func.func @backward_stride(%a: !a) {
  %c0 = arith.constant 0 : i32
  %ring = pipe.ring [!x]
  %slot = pipe.acquire %ring producer 0
  %x = pipe.field %ring[%slot] 0 : !x
  // expected-error @below {{one of its strides is 0, negative or huge}}
  pipe.copy tma %a[%c0, %c0] along [0, 1] to %x : !a, !x
  return
}
