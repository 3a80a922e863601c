// RUN: gemm-opt --pipe-record-timeline %s --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope | FileCheck %s

!x = !pipe.buffer<64x32xbf16, minor 1, swizzle 64>
// CHECK-LABEL: @waits_are_timed
// CHECK: pipe.grid_wait
// CHECK-NEXT: pipe.record %arg0 :
// CHECK-NEXT: pipe.record %arg0 "wait for a full slot" :
// CHECK-NEXT: pipe.wait
// CHECK-NEXT: pipe.record %arg0 "wait for a full slot" end
// CHECK-NEXT: pipe.release
// CHECK-NEXT: pipe.record %arg0 end
func.func @waits_are_timed(%log: memref<?x?x?xi64>)
    attributes {tile.schedule = #tile.schedule<timeline = true, dependent_launch = true>} {
  %ring = pipe.ring [!x]
  pipe.role threads 128 {
    %slot = pipe.wait %ring
    pipe.release %ring[%slot]
  }
  return
}

// -----

// expected-error @below {{`timeline` needs a last argument of type memref<?x?x?xi64>}}
func.func @no_log()
    attributes {tile.schedule = #tile.schedule<timeline = true>} {
  pipe.role threads 128 {
  }
  return
}
