// RUN: gemm-opt --mlir-print-local-scope --pipe-plan-stores %s --split-input-file --verify-diagnostics | FileCheck %s

!out = memref<?x64xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
// CHECK-LABEL: @each_warp_stages_its_rows_for_tma
// CHECK-DAG: %[[MAP:.*]] = pipe.tensor_map %arg1 order [1, 0] box [16, 64] swizzle 128
// CHECK-DAG: %[[STAGING:.*]] = pipe.staging warps 1 buffers 1 bytes 2048
// CHECK: pipe.staged_store %arg0, {{.*}} through %[[STAGING]] as {{.*}} map %[[MAP]]
func.func @each_warp_stages_its_rows_for_tma(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 2048>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x64xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
// CHECK-LABEL: @epilogue_is_cut_with_its_store
// CHECK: tile.slice %arg0 dim 1 at 0
// CHECK: arith.mulf {{.*}} tensor<64x32xbf16
// CHECK: pipe.staged_store
// CHECK: tile.slice %arg0 dim 1 at 32
// CHECK: arith.mulf {{.*}} tensor<64x32xbf16
// CHECK: pipe.staged_store
func.func @epilogue_is_cut_with_its_store(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 1024>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    %square = arith.mulf %t, %t : !t
    tile.store %square, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<64x?xbf16, strided<[1, 64]>>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
// CHECK-LABEL: @warpgroup_stages_a_transposed_tile
// CHECK: pipe.staging warps 4
func.func @warpgroup_stages_a_transposed_tile(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 2048>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x60xbf16, strided<[64, 1]>>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
// CHECK-LABEL: @tma_would_write_past_a_ragged_row
// CHECK: pipe.staged_store {{.*}} as !pipe.buffer<{{[^>]*}}> :
func.func @tma_would_write_past_a_ragged_row(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 2048>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x64xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
// CHECK-LABEL: @tma_cannot_start_at_a_negative_row
// CHECK: pipe.staged_store {{.*}} as !pipe.buffer<{{[^>]*}}> :
func.func @tma_cannot_start_at_a_negative_row(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 2048>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    tile.store %t, %out[%i, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x64xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[reg:4, warp:4, lane:4/8], [lane:8, reg:8]>>
// CHECK-LABEL: @long_runs_go_directly
// CHECK-NOT: pipe.staging
// CHECK: tile.store
func.func @long_runs_go_directly(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 2048>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x64xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
// CHECK-LABEL: @store_outside_any_loop
// CHECK: %[[MAP:.*]] = pipe.tensor_map
// CHECK: pipe.staged_store {{.*}} map %[[MAP]]
func.func @store_outside_any_loop(%t: !t, %out: !out) {
  %c0 = arith.constant 0 : i32
  tile.store %t, %out[%c0, %c0] : !t, !out
  return
}

// -----

!out = memref<?x64xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
// CHECK-LABEL: @no_staging_memory
// CHECK-NOT: pipe.staging
// CHECK: tile.store
func.func @no_staging_memory(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 0>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x64xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @staged_without_memory(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 0, transfers = {arg1 = "staged"}>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    // expected-error @below {{`arg1` cannot be stored by staged: no chunk of it fits in the staging memory}}
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x64xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @store_by_cp_async(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<transfers = {arg1 = "cp_async"}>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    // expected-error @below {{a store goes by tma, staged or direct}}
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x?xbf16>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @tma_of_a_ragged_row(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<transfers = {arg1 = "tma"}>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    // expected-error @below {{`arg1` cannot be stored by tma: its rows may end off a multiple of 16 bytes}}
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x?xbf16, strided<[?, 2]>>
!t = tensor<64x64xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @staging_of_a_strided_view(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<transfers = {arg1 = "staged"}>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    // expected-error @below {{it is not contiguous along the tile}}
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x64xbf16>
!t = tensor<1x32xbf16, #pipe.layout<[], [lane:32]>>
func.func @staging_of_a_small_tile(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<transfers = {arg1 = "staged"}>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    // expected-error @below {{the tile is too small to give each thread its own elements}}
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

// CHECK-LABEL: @tma_adds_in_place_of_a_load
// CHECK-NOT: tile.load
// CHECK: pipe.staged_store {{.*}} adds :
!out = memref<?x64xf32>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @tma_adds_in_place_of_a_load(%t: !t, %out: !out, %n: i32) {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    %old = tile.load %out[%c0, %c0] : !out -> !t
    %new = arith.addf %t, %old : !t
    tile.store %new, %out[%c0, %c0] : !t, !out
  }
  return
}

// -----

// CHECK-LABEL: @a_sum_that_is_needed_again_is_loaded
// CHECK: tile.load
// CHECK-NOT: adds
!out = memref<?x64xf32>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
func.func @a_sum_that_is_needed_again_is_loaded(%t: !t, %out: !out, %copy: !out, %n: i32) {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    %old = tile.load %out[%c0, %c0] : !out -> !t
    %new = arith.addf %t, %old : !t
    tile.store %new, %out[%c0, %c0] : !t, !out
    tile.store %new, %copy[%c0, %c0] : !t, !out
  }
  return
}

// -----

!out = memref<?x160xbf16>
!t = tensor<64x160xbf16, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:20, lane:4, reg:2]>>
// Chunks of 40 columns would fit too, but their rows end inside a sector.
// CHECK-LABEL: @chunks_fill_whole_sectors
// CHECK: pipe.tensor_map %arg1 order [1, 0] box [16, 32] swizzle 64
func.func @chunks_fill_whole_sectors(%t: !t, %out: !out, %n: i32)
    attributes {tile.schedule = #tile.schedule<staging = 2048>} {
  %c0 = arith.constant 0 : i32
  tile.work (%i) in (%n) {
    tile.store %t, %out[%c0, %c0] : !t, !out
  }
  return
}
