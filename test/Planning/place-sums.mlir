// RUN: gemm-opt --pipe-place-sums %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @finished_mma_hands_on_its_registers
// CHECK: pipe.mma.start {{.*}} {register_set = 0
// CHECK: pipe.mma.start {{.*}} {register_set = 1
// CHECK: %[[SUM:.*]] = arith.addf
// CHECK-NEXT: pipe.pin %[[SUM]]
// CHECK: pipe.mma.start {{.*}} {register_set = 0
func.func @finished_mma_hands_on_its_registers() {
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %e = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d : !t
    %s = arith.addf %part, %part : !t
    %g = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %q = pipe.mma.await %e : !t
    %r = pipe.mma.await %g : !t
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @result_that_is_needed_later_keeps_them
// CHECK-NOT: register_set
// CHECK: return
func.func @result_that_is_needed_later_keeps_them() {
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d : !t
    %e = pipe.mma.start %x[0, 0], %x[0, 0], %part depth 32 : !x, !x, !t -> !f
    %sum = pipe.mma.await %e : !t
  }
  return
}

// -----

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
!t = tensor<64x64xf32, #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:8, lane:4, reg:2]>>
!f = !tile.in_flight<!t>
// CHECK-LABEL: @fallbacks
// CHECK: pipe.mma.start {{.*}} {isolated} :
// CHECK: pipe.mma.await {{.*}} {isolated}
func.func @fallbacks()
    attributes {tile.fallback = #tile.fallback<fresh_sums|isolated_sums>} {
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    %x = pipe.field %ring[%slot] 0 : !x
    %d = pipe.mma.start %x[0, 0], %x[0, 0] depth 32 : !x, !x -> !f
    %part = pipe.mma.await %d : !t
  }
  return
}
