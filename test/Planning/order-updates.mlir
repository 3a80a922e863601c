// RUN: gemm-opt --pipe-order-updates %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!out = memref<128x64xf32>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
// CHECK-LABEL: @each_thread_updates_its_own_elements
// CHECK: pipe.owns_sum owners 2
// CHECK-NOT: pipe.barrier
// CHECK: return
func.func @each_thread_updates_its_own_elements(%out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<split_k = 2>} {
  %c0 = arith.constant 0 : i32
  %owns = pipe.owns_sum owners 2
  %old = tile.load %out[%c0, %c0] : !out -> !t
  %new = arith.addf %old, %old : !t
  tile.store %new, %out[%c0, %c0] : !t, !out
  return
}

// -----

!out = memref<128x64xf32>
!t = tensor<64x1xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], []>>
// CHECK-LABEL: @several_threads_load_each_element
// CHECK: pipe.owns_sum owners 1
// CHECK: pipe.barrier
// CHECK-NEXT: tile.store
func.func @several_threads_load_each_element(%out: !out {tile.name = "out"})
    attributes {tile.schedule = #tile.schedule<split_k = 2>} {
  %c0 = arith.constant 0 : i32
  %owns = pipe.owns_sum owners 2
  %old = tile.load %out[%c0, %c0] : !out -> !t
  %new = arith.addf %old, %old : !t
  tile.store %new, %out[%c0, %c0] : !t, !out
  return
}
