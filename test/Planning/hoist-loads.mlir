// RUN: gemm-opt --pipe-hoist-loads %s --split-input-file | FileCheck %s

!view = memref<?xf32>
!row = tensor<1024xf32, #pipe.layout<[reg:2, warp:4, lane:32, reg:4]>>
// CHECK-LABEL: @a_load_passes_a_store
// CHECK: tile.load %arg0
// CHECK-NEXT: tile.load %arg1
// CHECK-NEXT: pipe.anchor
// CHECK-NEXT: tile.store
func.func @a_load_passes_a_store(%x: !view, %y: !view, %first: !view, %second: !view, %n: i32) {
  pipe.work %i in %n {
    %a = tile.load %x[%i] : !view -> !row
    tile.store %a, %first[%i] : !row, !view
    %b = tile.load %y[%i] : !view -> !row
    tile.store %b, %second[%i] : !row, !view
  }
  return
}

// -----

!view = memref<?xf32>
!row = tensor<1024xf32, #pipe.layout<[reg:2, warp:4, lane:32, reg:4]>>
// CHECK-LABEL: @an_update_in_place_loads_everything_first
// CHECK: tile.load
// CHECK: pipe.anchor
// CHECK-NEXT: tile.store
func.func @an_update_in_place_loads_everything_first(%x: !view, %n: i32) {
  pipe.work %i in %n {
    %a = tile.load %x[%i] : !view -> !row
    %twice = arith.addf %a, %a : !row
    tile.store %twice, %x[%i] : !row, !view
  }
  return
}

// -----

!view = memref<?xf32>
!row = tensor<4096xf32, #pipe.layout<[reg:8, warp:4, lane:32, reg:4]>>
// CHECK-LABEL: @a_load_stays_if_registers_are_short
// CHECK: tile.store
// CHECK-NEXT: tile.load
func.func @a_load_stays_if_registers_are_short(%x: !view, %y: !view, %first: !view, %second: !view, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 1, ctas_per_sm = 8>} {
  pipe.work %i in %n {
    %a = tile.load %x[%i] : !view -> !row
    tile.store %a, %first[%i] : !row, !view
    %b = tile.load %y[%i] : !view -> !row
    tile.store %b, %second[%i] : !row, !view
  }
  return
}
