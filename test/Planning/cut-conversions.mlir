// RUN: gemm-opt --pipe-cut-conversions %s --mlir-print-local-scope | FileCheck %s

!in = !pipe.buffer<16x256xf8E4M3FN, minor 1, swizzle 128>
!out = !pipe.buffer<16x256xbf16, minor 1, swizzle 128>
// CHECK-LABEL: @each_part_is_read_before_the_last_is_written
// CHECK: pipe.read {{.*}} -> tensor<16x128xf8E4M3FN, #pipe.layout<[warp:2, lane:8], [reg:2, lane:4/8, reg:16]>>
// CHECK: pipe.read
// CHECK: pipe.write {{.*}}[0, 0]
// CHECK: pipe.write {{.*}}[0, 128]
// CHECK-NEXT: pipe.release
func.func @each_part_is_read_before_the_last_is_written() {
  %c0 = arith.constant 0 : i32
  %loaded = pipe.ring [!in]
  %converted = pipe.ring [!out]
  pipe.role producer 4 reads 3 threads 64 {
    %full = pipe.wait %loaded
    %empty = pipe.acquire %converted producer 4
    %from = pipe.field %loaded[%full] 0 : !in
    %to = pipe.field %converted[%empty] 0 : !out
    %codes = pipe.read %from[%c0, %c0] block [1, 1] : !in -> tensor<16x256xf8E4M3FN>
    %wide = arith.extf %codes : tensor<16x256xf8E4M3FN> to tensor<16x256xbf16>
    pipe.write %wide to %to[0, 0] : tensor<16x256xbf16>, !out
    pipe.release %loaded[%full]
    pipe.publish %converted[%empty]
  }
  return
}
