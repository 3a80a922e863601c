// RUN: gemm-opt --tile-resolve-schedule %s --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @a_warpgroup_for_each_64_rows
// CHECK-SAME: warpgroups = 3, cluster = [1], split_k = 1, swap = false
func.func @a_warpgroup_for_each_64_rows(%x: tensor<192x32xbf16>, %w: tensor<64x32xbf16>, %acc: tensor<192x64xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    %d = tile.dot %x, %w, %acc : tensor<192x32xbf16>, tensor<64x32xbf16> -> tensor<192x64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @few_rows_swap_the_operands
// CHECK-SAME: warpgroups = 1, {{.*}} swap = true
func.func @few_rows_swap_the_operands(%x: tensor<16x32xbf16>, %w: tensor<64x32xbf16>, %acc: tensor<16x64xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    %d = tile.dot %x, %w, %acc : tensor<16x32xbf16>, tensor<64x32xbf16> -> tensor<16x64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @requests_are_kept
// CHECK-SAME: tile.chosen = #tile.schedule<split_k = 1, ctas_per_sm = 1, prefetch = 0>
// CHECK-SAME: tile.schedule = #tile.schedule<warpgroups = 1, cluster = [2], swap = true, stages = 2, in_flight = 1, band = 3, dependent_launch = false>
func.func @requests_are_kept(%x: tensor<128x32xbf16>, %w: tensor<64x32xbf16>, %acc: tensor<128x64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 1, cluster = [2], swap = true, stages = 2, in_flight = 1, band = 3,
                                               dependent_launch = false>} {
  tile.work (%i) in (%n) {
    %d = tile.dot %x, %w, %acc : tensor<128x32xbf16>, tensor<64x32xbf16> -> tensor<128x64xf32>
  }
  return
}

// -----

!x = tensor<128x128xf8E4M3FN>
!w = tensor<256x128xf8E4M3FN>
!sx = tensor<128x1xf32>
!sw = tensor<256x1xf32>
!d = tensor<128x256xf32>
// CHECK-LABEL: @piece_shrinks_to_fit_the_registers
// CHECK-SAME: tile.chosen = {{.*}} piece = {{32|64}},
func.func @piece_shrinks_to_fit_the_registers(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %out: memref<?x?xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2, in_flight = 2>} {
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
    tile.store %d, %out[%i, %i] : !d, memref<?x?xf32>
  }
  return
}

// -----

!x = tensor<128x128xf8E4M3FN>
!w = tensor<256x128xf8E4M3FN>
!sx = tensor<128x1xf32>
!sw = tensor<256x1xf32>
!d = tensor<128x256xf32>
// CHECK-LABEL: @no_registers_for_a_second_partial_sum
// CHECK-SAME: tile.chosen = {{.*}} in_flight = 1
func.func @no_registers_for_a_second_partial_sum(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %out: memref<?x?xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2, piece = 128>} {
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
    tile.store %d, %out[%i, %i] : !d, memref<?x?xf32>
  }
  return
}

// -----

!x = tensor<128x128xf8E4M3FN>
!w = tensor<256x128xf8E4M3FN>
!sx = tensor<128x1xf32>
!sw = tensor<256x1xf32>
!d = tensor<128x256xf32>
// CHECK-LABEL: @column_scales_take_registers_from_the_piece
// CHECK-SAME: tile.chosen = {{.*}} piece = 64,
func.func @column_scales_take_registers_from_the_piece(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
  }
  return
}

// CHECK-LABEL: @constant_scales_take_none
// CHECK-SAME: tile.chosen = {{.*}} piece = 128,
func.func @constant_scales_take_none(%x: !x, %sx: !sx, %w: !w, %acc: !d, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  %sw = arith.constant dense<1.0> : !sw
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
  }
  return
}

// -----

// CHECK-LABEL: @large_tile_without_dots_gets_more_threads
// CHECK-SAME: warpgroups = 4
func.func @large_tile_without_dots_gets_more_threads(%s: f32, %n: i32) {
  tile.work (%i) in (%n) {
    %t = tile.splat %s : tensor<128x128xf32>
  }
  return
}

// -----

// CHECK-LABEL: @roles_decide_a_hand_written_kernel
// CHECK-SAME: #tile.schedule<warpgroups = 2, dependent_launch = true>
func.func @roles_decide_a_hand_written_kernel() {
  pipe.grid
  pipe.role threads 256 {
    pipe.grid_wait
  }
  return
}

// -----

func.func @no_side_fills_wgmma(%x: tensor<32x32xbf16>, %w: tensor<32x32xbf16>, %acc: tensor<32x32xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    // expected-error @below {{wgmma cannot cover this 32 x 32 dot: it needs a multiple of 64 rows}}
    %d = tile.dot %x, %w, %acc : tensor<32x32xbf16>, tensor<32x32xbf16> -> tensor<32x32xf32>
  }
  return
}

// -----

func.func @too_many_warpgroups(%x: tensor<64x32xbf16>, %w: tensor<8x32xbf16>, %acc: tensor<64x8xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  tile.work (%i) in (%n) {
    // expected-error @below {{a multiple of 8 the other way for each of 2 warpgroups}}
    %d = tile.dot %x, %w, %acc : tensor<64x32xbf16>, tensor<8x32xbf16> -> tensor<64x8xf32>
  }
  return
}

// -----

!x = tensor<64x128xf8E4M3FN>
!w = tensor<128x128xf8E4M3FN>
!sx = tensor<64x1xf32>
!sw = tensor<128x1xf32>
!d = tensor<64x128xf32>
// expected-error @below {{`piece` must be a multiple of 8 that divides 128}}
func.func @piece_does_not_divide(%x: !x, %sx: !sx, %w: !w, %sw: !sw, %acc: !d, %out: memref<?x?xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<piece = 48>} {
  tile.work (%i) in (%n) {
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by !sx, !w by !sw -> !d
    tile.store %d, %out[%i, %i] : !d, memref<?x?xf32>
  }
  return
}

// -----

// expected-error @below {{`cluster` needs one entry for each of the work loop's 1 axes}}
func.func @cluster_of_another_rank(%n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2, 1]>} {
  tile.work (%i) in (%n) {
  }
  return
}

// -----

// expected-error @below {{`prefetch` needs `dependent_launch`}}
func.func @prefetch_without_dependent_launch(%n: i32)
    attributes {tile.schedule = #tile.schedule<dependent_launch = false, prefetch = 2>} {
  tile.work (%i) in (%n) {
  }
  return
}
