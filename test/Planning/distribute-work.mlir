// RUN: gemm-opt --tile-distribute-work %s --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @clusters_take_items_in_turn
// CHECK: tile.require {{.*}} "has 2^30 or more items of work"
// CHECK: pipe.grid at_most %[[ITEMS:.*]]
// CHECK: pipe.work %[[ITEM:.*]] in %[[ITEMS]]
// CHECK: tile.store %arg0, %arg1{{ ?}}[%[[ITEM]]] :
func.func @clusters_take_items_in_turn(%t: tensor<8xf32>, %a: memref<64xf32>, %n: i32) {
  tile.work (%i) in (%n) {
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @cta_past_the_edge_repeats_the_last_item_without_storing
// CHECK: %[[RANK:.*]] = pipe.cluster_rank 0
// CHECK: %[[ITEM:.*]] = arith.addi %{{.*}}, %[[RANK]]
// CHECK: %[[LIVE:.*]] = arith.cmpi slt, %[[ITEM]], %arg2
// CHECK: %[[LAST:.*]] = arith.minui %[[ITEM]]
// CHECK: tile.store %arg0, %arg1{{ ?}}[%[[LAST]]] when %[[LIVE]]
func.func @cta_past_the_edge_repeats_the_last_item_without_storing(%t: tensor<8xf32>, %a: memref<64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  tile.work (%i) in (%n) {
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @whole_clusters_need_no_guard
// CHECK: pipe.cluster_rank 0
// CHECK-NOT: when
// CHECK: return
func.func @whole_clusters_need_no_guard(%t: tensor<8xf32>, %a: memref<64xf32>, %n: i32)
    attributes {tile.schedule = #tile.schedule<cluster = [2]>} {
  %c6 = arith.constant 6 : i32
  tile.work (%i) in (%c6) {
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

func.func @constant_counts_overflow(%t: tensor<8xf32>, %a: memref<64xf32>, %n: i32) {
  %c65536 = arith.constant 65536 : i32
  // expected-error @below {{the work loop has 2^30 or more items}}
  tile.work (%i, %j) in (%c65536, %c65536) {
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @count_read_on_the_device_fills_the_gpu
// CHECK: pipe.grid{{$}}
func.func @count_read_on_the_device_fills_the_gpu(%counts: memref<4xi32>, %t: tensor<8xf32>, %a: memref<64xf32>, %n: i32) {
  %count = tile.load %counts[%n] : memref<4xi32> -> i32
  tile.work (%i) in (%count) {
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

// CHECK-LABEL: @loop_takes_its_own_fields
// CHECK-SAME: tile.schedule = #tile.schedule<stages = 2>
// CHECK: pipe.work {{.*}} {tile.chosen = #tile.schedule<unroll = 2>, tile.schedule = #tile.schedule<band = 4>}
func.func @loop_takes_its_own_fields(%t: tensor<8xf32>, %a: memref<64xf32>, %n: i32) attributes {
    tile.schedule = #tile.schedule<stages = 2, band = 4>, tile.chosen = #tile.schedule<unroll = 2>} {
  // expected-warning @below {{`band` has no effect: the work loop has only one axis}}
  tile.work (%i) in (%n) {
    tile.store %t, %a[%i] : tensor<8xf32>, memref<64xf32>
  }
  return
}

// -----

!x = tensor<64x64xbf16>
!t = tensor<64x64xf32>
// The order depends on how many clusters there are, so that each gets long items and short ones.
// CHECK-LABEL: @growing_items_are_balanced
// CHECK: %[[CLUSTERS:.*]] = pipe.cluster_count
// CHECK: pipe.work %[[ITEM:.*]] in
// CHECK: arith.div{{.*}} %[[ITEM]], %[[CLUSTERS]]
func.func @growing_items_are_balanced(%x: !x, %zero: !t, %out: memref<?x64xf32>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  tile.work (%i) in (%n) {
    %sum = scf.for %k = %c0 to %i step %c1 iter_args(%acc = %zero) -> !t : i32 {
      %next = tile.dot %x, %x, %acc : !x, !x -> !t
      scf.yield %next : !t
    }
    tile.store %sum, %out[%i, %c0] : !t, memref<?x64xf32>
  }
  return
}
