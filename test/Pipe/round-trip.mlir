// Every operation, type and attribute prints in a form that parses back, in both syntaxes.
// RUN: gemm-opt %s | gemm-opt --mlir-print-local-scope | FileCheck %s
// RUN: gemm-opt %s --mlir-print-op-generic | gemm-opt --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: func.func private @equal_layouts_are_spelt_alike
// CHECK-SAME: tensor<128x4xf32, #pipe.layout<[warp:4, lane:32], [reg:4]>>
// CHECK-SAME: tensor<1x6xf32, #pipe.layout<[], [warp:3/4, lane:2/16]>>
func.func private @equal_layouts_are_spelt_alike(
    tensor<128x4xf32, #pipe.layout<[warp:2/2, warp:2/1, lane:8/4, lane:4], [reg:2, reg:1, reg:2]>>,
    tensor<1x6xf32, #pipe.layout<[lane:1], [warp:3/4, lane:2/16]>>)

!a = memref<?x64xbf16>
!x = !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
!d = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!rows = tensor<64x1xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], []>>

// CHECK-LABEL: func.func @operations
func.func @operations(%a: !a, %n: i32, %ok: i1)
    attributes {tile.schedule = #tile.schedule<cluster = [2], split_k = 2>} {
  // CHECK: pipe.grid at_most %arg1 {threads = 160 : i64}
  // CHECK: %[[ID:.*]] = pipe.cluster_id
  // CHECK: pipe.cluster_count
  // CHECK: pipe.cluster_rank 1
  pipe.grid at_most %n {threads = 160}
  %id = pipe.cluster_id
  %count = pipe.cluster_count
  %rank = pipe.cluster_rank 1
  // CHECK: %[[MAP:.*]] = pipe.tensor_map %arg0 order [1, 0] box [32, 64] swizzle 128 : memref<?x64xbf16>
  // CHECK: %[[STAGING:.*]] = pipe.staging warps 4 buffers 2 bytes 8192
  // CHECK: %[[RING:.*]] = pipe.ring [!pipe.buffer<64x64xbf16, minor 1, swizzle 128>] depth 4 multicast {full_arrivals = 1 : i64}
  %map = pipe.tensor_map %a order [1, 0] box [32, 64] swizzle 128 : !a
  %staging = pipe.staging warps 4 buffers 2 bytes 8192
  %ring = pipe.ring [!x] depth 4 multicast {full_arrivals = 1}

  // CHECK: pipe.role producer 0 threads 1 attributes {first_warp = 4 : i64} {
  // CHECK-NEXT: pipe.prefetch %arg0{{ ?}}[%[[ID]], %arg1] along [0, 1] as !pipe.buffer<{{.*}}> producer 0
  // CHECK-NEXT: pipe.grid_wait
  // CHECK-NEXT: %[[SLOT:.*]] = pipe.acquire %[[RING]] producer 0 {bytes = 8192 : i64}
  // CHECK-NEXT: %[[X:.*]] = pipe.field %[[RING]][%[[SLOT]]] 0
  // CHECK-NEXT: pipe.copy multicast %arg0{{ ?}}[%[[ID]], %arg1] along [0, 1] map %[[MAP]] to %[[X]] evict first {axis = 0 : i64}
  // CHECK-NEXT: pipe.publish %[[RING]][%[[SLOT]]]
  // CHECK-NEXT: pipe.drain %[[RING]]
  pipe.role producer 0 threads 1 attributes {first_warp = 4} {
    pipe.prefetch %a[%id, %n] along [0, 1] as !x producer 0 : !a
    pipe.grid_wait
    %slot = pipe.acquire %ring producer 0 {bytes = 8192}
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.copy multicast %a[%id, %n] along [0, 1] map %map to %x evict first {axis = 0} : !a, !x
    pipe.publish %ring[%slot]
    pipe.drain %ring
  }

  // CHECK: pipe.role threads 128 {
  // CHECK-NEXT: %[[SLOT:.*]] = pipe.wait %[[RING]] fence
  // CHECK-NEXT: %[[X:.*]] = pipe.field
  // CHECK-NEXT: %[[FIRST:.*]] = pipe.mma.start %[[X]][0, 0], %[[X]][0, 32] depth 32 :
  // CHECK-NEXT: %[[SECOND:.*]] = pipe.mma.start %[[X]][0, 32], %[[X]][0, 0], %[[FIRST]] depth 32 swap :
  // CHECK-NEXT: pipe.mma.retire
  // CHECK-NEXT: %[[PART:.*]] = pipe.mma.await %[[SECOND]] pending 0
  // CHECK-NEXT: %[[TILE:.*]] = pipe.read %[[X]][%arg1, %arg1] block [2, 1]
  // CHECK-NEXT: pipe.release %[[RING]][%[[SLOT]]]
  // CHECK-NEXT: %[[SUM:.*]] = pipe.cluster_sum %[[PART]] again %arg2
  // CHECK-NEXT: %[[OWNS:.*]] = pipe.owns_sum
  // CHECK-NEXT: pipe.warp_reduce %[[SUM]] max dim 1
  // CHECK-NEXT: pipe.share %[[TILE]] : tensor<64x64xbf16> -> !pipe.buffer<64x64xbf16, minor 0>
  // CHECK-NEXT: pipe.staged_store %[[TILE]], %arg0{{ ?}}[%[[ID]], %arg1] along [0, 1] through %[[STAGING]] as !pipe.buffer<{{[^>]*}}>
  // CHECK-SAME: map %[[MAP]] until %arg1 dim 0 when %[[OWNS]] evict last
  pipe.role threads 128 {
    %slot = pipe.wait %ring fence
    %x = pipe.field %ring[%slot] 0 : !x
    %first = pipe.mma.start %x[0, 0], %x[0, 32] depth 32 : !x, !x -> !tile.in_flight<!d>
    %second = pipe.mma.start %x[0, 32], %x[0, 0], %first depth 32 swap
        : !x, !x, !tile.in_flight<!d> -> !tile.in_flight<!d>
    pipe.mma.retire
    %part = pipe.mma.await %second pending 0 : !d
    %tile = pipe.read %x[%n, %n] block [2, 1] : !x -> tensor<64x64xbf16>
    pipe.release %ring[%slot]
    %sum = pipe.cluster_sum %part again %ok owners 2 : !d
    %owns = pipe.owns_sum owners 2
    %top = pipe.warp_reduce %sum max dim 1 : !d -> !rows
    %shared = pipe.share %tile : tensor<64x64xbf16> -> !pipe.buffer<64x64xbf16, minor 0>
    pipe.staged_store %tile, %a[%id, %n] along [0, 1] through %staging as !x map %map until %n dim 0
        when %owns evict last : tensor<64x64xbf16>, !a
  }
  return
}

// CHECK-LABEL: func.func @choices
func.func @choices(%a: !a, %log: memref<?x?x?xi64>, %n: i32, %rows: tensor<64x1xi32>, %tile: !d) {
  // CHECK: %[[RING:.*]] = pipe.ring [{{.*}}] depth 2 producers [0] consumers [0] {place = #pipe.place<buffers = 0, barriers = 16384>}
  // CHECK: pipe.ring [{{.*}}] reuses %[[RING]]
  %ring = pipe.ring [!x] depth 2 producers [0] consumers [0] {place = #pipe.place<buffers = 0, barriers = 16384>}
  %second = pipe.ring [!x] reuses %ring
  // CHECK: pipe.role forwarder 0 threads 1 {
  // CHECK-NEXT: pipe.follow
  // CHECK: pipe.forward
  pipe.role forwarder 0 threads 1 {
    %slot = pipe.follow %ring
    %x = pipe.field %ring[%slot] 0 : !x
    pipe.forward %x : !x
  }
  // CHECK: pipe.hold %arg3 : tensor<64x1xi32>
  // CHECK-NEXT: pipe.work %[[ITEM:.*]] in %arg2 iter_args(%{{.*}} = %arg2) -> (i32) attributes {pipelined} {
  // CHECK-NEXT: pipe.grid_wait once
  // CHECK-NEXT: pipe.yield %[[ITEM]] : i32
  pipe.role producer 0 threads 32 {
    %held = pipe.hold %rows : tensor<64x1xi32>
    %last = pipe.work %item in %n iter_args(%previous = %n) -> (i32) attributes {pipelined} {
      pipe.grid_wait once
      pipe.yield %item : i32
    }
  }
  // CHECK: pipe.pin %arg4
  // CHECK-NEXT: pipe.barrier after_tma_stores
  // CHECK-NEXT: pipe.record %arg1 "store" end
  // CHECK-NEXT: pipe.flush
  pipe.role threads 128 {
    %pinned = pipe.pin %tile : !d
    pipe.barrier after_tma_stores
    pipe.record %log "store" end : memref<?x?x?xi64>
    pipe.flush
  }
  return
}
