// Every operation and attribute prints in a form that parses back, in both syntaxes.
// RUN: gemm-opt %s | gemm-opt | FileCheck %s
// RUN: gemm-opt %s --mlir-print-op-generic | gemm-opt | FileCheck %s

// CHECK-LABEL: func.func @schedule
// CHECK-SAME: {tile.align = 4 : i64, tile.constant, tile.name = "a"}
// CHECK-SAME: #tile.schedule<warpgroups = 2, cluster = [2, 1], split_k = 2, swap = true, stages = 4, piece = 64, in_flight = 2, unroll = 3, band = 5,
// CHECK-SAME: overlap_epilogue = false, staging = 2048, ctas_per_sm = 1, dependent_launch = true, prefetch = 6, timeline = false,
// CHECK-SAME: transfers = {a = "cp_async"}, eviction = {a = "first"}>
func.func @schedule(%a: memref<?xf32> {tile.name = "a", tile.align = 4, tile.constant}) attributes {
    tile.schedule = #tile.schedule<
      eviction = {a = "first"}, transfers = {a = "cp_async"}, warpgroups = 2, cluster = [2, 1],
      split_k = 2, swap = true, stages = 4, piece = 64, in_flight = 2, unroll = 3, band = 5,
      overlap_epilogue = false, staging = 2048, ctas_per_sm = 1, dependent_launch = true,
      prefetch = 6, timeline = false>} {
  return
}

// CHECK-LABEL: func.func @empty_schedule
// CHECK-SAME: #tile.schedule<>
func.func @empty_schedule() attributes {tile.schedule = #tile.schedule<>} {
  return
}

// CHECK-LABEL: func.func @memory
func.func @memory(%a: memref<?x64xf32>, %rows: tensor<8x1xi32>, %ok: i1) {
  // CHECK: %[[M:.*]] = tile.dim %arg0, 0 : memref<?x64xf32>
  %m = tile.dim %a, 0 : memref<?x64xf32>
  // CHECK: tile.require %arg2, "must fit"{{$}}
  // CHECK: tile.require %arg2, "must fit" for "a"
  tile.require %ok, "must fit"
  tile.require %ok, "must fit" for "a"
  // CHECK: tile.work (%[[I:.*]], %[[J:.*]]) in (%[[M]], %[[M]]) {
  tile.work (%i, %j) in (%m, %m) {
    // CHECK: tile.load %arg0{{ ?}}[%[[I]], %[[J]]] : memref<?x64xf32> -> f32
    %scalar = tile.load %a[%i, %j] : memref<?x64xf32> -> f32
    // CHECK: tile.load %arg0{{ ?}}[%[[I]], %[[J]]] along [1, 0] block [128, 1] by staged : {{.*}} -> tensor<8x4xf32>
    %x = tile.load %a[%i, %j] along [1, 0] block [128, 1] by staged : memref<?x64xf32> -> tensor<8x4xf32>
    // CHECK: tile.load %arg0{{ ?}}[%arg1 : tensor<8x1xi32>, %[[J]]] along [-1, 1]
    %y = tile.load %a[%rows : tensor<8x1xi32>, %j] along [-1, 1] : memref<?x64xf32> -> tensor<8x4xf32>
    // CHECK: tile.store %{{.*}}, %arg0{{ ?}}[%[[I]], %[[J]]] : tensor<8x4xf32>, memref<?x64xf32>
    tile.store %x, %a[%i, %j] : tensor<8x4xf32>, memref<?x64xf32>
    // CHECK: tile.store %{{.*}}, %arg0{{ ?}}[%arg1 : tensor<8x1xi32>, %[[J]]] along [-1, 1] until %[[M]] dim 0 when %arg2
    tile.store %y, %a[%rows : tensor<8x1xi32>, %j] along [-1, 1] until %m dim 0 when %ok
        : tensor<8x4xf32>, memref<?x64xf32>
  }
  return
}

!x = tensor<64x64xf8E4M3FN>
!w = tensor<8x64xf8E5M2>
!d = tensor<64x8xf32>
// CHECK-LABEL: func.func @dots
func.func @dots(%x: !x, %w: !w, %acc: !d, %sx: tensor<64x2xf32>, %sw: tensor<8x1xf32>) {
  // CHECK: tile.dot %arg0, %arg1, %arg2 : tensor<64x64xf8E4M3FN>, tensor<8x64xf8E5M2> -> tensor<64x8xf32>
  %plain = tile.dot %x, %w, %acc : !x, !w -> !d
  // CHECK: tile.scaled_dot %arg0 by %arg3, %arg1 by %arg4, %arg2 : tensor<64x64xf8E4M3FN> by tensor<64x2xf32>,
  %scaled = tile.scaled_dot %x by %sx, %w by %sw, %acc : !x by tensor<64x2xf32>, !w by tensor<8x1xf32> -> !d
  // CHECK: %[[FIRST:.*]] = tile.dot_start %arg0, %arg1 : {{.*}} -> !tile.in_flight<tensor<64x8xf32>>
  %first = tile.dot_start %x, %w : !x, !w -> !tile.in_flight<!d>
  // CHECK: %[[SECOND:.*]] = tile.dot_start %arg0, %arg1, %[[FIRST]] :
  %second = tile.dot_start %x, %w, %first : !x, !w, !tile.in_flight<!d> -> !tile.in_flight<!d>
  // CHECK: tile.dot_await %[[SECOND]] : tensor<64x8xf32>
  %sum = tile.dot_await %second : !d
  return
}

// CHECK-LABEL: func.func @shapes
func.func @shapes(%s: f32, %row: tensor<1x8xf32>, %t: tensor<4x8xf32>) {
  // CHECK: tile.splat %arg0 : tensor<4x8xf32>
  // CHECK: tile.iota 1 : tensor<1x8xi32>
  // CHECK: tile.broadcast %arg1 : tensor<1x8xf32> -> tensor<4x8xf32>
  // CHECK: tile.reshape %arg2 : tensor<4x8xf32> -> tensor<32xf32>
  // CHECK: tile.transpose %arg2 [1, 0] : tensor<4x8xf32> -> tensor<8x4xf32>
  // CHECK: tile.slice %arg2 dim 1 at 6 : tensor<4x8xf32> -> tensor<4x2xf32>
  // CHECK: tile.reduce %arg2 min dim 0 : tensor<4x8xf32> -> tensor<1x8xf32>
  // CHECK: tile.concat %arg1, %arg1 dim 0 : tensor<1x8xf32>, tensor<1x8xf32> -> tensor<2x8xf32>
  %0 = tile.splat %s : tensor<4x8xf32>
  %1 = tile.iota 1 : tensor<1x8xi32>
  %2 = tile.broadcast %row : tensor<1x8xf32> -> tensor<4x8xf32>
  %3 = tile.reshape %t : tensor<4x8xf32> -> tensor<32xf32>
  %4 = tile.transpose %t [1, 0] : tensor<4x8xf32> -> tensor<8x4xf32>
  %5 = tile.slice %t dim 1 at 6 : tensor<4x8xf32> -> tensor<4x2xf32>
  %6 = tile.reduce %t min dim 0 : tensor<4x8xf32> -> tensor<1x8xf32>
  %7 = tile.concat %row, %row dim 0 : tensor<1x8xf32>, tensor<1x8xf32> -> tensor<2x8xf32>
  return
}
