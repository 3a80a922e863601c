// A pass that is run alone on a kernel it cannot take yet says which pass must come first.
// DEFINE: %{asks-for} = 2>&1 | FileCheck %s -DPASS
// RUN: not gemm-opt %s --pipe-form-rings %{asks-for}=tile-distribute-work
// RUN: not gemm-opt %s --pipe-plan-dependent-launch %{asks-for}=tile-distribute-work
// RUN: not gemm-opt %s --pipe-split-roles %{asks-for}=tile-distribute-work
// RUN: not gemm-opt %s --pipe-assign-layouts %{asks-for}=tile-expand-dots
// RUN: not gemm-opt %s --tile-expand-dots --pipe-assign-layouts %{asks-for}=pipe-form-rings
// RUN: not gemm-opt %s --pipe-plan-stores %{asks-for}=pipe-assign-layouts
// RUN: not gemm-opt %s --pipe-to-thread %{asks-for}=tile-to-pipe
// RUN: echo "func.func private @external()" | not gemm-opt --pipe-to-thread %{asks-for}=tile-to-pipe
// CHECK: error: {{.*}} --[[PASS]] first

!x = tensor<64x64xbf16>
!d = tensor<64x64xf32>
func.func @square(%a: memref<64x64xbf16>, %out: memref<64x64xf32>, %n: i32) {
  %zero = arith.constant dense<0.0> : !d
  tile.work (%i) in (%n) {
    %x = tile.load %a[%i, %i] : memref<64x64xbf16> -> !x
    %d = tile.dot %x, %x, %zero : !x, !x -> !d
    tile.store %d, %out[%i, %i] : !d, memref<64x64xf32>
  }
  return
}
