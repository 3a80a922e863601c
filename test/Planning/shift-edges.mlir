// RUN: gemm-opt --tile-shift-edges %s | FileCheck %s

!view = memref<?x64xbf16>
!t = tensor<128x64xbf16>

// CHECK-LABEL: @the_last_tile_moves_back
// CHECK: %[[M:.*]] = arith.minsi
// CHECK: tile.load %arg0[%[[M]],
// CHECK: tile.store %{{.*}}, %arg1[%[[M]],
func.func @the_last_tile_moves_back(%in: !view, %out: !view)
    attributes {tile.schedule = #tile.schedule<shift_edges = true>} {
  %c0 = arith.constant 0 : i32
  %c128 = arith.constant 128 : i32
  %M = tile.dim %out, 0 : !view
  %rows = arith.ceildivsi %M, %c128 : i32
  tile.work (%i) in (%rows) {
    %m = arith.muli %i, %c128 : i32
    %x = tile.load %in[%m, %c0] : !view -> !t
    tile.store %x, %out[%m, %c0] : !t, !view
  }
  return
}

// Rows that two tiles share would be updated twice.
// CHECK-LABEL: @an_update_in_place_stays
// CHECK-NOT: arith.minsi
func.func @an_update_in_place_stays(%out: !view)
    attributes {tile.schedule = #tile.schedule<shift_edges = true>} {
  %c0 = arith.constant 0 : i32
  %c128 = arith.constant 128 : i32
  %M = tile.dim %out, 0 : !view
  %rows = arith.ceildivsi %M, %c128 : i32
  tile.work (%i) in (%rows) {
    %m = arith.muli %i, %c128 : i32
    %x = tile.load %out[%m, %c0] : !view -> !t
    %y = arith.addf %x, %x : !t
    tile.store %y, %out[%m, %c0] : !t, !view
  }
  return
}
